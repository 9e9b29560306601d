// Fast fp32 functions, good to a few units in the last place.
#pragma once

#include "device/types.h"

namespace ak {

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLargestFloat = 3.4028234663852886e38f;
// 1.5 * 2^23. Added to a number below 2^22, it leaves the nearest integer in the low bits.
constexpr float kRounder = 12582912.0f;
constexpr uint32_t kRounderBits = 0x4b400000;

#if AK_AMD
AK_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
AK_DEVICE float fma_with_subnormals(float a, float b, float c) { return fma(a, b, c); }
AK_DEVICE float abs(float x) { return __builtin_fabsf(x); }
AK_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
AK_DEVICE float log2(float x) { return __builtin_amdgcn_logf(x); }
AK_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
AK_DEVICE float rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

// The larger of two magnitudes, or NaN if either is. Their bits order as integers, NaN last.
AK_DEVICE float max_magnitude(float a, float b) {
  return bit_cast<float>(max(bit_cast<uint32_t>(a), bit_cast<uint32_t>(b)));
}

// Four bytes chosen from `high:low`, by a selector with one byte index per nibble.
template <uint32_t Selector>
AK_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high) {
  constexpr uint32_t kSpread = (Selector & 0xf) | (Selector & 0xf0) << 4 | (Selector & 0xf00) << 8 |
                               (Selector & 0xf000) << 12;
  return __builtin_amdgcn_perm(high, low, kSpread);
}

// `sum` plus the dot product of two packs of four int8.
AK_DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
#if defined(__GFX10__)
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#endif
}
AK_DEVICE uint32_t dot4_unsigned(uint32_t a, uint32_t b, uint32_t sum) {
  return __builtin_amdgcn_udot4(a, b, sum, false);
}

AK_DEVICE float min_number(float a, float b) { return __builtin_fminf(a, b); }
AK_DEVICE float max_number(float a, float b) { return __builtin_fmaxf(a, b); }
AK_DEVICE float max_or_nan(float a, float b) { return __builtin_elementwise_maximum(a, b); }
#else
AK_DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
AK_DEVICE float fma_with_subnormals(float a, float b, float c) {
  asm("fma.rn.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));  // whatever nvcc's flags
  return a;
}
AK_DEVICE float abs(float x) { return fabsf(x); }
AK_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
AK_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
AK_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
AK_DEVICE float rsqrt(float x) { return rsqrtf(x); }

AK_DEVICE float max_magnitude(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <uint32_t Selector>
AK_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high) {
  return __byte_perm(low, high, Selector);
}

AK_DEVICE int dot4(uint32_t a, uint32_t b, int sum) { return __dp4a(int(a), int(b), sum); }
AK_DEVICE uint32_t dot4_unsigned(uint32_t a, uint32_t b, uint32_t sum) { return __dp4a(a, b, sum); }

AK_DEVICE float min_number(float a, float b) { return fminf(a, b); }
AK_DEVICE float max_number(float a, float b) { return fmaxf(a, b); }
AK_DEVICE float max_or_nan(float a, float b) { return max_magnitude(a, b); }
#endif

// The low bytes of four sums with kRounder, which `raised(i)` gives.
AK_DEVICE uint32_t low_bytes(auto raised) {
  const auto bits = [&](int i) { return bit_cast<uint32_t>(raised(i)); };
  return pick_bytes<0x5410>(pick_bytes<0x40>(bits(0), bits(1)), pick_bytes<0x40>(bits(2), bits(3)));
}

// Four values rounded to nearest even, the first in the low byte. They must fit a byte.
template <bool Signed>
AK_DEVICE uint32_t round_to_bytes(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  // ptxas makes one F2IP of each pair.
  uint32_t word;
#define AK_PACK_BYTES(TYPE)                                 \
  asm("{ .reg .s32 a, b, c, d, high;\n"                     \
      "  cvt.rni.s32.f32 a, %1;\n cvt.rni.s32.f32 b, %2;\n" \
      "  cvt.rni.s32.f32 c, %3;\n cvt.rni.s32.f32 d, %4;\n" \
      "  cvt.pack.sat." TYPE                                \
      ".s32.b32 high, d, c, 0;\n"                           \
      "  cvt.pack.sat." TYPE ".s32.b32 %0, b, a, high; }"   \
      : "=r"(word)                                          \
      : "f"(a), "f"(b), "f"(c), "f"(d))
  if constexpr (Signed) {
    AK_PACK_BYTES("s8");
  } else {
    AK_PACK_BYTES("u8");
  }
#undef AK_PACK_BYTES
  return word;
#else
  const float values[] = {a, b, c, d};
  return low_bytes([&](int i) { return values[i] + kRounder; });
#endif
}

// x / Divisor. One correction gives the rounding of a true division; infinity becomes NaN.
template <int Divisor>
AK_DEVICE float divide_by(float x) {
  const float estimate = x * (1.0f / Divisor);
  return fma(fma(estimate, -float(Divisor), x), 1.0f / Divisor, estimate);
}

AK_DEVICE float sigmoid(float x) { return reciprocal(1.0f + exp2(x * -kLog2e)); }

AK_DEVICE float tanh(float x) {
  // Near zero the closed form cancels, so the series takes over.
  const float square = x * x;
  const float series = x * fma(square, fma(square, 2.0f / 15, -1.0f / 3), 1.0f);
  return square < 0.01f ? series : fma(sigmoid(2.0f * x), 2.0f, -1.0f);
}

AK_DEVICE float gelu_tanh(float x) {
  constexpr float kTwiceRoot = 1.5957691216057308f;  // 2 sqrt(2 / pi)
  return x * sigmoid(x * fma(x * x, kTwiceRoot * 0.044715f, kTwiceRoot));
}

}  // namespace ak
