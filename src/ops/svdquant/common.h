// What SVDQuant's kernels agree on.
#pragma once

#include "device/floats.h"
#include "device/math.h"

namespace svdquant {

constexpr int kGroup = 64;

AK_DEVICE int whole_runs(int rank) { return (rank + ak::kRun - 1) / ak::kRun * ak::kRun; }

// Smoothing divides. A factor of about zero marks a dead channel.
AK_DEVICE float smoothing_multiplier(float factor) {
  return ak::abs(factor) <= 1e-10f ? 0.0f : ak::reciprocal(factor);
}

// The power of two that a magnitude must be divided by to lie from 2^Lowest to below 2^(Highest +
// 1). The division is exact, and keeps fp16 operands clear of both ends of their range.
struct PowerOfTwo {
  float value, inverse;
};
template <int Lowest, int Highest>
AK_DEVICE PowerOfTwo excess_of(float magnitude) {
  const int exponent = int(ak::bit_cast<uint32_t>(magnitude) >> 23 & 0xff) - 127;
  const int excess = ak::max(exponent - ak::min(ak::max(exponent, Lowest), Highest), -126);
  return {ak::bit_cast<float>((127 + excess) << 23), ak::bit_cast<float>((127 - excess) << 23)};
}

// An integer sum that starts from kRounder's bits is the float kRounder + sum. A scale of a 16-bit
// type times kRounder is exact, so one fused operation both converts and scales.
template <ak::Dtype ScaleType>
AK_DEVICE float scale_raised(int sum, float scale) {
  const float raised = ak::bit_cast<float>(sum);
  if (ScaleType == ak::Dtype::float32) return (raised - ak::kRounder) * scale;
  return ak::fma(raised, scale, scale * -ak::kRounder);
}

// Both operands of LoRA-up are bf16, whose range an fp16 layer's cannot overflow. Where bf16 is too
// coarse, each value is split into a high and a low part, and a row holds three terms whose
// products are high * high, high * low and low * high. Each term is padded to whole runs.
enum class Side { tokens, channels };

AK_DEVICE void store_low_rank_run(void* operand, Side side, int terms, int rank, int64_t row,
                                  int first, const float (&values)[ak::kRun]) {
  constexpr ak::Dtype T = ak::Dtype::bfloat16;
  const int width = whole_runs(rank);
  const auto term = [&](int index) {
    return ak::advance(operand, 2 * ((row * terms + index) * width + first));
  };
  const ak::PackedRun<T> high = ak::pack<T>(values);
  ak::store(term(0), high);
  if (terms == 1) return;
  float rest[ak::kRun];
  ak::unpack<T>(high, rest);
  AK_UNROLL for (int i = 0; i < ak::kRun; ++i)
    rest[i] = values[i] - rest[i];
  ak::store(term(side == Side::tokens ? 1 : 2), high);
  ak::store(term(side == Side::tokens ? 2 : 1), ak::pack<T>(rest));
}

// A tile's bias, in shared memory.
template <int Channels>
struct TileBias {
  struct alignas(16) Run {
    float values[ak::kRun];
  } runs[Channels / ak::kRun];

  template <int Threads>
  AK_DEVICE void fill(const auto& args, int first_channel, int thread) {
    AK_NO_UNROLL for (int i = thread; i < Channels; i += Threads) {
      const int channel = first_channel + ak::min(i, args.n - 1 - first_channel);
      runs[i / ak::kRun].values[i % ak::kRun] =
          args.bias ? ak::load_float(args.bias, channel, args.bias_dtype) : 0.0f;
    }
  }
};

}  // namespace svdquant
