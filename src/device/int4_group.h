// Turns 4-bit codes into fp16 or bf16 weights: (code - 8) * scale + zero, rounded once.
// A byte holds two neighbours, the first in its low nibble.
#pragma once

#include "device/floats.h"
#include "device/math.h"

namespace ak {

// Two's complement nibbles become such codes when their top bits are flipped.
struct Int4Format {
  uint32_t flips;
  AK_DEVICE explicit Int4Format(bool is_signed) : flips(is_signed * 0x88888888u) {}
};

#if AK_AMD
// a * b + c on pairs of fp16.
template <Dtype T>
AK_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  static_assert(T == Dtype::float16, "RDNA has no packed bf16 arithmetic");
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  return bit_cast<uint32_t>(
      __builtin_elementwise_fma(bit_cast<Pair>(a), bit_cast<Pair>(b), bit_cast<Pair>(c)));
}

AK_DEVICE uint32_t repeat_half(uint32_t word, int half) {
  return half ? pick_bytes<0x3232>(word, word) : pick_bytes<0x1010>(word, word);
}
AK_DEVICE uint32_t repeat_byte(uint32_t word, uint32_t byte) {
  return __builtin_amdgcn_perm(word, word, byte * 0x01010101);
}
// A word's codes are flipped all at once, since no instruction both masks and flips.
AK_DEVICE uint32_t flip_early(Int4Format format, uint32_t codes) {
  return codes ^ format.flips;
}
AK_DEVICE uint32_t mask_and_set(Int4Format, uint32_t word, uint32_t mask, uint32_t set) {
  return (word & mask) | set;
}
AK_DEVICE uint32_t held_in_register(uint32_t constant) { return constant; }
AK_DEVICE uint32_t multiply_high(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
#else
template <Dtype T>
AK_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (T == Dtype::bfloat16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Spelled as moves, which ptxas folds into the operands of fma_pairs.
AK_DEVICE uint32_t repeat_half(uint32_t word, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[half]));
  return word;
}
AK_DEVICE uint32_t repeat_byte(uint32_t word, uint32_t byte) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(byte * 0x1111));
  return word;
}
AK_DEVICE uint32_t flip_early(Int4Format, uint32_t codes) { return codes; }
// One instruction masks, sets and flips. `set` lies outside the mask.
AK_DEVICE uint32_t mask_and_set(Int4Format format, uint32_t word, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(set | (format.flips & mask)));
  return word;
}
// Where an instruction has two constants, ptxas sets a register to one of them anew each time. It
// cannot know that no block has a third dimension.
AK_DEVICE uint32_t held_in_register(uint32_t constant) {
  return constant + threadIdx.z;
}
AK_DEVICE uint32_t multiply_high(uint32_t a, uint32_t b) { return __umulhi(a, b); }
#endif

// One channel's group. Its scale and its zero are the low or the high halves of two words.
template <Dtype T>
class Int4Group {
 public:
  AK_DEVICE Int4Group(Int4Format format, uint32_t scales, uint32_t zeros, int half)
      : format_(format), zero_(repeat_half(zeros, half)) {
    if constexpr (T == Dtype::bfloat16) scales = fma_pairs<T>(scales, kFours, kMinusZeros);
    scale_ = repeat_half(scales, half);
  }

  // The two weights of one byte.
  AK_DEVICE uint32_t pair(uint32_t codes, uint32_t byte) const {
    return weights<false, true>(repeat_byte(flip_early(format_, codes), byte));
  }

  AK_DEVICE Bytes16 run(uint32_t codes) const {
    return {pair(codes, 0), pair(codes, 1), pair(codes, 2), pair(codes, 3)};
  }

  // Word i holds weights i and i + 4, which takes three instructions fewer.
  AK_DEVICE Bytes16 interleaved_run(uint32_t codes) const {
    codes = flip_early(format_, codes);
    return {weights<false, false>(codes), weights<true, true>(codes),
            weights<false, false>(codes >> 8), weights<true, true>(codes >> 8)};
  }

 private:
  // A nibble becomes a float where it lies, with no shift: `bits` are set around it, and
  // float * factor + offset is then code - 8 in fp16, and a quarter of that in bf16.
  struct Recipe {
    uint32_t mask, bits, factor, offset;
  };
  static AK_DEVICE constexpr Recipe recipe(bool high) {
    if (T == Dtype::float16) {
      return high ? Recipe{0xf0, 0x5400, 0x3c00, 0xd480}   // 64 + code, less 72
                  : Recipe{0x0f, 0x6400, 0x3c00, 0xe408};  // 1024 + code, less 1032
    }
    // The high nibble reaches into bf16's exponent, where only the least numbers are evenly spaced.
    return high ? Recipe{0xf0, 0x0000, 0x7f00, 0xc000}   // code * 2^-129, times 2^127, less 2
                : Recipe{0x0f, 0x4200, 0x3f80, 0xc208};  // 32 + code / 4, less 34
  }

  // From the low or the high nibble of each half's first byte.
  template <bool FirstHigh, bool SecondHigh>
  AK_DEVICE uint32_t weights(uint32_t halves) const {
    constexpr Recipe a = recipe(FirstHigh), b = recipe(SecondHigh);
    constexpr uint32_t kFactors = a.factor | b.factor << 16;
    const uint32_t floats =
        mask_and_set(format_, halves, a.mask | b.mask << 16, a.bits | b.bits << 16);
    const uint32_t centred =
        fma_pairs<T>(floats, T == Dtype::float16 ? kFactors : held_in_register(kFactors),
                     a.offset | b.offset << 16);
    return fma_pairs<T>(centred, scale_, zero_);
  }

  static constexpr uint32_t kFours = 0x40804080, kMinusZeros = 0x80008000;
  Int4Format format_;
  uint32_t scale_, zero_;
};

#if AK_AMD
template <>
class Int4Group<Dtype::bfloat16> {
 public:
  AK_DEVICE Int4Group(Int4Format format, uint32_t scales, uint32_t zeros, int half)
      : format_(format),
        scale_(widen<Dtype::bfloat16>(scales, half)),
        zero_(widen<Dtype::bfloat16>(zeros, half)) {}

  // In fp32. Each nibble is converted as a byte: the high one of a pair is 16 times too large.
  AK_DEVICE float weight(uint32_t codes, int index) const {
    codes = flip_early(format_, codes);
    // The permutation moves nothing. It keeps LLVM from masking each byte again on its own.
    const uint32_t bytes = pick_bytes<0x3210>(codes & (index % 2 ? 0xf0f0f0f0 : 0x0f0f0f0f), 0);
    return fma(float(bytes >> index / 2 * 8 & 0xff), index % 2 ? scale_ / 16 : scale_,
               fma(-8.0f, scale_, zero_));
  }

  // Ties round away from zero, which takes one instruction where ties to even take four.
  AK_DEVICE Bytes16 run(uint32_t codes) const {
    const auto rounding = [&](int i) { return bit_cast<uint32_t>(weight(codes, i)) + 0x8000; };
    Bytes16 pairs;
    AK_UNROLL for (int i = 0; i < 4; ++i)
      pairs.word[i] = pick_bytes<0x7632>(rounding(2 * i), rounding(2 * i + 1));
    return pairs;
  }

 private:
  Int4Format format_;
  float scale_, zero_;
};
#endif

}  // namespace ak
