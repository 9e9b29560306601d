// Warpgroup MMA on fp16 or bf16, 16 elements deep, whose second operand has its columns innermost.
// The sums are the bits of fp32 values, laid out as in sm90_wgmma.h.
#pragma once

#include "device/sm90_wgmma.h"

namespace ak {

// TMA boxes of up to 64 columns, each swizzled by the length of its rows.
template <int Depth, int Columns>
struct TransposedTile {
  static constexpr int kBoxColumns = Columns < 64 ? Columns : 64, kBoxes = Columns / kBoxColumns;
  static_assert(Columns == 32 || Columns % 64 == 0);
  uint16_t boxes[kBoxes][Depth][kBoxColumns];

  AK_DEVICE uint64_t descriptor(int depth) const {
    constexpr uint64_t kBoxesApart = sizeof(boxes[0]) / 16 << 16,
                       kEightRowsApart = 8 * sizeof(boxes[0][0]) / 16 << 32,
                       kSwizzle = uint64_t(kBoxColumns == 64 ? 1 : 2) << 62;
    const uint64_t first = (shared_address(boxes) & 0x3ffff) / 16;
    return (first | kBoxesApart | kEightRowsApart | kSwizzle) + depth * sizeof(boxes[0][0]) / 16;
  }
};

#define AK_DEFINE_WGMMA_TRANSPOSED(N)                                             \
  AK_DEFINE_ONE_WGMMA(wgmma_transposed_f16, N, "k16.f32.f16.f16", ", 1, 1, 0, 1") \
  AK_DEFINE_ONE_WGMMA(wgmma_transposed_bf16, N, "k16.f32.bf16.bf16", ", 1, 1, 0, 1")
AK_DEFINE_WGMMA_TRANSPOSED(32)
AK_DEFINE_WGMMA_TRANSPOSED(64)
AK_DEFINE_WGMMA_TRANSPOSED(128)
AK_DEFINE_WGMMA_TRANSPOSED(256)
#undef AK_DEFINE_WGMMA_TRANSPOSED

template <Dtype T, int Count>
AK_DEVICE void wgmma_transposed(int (&sums)[Count], uint64_t rows, uint64_t columns) {
  T == Dtype::float16 ? wgmma_transposed_f16(sums, rows, columns, true)
                      : wgmma_transposed_bf16(sums, rows, columns, true);
}

}  // namespace ak
