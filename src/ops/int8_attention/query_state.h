// A lane's share of a wave's queries: the state that both main loops update.
#pragma once

#include "device/counting.h"
#include "softmax.h"

namespace ak::attention {

AK_DEVICE int first_key_of(int group) { return (group * kLanes + lane_of_query()) * kGroup; }

// What a lane needs of a tile's steps.
template <int Blocks>
struct TileSteps {
  static constexpr int kGroups = Blocks * WeightMma::kGroups;
  const Steps* blocks[Blocks];
  float keys[kGroups], value;

  AK_DEVICE explicit TileSteps(auto block) {
    AK_UNROLL for (int b = 0; b < Blocks; ++b)
      blocks[b] = &block(b)->steps;
    AK_UNROLL for (int g = 0; g < kGroups; ++g)
      keys[g] = *own(&Steps::keys, g);
    value = blocks[0]->values[0];
  }

  // Both are the same in all lanes.
  AK_DEVICE bool is_marked() const {
    uint32_t bits = bit_cast<uint32_t>(value);
    AK_UNROLL for (const float step : keys)
      bits |= bit_cast<uint32_t>(step);
    return any_lane(bits & kMarked);
  }
  AK_DEVICE bool is_refined() const {
    bool found = false;
    AK_UNROLL for (const float step : keys)
      found |= needs_low_bytes(step);
    return ballot(found);
  }

  AK_DEVICE ValueStep value_step() const { return {log2(value), reciprocal(value)}; }

  // The steps of one of this lane's groups.
  AK_DEVICE const float* own(const float (Steps::*steps)[kBlock], int group) const {
    return blocks[group / WeightMma::kGroups]->*steps + first_key_of(group % WeightMma::kGroups);
  }
};

template <int Width, int WaveQueries, bool Natural>
struct QueryState {
  static constexpr int kTiles = WaveQueries / Int8Mma::kTokens, kRows = kTiles * Int8Mma::kRuns;
  static constexpr int kRuns = Width / Int8Mma::kChannels;
  static constexpr int kTileRows = Int8Mma::kRuns;

  Softmax<Natural> softmax[kTiles];
  float scales[kRows];
  float sums[kRows][kRuns][kRun] = {};

  // Positions within the wave's queries and the head's channels.
  static AK_DEVICE int query(int row) {
    return row / Int8Mma::kRuns * Int8Mma::kTokens + Int8Mma::token(row % Int8Mma::kRuns);
  }
  static AK_DEVICE int channel(int run) {
    return run * Int8Mma::kChannels + Int8Mma::first_channel();
  }

  AK_DEVICE void load_scales(const float* wave_scales) {
    AK_UNROLL for (int row = 0; row < kRows; ++row)
      scales[row] = wave_scales[query(row)] * Softmax<Natural>::kFromBaseE;
  }

  // As if each query had met keys whose weights add up to mass * 2^peak, and the weighted sums of
  // whose values are terms * 2^peak.
  AK_DEVICE void start_from(float peak, float mass, const float (&terms)[kRuns][kRun]) {
    float largest = 0x1p-60f;
    AK_UNROLL for (int i = 0; i < kRuns * kRun; ++i)
      largest = max_number(largest, abs(terms[i / kRun][i % kRun]));
    largest = WeightMma::reduce_token(largest, [](float a, float b) { return max_number(a, b); });
    const float inverse = reciprocal(largest), zero = bit_cast<float>(1 << 22);
    AK_UNROLL for (auto& own : softmax)
      own = {peak, log2(largest * (255 * 0x1p-22f)), mass * inverse * 0x1p22f, zero};
    AK_UNROLL for (int i = 0; i < kRuns * kRun; ++i) {
      AK_UNROLL for (auto& row : sums)
        row[i / kRun][i % kRun] =
            fma_with_subnormals(terms[i / kRun][i % kRun] * inverse, zero, zero);
    }
  }

  // The three softmaxes of a tile, from the fastest to the most general. Scores have `Offset`
  // added, and `adjust(row, group, logits)` applies masks.
  template <int Offset, int Groups>
  AK_DEVICE void weigh_all(const int (&scores)[kRows][Groups][kGroup], const auto& tile,
                           Bytes16 (&weights)[kRows][Groups]) {
    weigh_all<Offset>(scores, tile.keys, {tile.value_step()}, weights);
  }
  template <int Offset, int Groups, int ValueSteps>
  AK_DEVICE void weigh_all(const int (&scores)[kRows][Groups][kGroup], const float (&keys)[Groups],
                           const ValueStep (&values)[ValueSteps],
                           Bytes16 (&weights)[kRows][Groups]) {
    AK_UNROLL for (int first = 0; first < kRows; first += kTileRows) {
      float steps[kTileRows][Groups];
      AK_UNROLL for (int i = 0; i < kTileRows * Groups; ++i)
        steps[i / Groups][i % Groups] = scales[first + i / Groups] * keys[i % Groups];
      softmax[first / kTileRows].template weigh<Offset>(scores + first, steps, values,
                                                        weights + first);
    }
  }

  template <int Offset, int Groups>
  AK_DEVICE void weigh_some(const int (&scores)[kRows][Groups][kGroup], const auto& tile,
                            Bytes16 (&weights)[kRows][Groups], auto adjust) {
    const ValueStep values[] = {tile.value_step()};
    AK_UNROLL for (int first = 0; first < kRows; first += kTileRows) {
      float logits[kTileRows][Groups][kGroup];
      AK_UNROLL for (int i = 0; i < kTileRows * Groups; ++i) {
        const int row = i / Groups, g = i % Groups;
        find_logits<Offset>(first + row, scores[first + row][g], tile.keys[g], logits[row][g]);
        adjust(first + row, g, logits[row][g]);
      }
      softmax[first / kTileRows].weigh(logits, values, weights + first);
    }
  }

  // For any tile, marked or not. A score is worth `share` of its steps.
  template <int Offset, int Groups>
  AK_DEVICE void weigh_apart(const int (&scores)[kRows][Groups][kGroup], const auto& tile,
                             Bytes16 (&weights)[kRows][Groups], auto adjust, float share = 1) {
    AK_UNROLL for (int first = 0; first < kRows; first += kTileRows) {
      float logits[kTileRows][Groups][kGroup];
      find_logits_apart<Offset>(first, scores, tile, logits, share);
      AK_UNROLL for (int i = 0; i < kTileRows * Groups; ++i)
        adjust(first + i / Groups, i % Groups, logits[i / Groups][i % Groups]);
      const auto value_steps = [&](int g, int i) {
        return load<Floats4>(tile.own(&Steps::values, g) + i);
      };
      softmax[first / kTileRows].weigh_apart(logits, value_steps, weights + first);
    }
  }

  template <int Offset>
  AK_DEVICE void find_logits(int row, const int (&scores)[kGroup], float key_step,
                             float (&logits)[kGroup]) const {
    const float step = scales[row] * key_step;
    AK_UNROLL for (int i = 0; i < kGroup; ++i)
      logits[i] = (Offset ? bit_cast<float>(scores[i]) - kRounder : float(scores[i])) * step;
  }

  // An absent key's logit is minus infinity.
  template <int Offset, int Rows, int Groups>
  AK_DEVICE void find_logits_apart(int first_row, const int (&scores)[kRows][Groups][kGroup],
                                   const auto& tile, float (&logits)[Rows][Groups][kGroup],
                                   float share = 1) const {
    AK_UNROLL for (int key = 0; key < Groups * kGroup; key += 4) {
      const int g = key / kGroup, first = key % kGroup;
      const auto keys = load<Floats4>(tile.own(&Steps::keys, g) + first);
      AK_UNROLL for (int i = 0; i < 4; ++i) {
        const float term = keys.value[i] == 0 ? -kInfinity : 0;
        AK_UNROLL for (int row = 0; row < Rows; ++row) {
          const float score = float(int(uint32_t(scores[first_row + row][g][first + i]) - Offset)) *
                              abs(keys.value[i]);
          logits[row][g][first + i] = fma(score, scales[first_row + row] * share, term);
        }
      }
      keep_order();
    }
  }

  template <int ValueSteps, int Groups>
  AK_DEVICE void count(const Bytes16 (&weights)[kRows][Groups], int start = 0) {
    AK_UNROLL for (int tile = 0; tile < kTiles; ++tile)
      softmax[tile].template count<ValueSteps>(weights + tile * kTileRows, start);
  }

  AK_DEVICE void add(int row, int run, int i, int product) {
    float& sum = sums[row][run][i];
    sum = fma_with_subnormals(sum, softmax[row / kTileRows].carries[row % kTileRows],
                              bit_cast<float>(product));
  }

  // Calls `write(row, run, means)` with the finished means, each channel times its factor.
  AK_DEVICE void finish(const float* factors, auto write) const {
    // No float is as large as 2^149, so the scale is undone in two parts.
    constexpr float kRaise = 0x1p127f, kRest = 0x1p22f;
    float offsets[kRows], normalizers[kRows];
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      const auto& own = softmax[row / kTileRows];
      const float offset = fma_with_subnormals(own.zero, -kRaise, 0);
      // A query with no key gets zeros.
      const float normalizer = own.mass == 0 ? 0.0f : kRest * reciprocal(own.mass);
      offsets[row] = WeightMma::from_owner(offset, row % kTileRows);
      normalizers[row] = WeightMma::from_owner(normalizer, row % kTileRows);
    }
    factors += channel(0);
    AK_UNROLL for (int run = 0; run < kRuns; ++run) {
      float own[kRun];
      unpack<Dtype::float32>(load<PackedRun<Dtype::float32>>(factors + run * Int8Mma::kChannels),
                             own);
      AK_UNROLL for (int row = 0; row < kRows; ++row) {
        float means[kRun];
        AK_UNROLL for (int i = 0; i < kRun; ++i) {
          const float sum = fma_with_subnormals(sums[row][run][i], kRaise, offsets[row]);
          means[i] = sum * normalizers[row] * own[i];
        }
        write(row, run, means);
      }
    }
  }
};

AK_DEVICE void drop_keys_from(int live, float (&logits)[kGroup]) {
  AK_UNROLL for (int i = 0; i < kGroup; ++i)
    logits[i] = i < live ? logits[i] : -kInfinity;
}

// Rounding may carry a mean of the largest fp16 values past them.
template <Dtype T>
AK_DEVICE float within_range(float mean) {
  return T == Dtype::float16 ? max_or_nan(-max_or_nan(-mean, -65504), -65504) : mean;
}

template <Dtype T>
AK_DEVICE void store_result(void* address, float (&means)[kRun]) {
  AK_UNROLL for (float& mean : means)
    mean = within_range<T>(mean);
  store(address, pack<T>(means));
}

}  // namespace ak::attention
