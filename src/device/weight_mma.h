// The second product of attention: uint8 weights, still in the registers where Int8Mma left their
// scores, times uint8 values.
//
// The kLanes lanes that share a token hold its 64 weights as groups of 16, a Bytes16 each: lane t
// has groups t, t + kLanes and so on. The values' rows are 64 bytes deep, and their word
// `4 piece + word` belongs to the weights' word weight_word(piece, word).
#pragma once

#include "device/int8_mma.h"

namespace ak {

// As keep_order(), and for ptxas too, which otherwise runs products ahead of the additions that
// free their registers, and spills. A loop that in effect never repeats stops it.
template <int Rows, int Runs>
AK_DEVICE void finish_sums(float (&sums)[Rows][Runs][kRun], int first_run, int runs) {
  keep_order();
#if !AK_AMD
  if constexpr (Rows * Runs >= 16) {
    AK_UNROLL for (int i = 0; i < Rows * runs * kRun; ++i)
      asm volatile("" : "+f"(sums[i % Rows][first_run + i / Rows % runs][i / Rows / runs]));
    asm volatile(
        "{ .reg .u32 now;\n .reg .pred again;\n"
        "  AGAIN: mov.u32 now, %clock;\n setp.eq.u32 again, now, 0;\n @again bra.uni AGAIN; }");
  }
#endif
}

struct WeightMma {
  static constexpr int kLanes = Int8Mma::kChannels / kRun, kGroups = 4 / kLanes;
  using Sums = int[Int8Mma::kRuns][kRun];

  template <class T>
  static AK_DEVICE T reduce_token(T value, auto combine) {
    if constexpr (kLanes == 2) {
      return combine(value, swap_lanes<16>(value));
    } else {
      return reduce_lanes<4>(value, combine);
    }
  }

  // Where a lane serves two tokens, it owns one of them, and so does that token's scalar work
  // alone.
  template <class T>
  static AK_DEVICE T owned(const T (&values)[Int8Mma::kRuns]) {
    return lane_index() % 2 ? values[Int8Mma::kRuns - 1] : values[0];
  }
  template <class T>
  static AK_DEVICE T reduce_to_owner(const T (&values)[Int8Mma::kRuns], auto combine) {
#if AK_HAS_MMA_SYNC
    const bool odd = lane_index() % 2;
    const T pair = combine(odd ? values[1] : values[0], swap_lanes<1>(odd ? values[0] : values[1]));
    return combine(pair, swap_lanes<2>(pair));
#else
    return reduce_token(values[0], combine);
#endif
  }
  static AK_DEVICE float from_owner(float value, int run) {
#if AK_HAS_MMA_SYNC
    return __shfl_sync(~0u, value, run, 4);
#else
    return value;
#endif
  }

#if AK_HAS_MMA_SYNC
  static AK_DEVICE uint32_t weight_word(uint32_t piece, uint32_t word) { return 4 * word + piece; }

  // `group(run, index)` gives this lane's weights.
  static AK_DEVICE Bytes16 operand(auto group, int piece) {
    const Bytes16 upper = group(0, 0), lower = group(1, 0);
    return {upper.word[piece], lower.word[piece], upper.word[piece + 1], lower.word[piece + 1]};
  }

  static AK_DEVICE void multiply(Sums& sums, const Bytes16& a, const Int8Mma::Channels& b) {
    AK_MMA_SYNC("m16n8k32", "s32.u8.u8.s32", "+r", sums, a, b)
  }
#else
  static AK_DEVICE uint32_t weight_word(uint32_t piece, uint32_t word) { return 4 * piece + word; }
#endif

#if AK_HAS_WMMA12
  static AK_DEVICE Bytes16 operand(auto group, int piece) { return group(0, piece / 2); }

  static AK_DEVICE void multiply(Sums& sums, const Bytes16& weights, const Bytes16& values) {
    Int8Mma::apply<IntVector<2> >(sums, weights, values, [](auto v, auto w, auto c) {
      return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(false, v, false, w, c, false);
    });
  }
#elif AK_HAS_WMMA11
  // Both half-waves need the whole piece.
  static AK_DEVICE Bytes16 operand(auto group, int piece) {
    Bytes16 weights = group(0, piece / 2);
    AK_UNROLL for (uint32_t& word : weights.word) {
      const uint32_t other = swap_lanes<16>(word);
      word = lane_index() / 16 == piece % 2 ? word : other;
    }
    return weights;
  }

  static AK_DEVICE void multiply(Sums& sums, const Bytes16& weights, const Bytes16& values) {
    Int8Mma::apply<IntVector<4> >(sums, weights, values, [](auto v, auto w, auto c) {
      return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(false, v, false, w, c, false);
    });
  }
#elif !AK_HAS_MMA_SYNC
  static AK_DEVICE Bytes16 operand(auto group, int piece) {
    Bytes16 weights = group(0, 0);
    AK_UNROLL for (uint32_t& word : weights.word) {
      word = piece == 0   ? from_quad_lane<0>(word)
             : piece == 1 ? from_quad_lane<1>(word)
             : piece == 2 ? from_quad_lane<2>(word)
                          : from_quad_lane<3>(word);
    }
    return weights;
  }

  static AK_DEVICE void multiply(Sums& sums, const Bytes16& a, const Int8Mma::Channels& b) {
    AK_UNROLL for (int i = 0; i < 4 * kRun; ++i) {
      int& sum = sums[0][i % kRun];
      sum = dot4_unsigned(a.word[i / kRun], b.row[i % kRun].word[i / kRun], sum);
    }
  }

  template <int Lane>
  static AK_DEVICE uint32_t from_quad_lane(uint32_t word) {
    return __builtin_amdgcn_update_dpp(0u, word, 0x55 * Lane, 0xf, 0xf, true);
  }
#endif
};

}  // namespace ak
