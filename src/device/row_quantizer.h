// Quantizes rows to int8 with one scale each, after rotating them in groups.
//
// A block's x axis is the teams of one row, and its y axis is rows. With Config::resident a row
// stays in registers between finding its scale and rounding; otherwise it is read twice.
#pragma once

#include "device/hadamard_chunk.h"

namespace ak {

AK_DEVICE float row_scale(float peak) { return max_magnitude(abs(divide_by<127>(peak)), 1e-30f); }

// Four values times the multiplier, each rounded to the nearest int8.
AK_DEVICE uint32_t round_to_bytes(const float* values, float multiplier) {
  return low_bytes([&](int i) { return fma(values[i], multiplier, kRounder); });
}

struct RowCodes {
  int8_t* codes;
  float* scales;
  int rows, k;
  int width;  // of a row of codes; what lies past k is zero
  int group_size;
};

// A source adds `float read(Chunk&, uint32_t row)`, which fills the chunk. If it normalizes, that
// returns the lane's sum of squares, and the row is divided by its root mean square. That factor
// commutes with the rotation, so it is left to the row's scale.
struct RowSource {
  AK_DEVICE bool normalizes() const { return false; }
  AK_DEVICE float epsilon() const { return 0.0f; }
  AK_DEVICE void before_rounding(Chunk&, uint32_t, float&) const {}
};

template <bool Aligned>
AK_DEVICE void write_codes(const Chunk& chunk, const RowCodes& out, uint32_t row,
                           float multiplier) {
  int8_t* codes = out.codes + int64_t(row) * out.width + chunk.first;
  const int remaining = out.width - chunk.first;
  AK_UNROLL for (int run = 0; run < kChunkRuns; ++run) {
    const float* values = chunk.values[run];
    const Words<2> packed = {round_to_bytes(values, multiplier),
                             round_to_bytes(values + 4, multiplier)};
    const int offset = run * kRunStride;
    if (!Aligned) {
      store_run(codes + offset, packed, remaining - offset);
    } else if (offset < remaining) {
      store(codes + offset, packed);
    }
  }
}

template <class Config>
AK_DEVICE void quantize_rows(const auto& source, const RowCodes& out) {
  struct TeamTotals {
    float peaks[Config::threads / kTeam], squares[Config::threads / kTeam];
  };
  auto& totals = shared_memory<TeamTotals, Config>();
  const int teams = block_width() / kTeam, team = thread_x() / kTeam, slot = thread_x() % kTeam;
  const int first_team = thread_y() * teams, pass = teams * kChunk;
  const uint32_t row = block_x() * block_height() + thread_y();
  const auto larger = [](float a, float b) { return max_magnitude(a, b); };

  Chunk chunk(0);
  const auto read_rotated = [&](int start) {
    chunk.first = Chunk(start + team * kChunk).first;
    const float squares = source.read(chunk, min<uint32_t>(row, out.rows - 1));
    chunk.rotate(out.group_size);
    return squares;
  };

  // Slot s sums chunks s, s + 8, ... in order, so the bits do not depend on the launch shape.
  float peak = 0.0f, squares = 0.0f;
  int start = 0;
  AK_NO_UNROLL for (;; start += pass) {
    const float own_squares = read_rotated(start);
    float own_peak = 0.0f;
    chunk.for_each([&](float value) { own_peak = larger(own_peak, abs(value)); });

    own_peak = reduce_lanes<kTeam>(own_peak, larger);
    if (slot == 0) totals.peaks[first_team + team] = own_peak;
    if (source.normalizes()) {
      const float team_squares = sum_lanes<kTeam>(own_squares);
      if (slot == 0) totals.squares[first_team + team] = team_squares;
    }
    sync_block();
    AK_NO_UNROLL for (int other = slot; other < teams; other += kTeam) {
      peak = larger(peak, totals.peaks[first_team + other]);
      if (source.normalizes()) squares += totals.squares[first_team + other];
    }
    if (Config::resident || start + pass >= out.k) break;
    sync_block();
  }

  peak = reduce_lanes<kTeam>(peak, larger);
  float norm = 1.0f;
  if (source.normalizes()) {
    norm = rsqrt(sum_lanes<kTeam>(squares) * reciprocal(float(out.k)) + source.epsilon());
  }
  const float scale = row_scale(peak * norm);
  if (row < out.rows && thread_x() == 0) out.scales[row] = scale;

  // The last pass is still in registers, so go backwards from it.
  AK_NO_UNROLL while (true) {
    float multiplier = norm * reciprocal(scale);
    source.before_rounding(chunk, row, multiplier);
    if (row < out.rows) write_codes<Config::resident>(chunk, out, row, multiplier);
    if (start == 0) break;
    read_rotated(start -= pass);
  }
}

}  // namespace ak
