// A wave's product of a few tokens and 4-bit weights that go straight from memory to registers.
//
// K comes in pieces of 32 weights, which are 16 bytes of codes. In one step the lane takes piece
// slot() of kSlots, for the kOwn channels from channel() on, and loads kTokenRuns runs of token
// token(), from run first_run() of that piece. `finish` hands out each (token, channel, sum) once.
#pragma once

#include "device/float_mma.h"
#include "device/int4_group.h"

namespace ak {

constexpr int kPiece = 32;

#if AK_HAS_MMA_SYNC
// Channels are the instruction's rows and tokens its eight columns. With very few tokens, each
// takes four columns, one for each run of a piece, which needs a quarter of the loads.
template <Dtype T, int BlockTokens>
struct StreamedMma {
  static constexpr bool kSpread = BlockTokens <= 4;
  static constexpr int kChannels = 16, kOwn = 2, kSlots = 4;
  static constexpr int kTokens = kSpread ? 2 : 8, kTokenRuns = kSpread ? 1 : 4;
  using Sums = float[kSpread ? 4 : 1][4];

  static AK_DEVICE int channel() { return lane_index() / 4 * 2; }
  static AK_DEVICE int slot() { return lane_index() % 4; }
  static AK_DEVICE int token() { return lane_index() / (kWave / kTokens); }
  static AK_DEVICE int first_run() { return kSpread ? lane_index() / 4 % 4 : 0; }

  template <int Tiles>
  static AK_DEVICE void multiply(Sums (&sums)[Tiles], const Bytes16 (&tokens)[Tiles][kTokenRuns],
                                const Bytes16 (&codes)[kOwn], Int4Format format, uint32_t scales,
                                uint32_t zeros) {
    const Int4Group<T> even(format, scales, zeros, 0), odd(format, scales, zeros, 1);
    AK_UNROLL for (int run = 0; run < 4; ++run) {
      const Bytes16 upper = even.interleaved_run(codes[0].word[run]);
      const Bytes16 lower = odd.interleaved_run(codes[1].word[run]);
      AK_UNROLL for (int i = 0; i < 4; i += 2) {
        const Bytes16 a = {upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]};
        AK_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
          // The tokens are interleaved as the weights are.
          const uint32_t* b = tokens[tile][run % kTokenRuns].word + i / 2;
          mma(sums[tile][kSpread ? run : 0], a, pick_bytes<0x5410>(b[0], b[2]),
              pick_bytes<0x7632>(b[0], b[2]));
        }
      }
    }
  }

  static AK_DEVICE void finish(const Sums& sums, auto take) {
    AK_UNROLL for (int r = 0; r < 2; ++r) {
      if constexpr (kSpread) {
        // Only the column that held a run has met that run's weights.
        const float half =
            slot() % 2 ? sums[2][2 * r] + sums[3][2 * r + 1] : sums[0][2 * r] + sums[1][2 * r + 1];
        const float sum = sum_lanes<2>(half);
        if (slot() % 2 == r) take(slot() / 2, channel() + r, sum);
      } else {
        take(2 * slot(), channel() + r, sums[0][2 * r]);
        take(2 * slot() + 1, channel() + r, sums[0][2 * r + 1]);
      }
    }
  }

 private:
  static AK_DEVICE void mma(float (&sums)[4], const Bytes16& a, uint32_t b0, uint32_t b1) {
#define AK_STREAMED_MMA(TYPE)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
    if constexpr (T == Dtype::bfloat16) {
      AK_STREAMED_MMA("bf16");
    } else {
      AK_STREAMED_MMA("f16");
    }
#undef AK_STREAMED_MMA
  }
};

#else
// On the vector unit. Each team of eight lanes reads whole 128-byte lines of two channels.
template <Dtype T, int BlockTokens>
struct StreamedMma {
  static constexpr int kChannels = 8, kOwn = 2, kSlots = 8, kTokens = 1, kTokenRuns = 4;
  using Sums = float[kOwn];

  static AK_DEVICE int channel() { return lane_index() / kSlots * kOwn; }
  static AK_DEVICE int slot() { return lane_index() % kSlots; }
  static AK_DEVICE int token() { return 0; }
  static AK_DEVICE int first_run() { return 0; }

  template <int Tiles>
  static AK_DEVICE void multiply(Sums (&sums)[Tiles], const Bytes16 (&tokens)[Tiles][kTokenRuns],
                                const Bytes16 (&codes)[kOwn], Int4Format format, uint32_t scales,
                                uint32_t zeros) {
    AK_UNROLL for (int run = 0; run < 4; ++run) {
      AK_UNROLL for (int i = 0; i < kRun; ++i) {
        AK_UNROLL for (int own = 0; own < kOwn; ++own) {
          const Int4Group<T> group(format, scales, zeros, own);
          AK_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
            const uint32_t pair = tokens[tile][run].word[i / 2], word = codes[own].word[run];
            float& sum = sums[tile][own];
            if constexpr (T == Dtype::bfloat16) {
              sum = fma(group.weight(word, i), widen<T>(pair, i % 2), sum);
            } else if (i % 2 == 0) {
              sum = __builtin_amdgcn_fdot2(bit_cast<Pair>(group.pair(word, i / 2)),
                                           bit_cast<Pair>(pair), sum, false);
            }
          }
        }
      }
    }
  }

  static AK_DEVICE void finish(const Sums& sums, auto take) {
    AK_UNROLL for (int own = 0; own < kOwn; ++own) {
      const float sum = sum_lanes<kSlots>(sums[own]);
      if (slot() == own) take(0, channel() + own, sum);
    }
  }

 private:
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
};

#if AK_HAS_WMMA11 || AK_HAS_WMMA12
// The half-waves take alternate pieces. RDNA3 wants both to hold the same operands, so there they
// exchange what they have loaded.
template <Dtype T, int BlockTokens>
  requires(BlockTokens >= 16)
struct StreamedMma<T, BlockTokens> {
  using Mma = FloatMma<T>;
  static constexpr bool kExchanges = Mma::kHalves == 1;
  static constexpr int kChannels = 16, kOwn = 1, kSlots = 2, kTokens = 16, kTokenRuns = 4;
  using Sums = float[1][kRun];

  static AK_DEVICE int channel() { return Mma::channel_of_row(lane_index() % 16); }
  static AK_DEVICE int slot() { return lane_index() / 16; }
  static AK_DEVICE int token() { return lane_index() % 16; }
  static AK_DEVICE int first_run() { return 0; }

  template <int Tiles>
  static AK_DEVICE void multiply(Sums (&sums)[Tiles], const Bytes16 (&tokens)[Tiles][kTokenRuns],
                                const Bytes16 (&codes)[kOwn], Int4Format format, uint32_t scales,
                                uint32_t zeros) {
    const Int4Group<T> group(format, scales, zeros, 0);
    AK_UNROLL for (int run = 0; run < 4; ++run) {
      const auto weights = operand(group.run(codes[0].word[run]));
      AK_UNROLL for (int tile = 0; tile < Tiles; ++tile)
        Mma::multiply(sums[tile], operand(tokens[tile][run]), weights);
    }
  }

  static AK_DEVICE void finish(const Sums& sums, auto take) {
    AK_UNROLL for (int i = 0; i < kRun; ++i)
      take(token(), Mma::first_channel() + i, sums[0][i]);
  }

 private:
  static AK_DEVICE typename Mma::Tokens operand(const Bytes16& own) {
    typename Mma::Tokens whole;
    AK_UNROLL for (int i = 0; i < 4; ++i) {
      whole.word[i] = own.word[i];
      if constexpr (kExchanges) {
        const uint32_t other = swap_lanes<16>(own.word[i]);
        whole.word[i] = slot() ? other : own.word[i];
        whole.word[4 + i] = slot() ? own.word[i] : other;
      }
    }
    return whole;
  }
};
#endif
#endif

}  // namespace ak
