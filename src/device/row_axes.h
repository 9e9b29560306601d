// Rows of strided tensors that are walked together, each by a team of lanes.
#pragma once

#include "device/floats.h"
#include "device/wave.h"

namespace ak {

constexpr int kRowAxes = 3;

// A row's place along the axes, the innermost first.
class RowIndex {
 public:
  AK_DEVICE RowIndex(uint32_t row, const int32_t (&sizes)[kRowAxes]) : at_{row, 0, 0} {
    // Most calls have one or two axes, and so skip a division or both.
    AK_UNROLL for (int axis = 0; axis + 1 < kRowAxes; ++axis) {
      if (at_[axis] < uint32_t(sizes[axis])) break;
      at_[axis + 1] = at_[axis] / sizes[axis];
      at_[axis] -= at_[axis + 1] * sizes[axis];
    }
    exists_ = at_[kRowAxes - 1] < uint32_t(sizes[kRowAxes - 1]);
  }

  AK_DEVICE bool exists() const { return exists_; }

  AK_DEVICE int64_t offset(const int64_t (&strides)[kRowAxes]) const {
    return at_[0] * strides[0] + at_[1] * strides[1] + at_[2] * strides[2];
  }

 private:
  uint32_t at_[kRowAxes];
  bool exists_;
};

// As sum_lanes, for a power of two that is known only at run time. More than a wave means a wave.
template <int Lanes = kWave, int Count>
AK_DEVICE void sum_team(float (&values)[Count], uint32_t lanes) {
  if constexpr (Lanes > 1) {
    sum_team<Lanes / 2>(values, lanes);
    AK_UNROLL for (int i = 0; i < Count; ++i) {
      const float other = swap_lanes<Lanes / 2>(values[i]);
      values[i] += lanes >= Lanes ? other : 0.0f;
    }
  }
}

// `Count` neighbouring floats as memory holds them. Their address is aligned to their size, or to
// 16 bytes if they are more.
template <Dtype T, int Count>
struct Stored {
  static constexpr int kBytes = Count * kBytesOf<T>;
  Words<(kBytes + 3) / 4> bits = {};

  AK_DEVICE void read(const void* base, int64_t index) {
    if constexpr (Count == 1) {
      bits.word[0] = load_bits<T>(base, index);
    } else {
      bits = load<decltype(bits)>(advance(base, index * kBytesOf<T>));
    }
  }

  AK_DEVICE float operator[](int i) const {
    return T == Dtype::float32 ? bit_cast<float>(bits.word[i]) : widen<T>(bits.word[i / 2], i % 2);
  }

  static AK_DEVICE void write(void* base, int64_t index, const float* values) {
    if constexpr (Count == 1) {
      store_float<T>(base, index, values[0]);
    } else {
      decltype(bits) packed;
      AK_UNROLL for (int i = 0; i < kBytes / 4; ++i) {
        packed.word[i] = T == Dtype::float32 ? bit_cast<uint32_t>(values[i])
                                             : narrow<T>(values[2 * i], values[2 * i + 1]);
      }
      store(advance(base, index * kBytesOf<T>), packed);
    }
  }
};

}  // namespace ak
