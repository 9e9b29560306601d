// Loads that wait in shared memory, where registers cannot hold enough of them. It needs cp.async.
#pragma once

#include "device/tile_loader.h"

namespace ak {

// One wave's. A lane takes the pieces that it asked for itself, so nothing is synchronized.
template <int Depth, int Pieces>
struct LoadQueue {
  Bytes16 slots[Depth][Pieces][kWave];

  // Each `turn` is asked for in order, wanted or not, once turn - Depth is taken and used.
  AK_DEVICE void ask(uint32_t turn, const void* first, int64_t stride, bool wanted) {
#if AK_HAS_CP_ASYNC
    AK_UNROLL for (int i = 0; wanted && i < Pieces; ++i) {
      const SharedAddress slot = shared_address(&slots[turn % Depth][i][lane_index()]);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(slot),
                   "l"(advance(first, i * stride))
                   : "memory");
    }
#endif
    end_fetch_group();
  }

  // What was not wanted is whatever the slot held.
  AK_DEVICE void take(uint32_t turn, Bytes16 (&pieces)[Pieces]) const {
    await_fetch_groups<Depth - 1>();
    AK_UNROLL for (int i = 0; i < Pieces; ++i)
      pieces[i] = slots[turn % Depth][i][lane_index()];
  }
};

}  // namespace ak
