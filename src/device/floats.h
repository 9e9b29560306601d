// Moving fp32 values to and from memory that holds fp32, fp16 or bf16.
#pragma once

#include "device/math.h"
#include "device/memory.h"

namespace ak {

// Eight neighbouring elements: the unit in which kernels read and write floats.
constexpr int kRun = 8;

// A NaN gives `lowest`.
AK_DEVICE float clamp(float x, float lowest, float highest) {
#if AK_AMD
  return __builtin_fminf(__builtin_fmaxf(x, lowest), highest);
#else
  return fminf(fmaxf(x, lowest), highest);
#endif
}

template <Dtype T>
using PackedRun = Words<kRun * kBytesOf<T> / 4>;

// The 16-bit element in the low or high half of a word.
template <Dtype T>
AK_DEVICE float widen(uint32_t word, int half) {
  if constexpr (T == Dtype::bfloat16) {
    return bit_cast<float>(half ? word & 0xffff0000u : word << 16);
  } else {
    const auto bits = uint16_t(word >> 16 * half);
#if AK_AMD
    return bit_cast<_Float16>(bits);
#else
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#endif
  }
}

// Two values rounded to nearest even, the first in the low half.
template <Dtype T>
AK_DEVICE uint32_t narrow(float low, float high) {
#if AK_AMD
  if constexpr (T == Dtype::bfloat16) {
    return bit_cast<uint16_t>(__bf16(low)) | uint32_t(bit_cast<uint16_t>(__bf16(high))) << 16;
  } else {
    return bit_cast<uint16_t>(_Float16(low)) | uint32_t(bit_cast<uint16_t>(_Float16(high))) << 16;
  }
#else
  uint32_t word;
  if constexpr (T == Dtype::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#endif
}

template <Dtype T>
AK_DEVICE void unpack(const PackedRun<T>& packed, float (&values)[kRun]) {
  AK_UNROLL for (int i = 0; i < kRun; ++i) {
    if constexpr (T == Dtype::float32) {
      values[i] = bit_cast<float>(packed.word[i]);
    } else {
      values[i] = widen<T>(packed.word[i / 2], i % 2);
    }
  }
}

template <Dtype T>
AK_DEVICE PackedRun<T> pack(const float (&values)[kRun]) {
  PackedRun<T> packed;
  AK_UNROLL for (int i = 0; i < kRun; ++i) {
    if constexpr (T == Dtype::float32) {
      packed.word[i] = bit_cast<uint32_t>(values[i]);
    } else if (i % 2 == 0) {
      packed.word[i / 2] = narrow<T>(values[i], values[i + 1]);
    }
  }
  return packed;
}

template <Dtype T>
AK_DEVICE float rounded(float value) {
  return T == Dtype::float32 ? value : widen<T>(narrow<T>(value, 0.0f), 0);
}

template <Dtype T>
AK_DEVICE void add_to(PackedRun<T>& run, const PackedRun<T>& addend) {
  float values[kRun], addends[kRun];
  unpack<T>(run, values);
  unpack<T>(addend, addends);
  AK_UNROLL for (int i = 0; i < kRun; ++i)
    values[i] += addends[i];
  run = pack<T>(values);
}

// An element's bits. Converting them only when they are needed keeps the load in flight till then.
template <Dtype T>
AK_DEVICE uint32_t load_bits(const void* base, int64_t index) {
  return T == Dtype::float32 ? static_cast<const uint32_t*>(base)[index]
                             : static_cast<const uint16_t*>(base)[index];
}

template <Dtype T>
AK_DEVICE float from_bits(uint32_t bits) {
  return T == Dtype::float32 ? bit_cast<float>(bits) : widen<T>(bits, 0);
}

template <Dtype T>
AK_DEVICE float load_float(const void* base, int64_t index) {
  return from_bits<T>(load_bits<T>(base, index));
}

AK_DEVICE float load_float(const void* base, int64_t index, Dtype dtype) {
  float value;
  with_dtype(dtype, [&](auto type) { value = load_float<type.value>(base, index); });
  return value;
}

template <Dtype T>
AK_DEVICE void store_float(void* base, int64_t index, float value) {
  if constexpr (T == Dtype::float32) {
    static_cast<float*>(base)[index] = value;
  } else {
    static_cast<uint16_t*>(base)[index] = uint16_t(narrow<T>(value, 0.0f));
  }
}

// The first `count` elements at an address of any alignment; the rest of the run is zero.
template <int ElementBytes>
AK_DEVICE Words<2 * ElementBytes> load_ragged(const void* address, int count) {
  Words<2 * ElementBytes> run = {};
  AK_UNROLL for (int i = 0; i < kRun; ++i) {
    if (i >= count) break;
    const void* element = advance(address, i * ElementBytes);
    const uint32_t bits = ElementBytes == 4   ? load<uint32_t>(element)
                          : ElementBytes == 2 ? load<uint16_t>(element)
                                              : load<uint8_t>(element);
    run.word[i * ElementBytes / 4] |= bits << i * ElementBytes % 4 * 8;
  }
  return run;
}

template <int WordCount>
AK_DEVICE void store_ragged(void* address, const Words<WordCount>& run, int count) {
  constexpr int kElementBytes = WordCount / 2;
  AK_UNROLL for (int i = 0; i < kRun; ++i) {
    if (i >= count) break;
    void* element = advance(address, i * kElementBytes);
    const uint32_t bits = run.word[i * kElementBytes / 4] >> i * kElementBytes % 4 * 8;
    kElementBytes == 4   ? store(element, bits)
    : kElementBytes == 2 ? store(element, uint16_t(bits))
                         : store(element, uint8_t(bits));
  }
}

// Up to a run of elements, as one access where the address and the count allow it.
template <int ElementBytes>
AK_DEVICE Words<2 * ElementBytes> load_run(const void* address, int count) {
  using Run = Words<2 * ElementBytes>;
  if (count >= kRun && is_aligned(address, alignof(Run))) return load<Run>(address);
  return load_ragged<ElementBytes>(address, count);
}

template <int WordCount>
AK_DEVICE void store_run(void* address, const Words<WordCount>& run, int count) {
  if (count >= kRun && is_aligned(address, alignof(Words<WordCount>))) return store(address, run);
  store_ragged(address, run, count);
}

}  // namespace ak
