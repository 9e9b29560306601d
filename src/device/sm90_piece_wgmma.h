// Warpgroup MMA of 64 columns on PieceTiles, whose first step overwrites its accumulators. They
// are then dead between products, and the compiler may use them for something else.
#pragma once

#include "device/piece_tile.h"
#include "device/sm90_wgmma.h"
#include "device/wave.h"

namespace ak {

// No swizzle: eight rows of a piece are 128 adjacent bytes, and pieces lie Rows * 16 apart.
template <int Rows>
struct PieceDescriptor {
  uint32_t low;

  AK_DEVICE explicit PieceDescriptor(SharedAddress tile) : low(tile / 16 % 0x4000 + (Rows << 16)) {}

  // Held in a register, where ptxas would work it out again in each round of a loop.
  AK_DEVICE PieceDescriptor held() const {
    PieceDescriptor copy = *this;
    copy.low = uniform(low);
    return copy;
  }

  // Element `index` of an array. All but a multiply-add can then be hoisted out of a loop.
  template <class Tile>
  AK_DEVICE PieceDescriptor(const Tile* tiles, uint32_t index)
      : PieceDescriptor(shared_address(tiles)) {
    low += index * (sizeof(Tile) / 16);
  }

  // In the tile that starts `bytes` further on.
  AK_DEVICE uint64_t at(uint32_t row, uint32_t piece, uint32_t bytes = 0) const {
    return uint64_t(128 / 16) << 32 | low + (bytes + PieceTile<Rows>::offset(row, piece)) / 16;
  }
};

#define AK_PIECE_SLOTS \
  "%0, %1, %2, " AK_SLOTS_32 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define AK_PIECE_WGMMA(TYPES, OPERANDS, ...)                                             \
  if (first) {                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32." TYPES " {" AK_PIECE_SLOTS \
                 "}, " OPERANDS ", 0;"                                                   \
                 : AK_SUMS_64("=r")                                                      \
                 : __VA_ARGS__);                                                         \
  } else {                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32." TYPES " {" AK_PIECE_SLOTS \
                 "}, " OPERANDS ", 1;"                                                   \
                 : AK_SUMS_64("+r")                                                      \
                 : __VA_ARGS__);                                                         \
  }

AK_DEVICE void wgmma_scores(int (&sums)[32], uint64_t a, uint64_t b,
                            bool first){AK_PIECE_WGMMA("s8.s8", "%32, %33", "l"(a), "l"(b))}

// `a` holds uint8 weights, as WeightMma::operand arranges them.
AK_DEVICE void wgmma_weights(int (&sums)[32], const Bytes16& a, uint64_t b, bool first){
    AK_PIECE_WGMMA("u8.u8", "{%32, %33, %34, %35}, %36", "r"(a.word[0]), "r"(a.word[1]),
                   "r"(a.word[2]), "r"(a.word[3]), "l"(b))}
#undef AK_PIECE_WGMMA
#undef AK_PIECE_SLOTS

// Where element i of a thread's run lies among the accumulators, for Int8Mma's order of rows.
AK_DEVICE constexpr int wgmma_sum_index(int row, int run, int i) {
  return 16 * run + i / 2 * 4 + 2 * row + i % 2;
}

}  // namespace ak
