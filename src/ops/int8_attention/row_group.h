// Sixteen tokens of Q, K or V in a wave's registers. A lane holds half of one of them, in turns of
// two runs: shorter turns would make twice the requests to L2.
#pragma once

#include "blocks.h"
#include "device/counting.h"
#include "sequences.h"

namespace ak::attention {

template <int Width>
struct RowGroup {
  static constexpr int kCount = Width / 2, kRuns = kCount / kRun;
  float values[kRuns][kRun];
  bool live;  // or else the token is not read, and gets codes of zero

  static AK_DEVICE int token() { return lane_index() / 2; }
  // A run starts at channel() + kRun * place(run).
  static AK_DEVICE int channel() { return lane_index() % 2 * 2 * kRun; }
  static AK_DEVICE constexpr int place(int run) { return run / 2 * 4 + run % 2; }

  // A lane's part of its row.
  struct Source {
    const void* start;
    int channels;  // from its first

    AK_DEVICE Source(const HeadRows& rows, int first_token, bool live)
        : start(advance(rows.row(first_token + token()), rows.element_bytes() * channel())),
          channels(live ? rows.head_dim - channel() : 0) {}

    template <class Run>
    AK_DEVICE Run read(int run) const {
      return kRun * place(run) < channels ? static_cast<const Run*>(start)[place(run)] : Run{};
    }
  };

  // Loads in flight. Whole runs of 16-bit elements start early, if there are registers for them.
  struct Fetch {
    static constexpr int kEarlyRuns = Width <= 128 || kAsyncCopy ? kRuns : 0;
    Bytes16 runs[kRuns];
    bool live;

    AK_DEVICE void start(const HeadRows& rows, int first_token, auto is_live) {
      live = is_live(first_token + token());
      const Source source(rows, first_token,
                          live && rows.has_whole_runs() && rows.element_bytes() == 2);
      AK_UNROLL for (int run = 0; run < kEarlyRuns; ++run)
        runs[run] = source.template read<Bytes16>(run);
    }
  };

  AK_DEVICE RowGroup(const HeadRows& rows, int first_token, const Fetch& fetch) : live(fetch.live) {
    if (rows.has_whole_runs()) {
      with_dtype(rows.dtype, [&](auto type) {
        const Source source(rows, first_token, live);
        AK_UNROLL for (int run = 0; run < kRuns; ++run) {
          if constexpr (type.value != Dtype::float32 && Fetch::kEarlyRuns) {
            unpack<type.value>(fetch.runs[run], values[run]);
          } else {
            unpack<type.value>(source.template read<PackedRun<type.value>>(run), values[run]);
          }
        }
      });
      return;
    }
    // Rolled, since this is rare and would otherwise be most of a kernel's code.
    const Source source(rows, first_token, live);
    AK_UNROLL for (int i = 0; i < kCount; ++i)
      at(i) = 0;
    AK_NO_UNROLL for (int i = 0; i < kRun; ++i) {
      AK_UNROLL for (int run = 0; run < kRuns; ++run) {
        const int index = kRun * place(run) + i;
        shift_in(values[run],
                 index < source.channels ? load_float(source.start, index, rows.dtype) : 0);
      }
    }
  }

  AK_DEVICE int live_count() const { return count_bits(ballot(live)) / 2; }

  // Replaces each value by combine(value, its channel's term in each of the vectors).
  template <Dtype T = Dtype::float32, class... Vectors>
  AK_DEVICE void apply(auto combine, const Vectors*... vectors) {
    struct Terms {
      float of[kRun];
      AK_DEVICE explicit Terms(const PackedRun<T>& packed) { unpack<T>(packed, of); }
    };
    const int first = channel() / kRun;
    AK_UNROLL for (int run = 0; run < kRuns; ++run) {
      [&](const auto&... terms) {
        AK_UNROLL for (int i = 0; i < kRun; ++i)
          values[run][i] = combine(values[run][i], terms.of[i]...);
      }(Terms(reinterpret_cast<const PackedRun<T>*>(vectors)[first + place(run)])...);
      if (run % 4 == 3) keep_order();
    }
  }

  AK_DEVICE void multiply(const float* factors) {
    apply([](float x, float factor) { return x * factor; }, factors);
  }

  // Sylvester's Hadamard matrix, not normalized, spreads an outlier over many channels. The signs
  // before it keep a constant row from becoming an outlier itself.
  AK_DEVICE void rotate() {
    constexpr uint64_t kSigns = 0x6a09e667f3bc7888;
    AK_UNROLL for (int i = 0; i < kCount; ++i) {
      if (kSigns >> i % 64 & 1) at(i) = -at(i);
    }
    AK_UNROLL for (int stride = 1; stride < kCount; stride *= 2) {
      AK_UNROLL for (int i = 0; i < kCount; ++i) {
        if (i & stride) continue;
        const float a = at(i), b = at(i + stride);
        at(i) = a + b;
        at(i + stride) = a - b;
      }
    }
    const float sign = lane_index() % 2 ? -1.0f : 1.0f;
    AK_UNROLL for (int i = 0; i < kCount && kRotated<Width> > kCount; ++i)
      at(i) = fma(at(i), sign, swap_lanes<1>(at(i)));
  }

  // The token's largest magnitude, or NaN if it is not finite.
  AK_DEVICE float magnitude() {
    float parts[4];
    AK_UNROLL for (int i = 0; i < kCount; ++i)
      parts[i % 4] = i < 4 ? abs(at(i)) : max_magnitude(parts[i % 4], abs(at(i)));
    float largest =
        max_magnitude(max_magnitude(parts[0], parts[1]), max_magnitude(parts[2], parts[3]));
    largest = max_magnitude(largest, swap_lanes<1>(largest));
    return live ? abs(fma(largest, 0.0f, largest)) : 0;
  }

  // Combines a value of each of the 16 tokens.
  static AK_DEVICE float over_tokens(float value, auto combine) {
    value = combine(value, swap_lanes<2>(value));
    value = combine(value, swap_lanes<4>(value));
    value = combine(value, swap_lanes<8>(value));
    return combine(value, swap_lanes<16>(value));
  }

  // Of the live tokens' magnitudes. A NaN shows in the largest.
  struct Range {
    float least, largest;
  };
  AK_DEVICE Range range(float magnitude) const {
    return {over_tokens(live ? magnitude : kInfinity,
                        [](float a, float b) { return min_number(a, b); }),
            over_tokens(magnitude, [](float a, float b) { return max_magnitude(a, b); })};
  }

  // Writes the token's codes as a row of a block of Q or K, and what their rounding leaves into
  // `low_bytes`, if that is given.
  AK_DEVICE void store_row(int8_t* block, uint32_t row, float factor, int8_t* low_bytes = nullptr) {
    const uint32_t own = PieceTile<kBlock>::offset(row, lane_index() % 2);
    AK_UNROLL for (int piece = 0; piece < kCount / 16; ++piece) {
      const auto write = [&](int8_t* to, auto code) {
        Bytes16 bytes;
        AK_UNROLL for (int word = 0; word < 4; ++word)
          bytes.word[word] = codes(16 * piece + 4 * word, code);
        store(to + own + PieceTile<kBlock>::offset(0, 2 * piece), bytes);
      };
      write(block, [=](float x) { return x * factor; });
      if (!low_bytes) continue;
      write(low_bytes, [=](float x) {
        const float code = x * factor;
        return min_number((code - (code + kRounder - kRounder)) * 256, 127);
      });
    }
  }

  AK_DEVICE uint32_t codes(int first, auto code) {
    return round_to_bytes<true>(code(at(first)), code(at(first + 1)), code(at(first + 2)),
                                code(at(first + 3)));
  }

  AK_DEVICE float& at(int i) { return values[i / kRun][i % kRun]; }
};

}  // namespace ak::attention
