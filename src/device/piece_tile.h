// A tile stored by 16-byte pieces: every row's first piece, then every row's second, and so on.
//
// wgmma, ldmatrix and 128-bit LDS reads all take it without bank conflicts. A kernel that writes
// this order to global memory therefore spares its consumer any swizzle: the copy is flat.
#pragma once

#include "device/int8_mma.h"
#include "device/tile_loader.h"

namespace ak {

// Where shared_memory() starts. A block has no static LDS, so on AMD that is zero.
AK_DEVICE SharedAddress first_shared_address(const void* block_memory) {
#if AK_AMD
  return 0;
#else
  return shared_address(block_memory);
#endif
}

template <int Rows>
struct PieceTile {
  SharedAddress origin;
  uint32_t first_row = 0;

  static AK_DEVICE constexpr uint32_t offset(uint32_t row, uint32_t piece) {
    return 16 * (piece * Rows + row);
  }
  AK_DEVICE SharedAddress at(uint32_t row, uint32_t piece) const {
#if AK_AMD
    // LLVM would merge each constant with the lane's part and hold one address a load. Passing
    // that part through an idle DPP move leaves the constants to the instructions' offset fields.
    constexpr uint32_t kSameLane = 0xe4, kLanePieces = Int8Mma::kPieces;
    const uint32_t lane_part = offset(row, piece % kLanePieces);
    return origin + __builtin_amdgcn_update_dpp(0u, lane_part, kSameLane, 0xf, 0xf, true) +
           offset(first_row, piece - piece % kLanePieces);
#else
    return origin + offset(first_row + row, piece);
#endif
  }
  AK_DEVICE PieceTile from_row(uint32_t row) const { return {origin, first_row + row}; }
};

// A block's flat copy from global to shared memory, in the two steps of TileLoader.
template <int Bytes, int Threads>
class FlatLoader {
  static constexpr int kPassBytes = 16 * Threads, kPasses = Bytes / kPassBytes;
  static_assert(Bytes % kPassBytes == 0);

 public:
  AK_DEVICE void fetch(SharedAddress destination, const void* source) {
    AK_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const void* piece = advance(advance(source, 16 * thread_x()), pass * kPassBytes);
#if AK_HAS_CP_ASYNC
      fetch_piece(place(destination, pass), piece);
#else
      held_[pass] = load<Bytes16>(piece);
#endif
    }
  }

  AK_DEVICE void land(SharedAddress destination) {
#if !AK_HAS_CP_ASYNC
    AK_UNROLL for (int pass = 0; pass < kPasses; ++pass)
      store_shared(place(destination, pass), held_[pass]);
#endif
  }

 private:
  static AK_DEVICE SharedAddress place(SharedAddress destination, int pass) {
    return destination + 16 * thread_x() + pass * kPassBytes;
  }

#if !AK_HAS_CP_ASYNC
  Bytes16 held_[kPasses];
#endif
};

}  // namespace ak
