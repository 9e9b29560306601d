// Streams an operand's tiles from global to shared memory, ahead of their use: with cp.async
// where there is one, and otherwise through registers.
#pragma once

#include "device/swizzled_tile.h"
#include "device/wave.h"

namespace ak {

#if AK_HAS_CP_ASYNC
constexpr bool kAsyncCopy = true;
AK_DEVICE void fetch_piece(SharedAddress destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source)
               : "memory");
}
AK_DEVICE void end_fetch_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int StillPending>
AK_DEVICE void await_fetch_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(StillPending) : "memory");
}
#else
constexpr bool kAsyncCopy = false;
AK_DEVICE void end_fetch_group() { keep_order(); }
template <int StillPending>
AK_DEVICE void await_fetch_groups() {
  keep_order();
}
#endif

template <int Rows, int RowBytes, int Threads>
class TileLoader {
  static constexpr int kPiecesPerRow = RowBytes / 16;
  static constexpr int kRowsPerPass = Threads / kPiecesPerRow;
  static constexpr int kPasses = Rows / kRowsPerPass;
  static_assert(kRowsPerPass % 8 == 0 && Rows % kRowsPerPass == 0);

 public:
  // Tile row r reads row source_row(r) from `origin`. Rows * stride must fit 32 bits. A fetch at
  // column 0 stays inside rows of `depth` bytes, however short they are.
  AK_DEVICE TileLoader(const void* origin, uint32_t stride, uint32_t depth, auto source_row)
      : origin_(origin) {
    const uint32_t column = min(16 * piece(), depth - 16);
    AK_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      offsets_[pass] = source_row(row() + pass * kRowsPerPass) * stride + column;
    }
  }

  // Starts reading from byte `column` of each row. Bytes from `width` on are zero, and not read.
  AK_DEVICE void fetch(SwizzledTile<RowBytes> tile, uint32_t column, uint32_t width = RowBytes) {
    const bool inside = width == RowBytes || 16 * piece() < width;
    AK_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const void* source = advance(advance(origin_, column), offsets_[pass]);
#if AK_HAS_CP_ASYNC
      asm volatile(
          "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(place(tile, pass)),
          "l"(inside ? source : origin_), "r"(inside ? 16 : 0)
          : "memory");
#else
      held_[pass] = inside ? load<Bytes16>(source) : Bytes16{};
#endif
    }
  }

  // Completes the oldest fetch, into the tile that it named.
  AK_DEVICE void land(SwizzledTile<RowBytes> tile) {
#if !AK_HAS_CP_ASYNC
    AK_UNROLL for (int pass = 0; pass < kPasses; ++pass)
      store_shared(place(tile, pass), held_[pass]);
#endif
  }

 private:
  static AK_DEVICE uint32_t row() { return thread_x() / kPiecesPerRow; }
  static AK_DEVICE uint32_t piece() { return thread_x() % kPiecesPerRow; }
  static AK_DEVICE SharedAddress place(SwizzledTile<RowBytes> tile, int pass) {
    return tile.from_row(pass * kRowsPerPass).at(row(), piece());
  }

  const void* origin_;
  uint32_t offsets_[kPasses];
#if !AK_HAS_CP_ASYNC
  Bytes16 held_[kPasses];
#endif
};

}  // namespace ak
