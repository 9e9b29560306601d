// Warpgroup MMA on e4m3 with its 64 rows in registers, as MmaSyncLayout loads them, by 64 columns.
#pragma once

#include "device/sm90_wgmma.h"
#include "device/swizzled_tile.h"

namespace ak {

AK_DEVICE void wgmma_e4m3(uint32_t (&sums)[32], const Bytes16& rows, uint64_t columns,
                          int accumulate) {
  [[maybe_unused]] int unused;  // the lists of slots start at 3
  asm volatile(
      "{ .reg .pred keep;\n setp.ne.b32 keep, %1, 0;\n"
      "  wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" AK_SLOTS_64
      "}, {%35, %36, %37, %38}, %0, keep, 1, 1; }"
      : "+l"(columns), "+r"(accumulate), "=r"(unused), AK_SUMS_64("+r")
      : "r"(rows.word[0]), "r"(rows.word[1]), "r"(rows.word[2]), "r"(rows.word[3]));
}

// Undoes matrix_descriptor(). Any address of the block gives the bits that it dropped.
AK_DEVICE SwizzledTile<128> described_tile(uint64_t descriptor, SharedAddress any) {
  return {(any & ~0x3ffffu) | uint32_t(descriptor) * 16};
}

}  // namespace ak
