// Transaction barriers, clusters and warp specialization.
#pragma once

#include "device/memory.h"
#include "device/wave.h"

namespace ak {

class Barrier {
 public:
  AK_DEVICE void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  AK_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster.
  AK_DEVICE void arrive_in_block(uint32_t rank) {
    asm volatile(
        "{ .reg .b32 twin;\n"
        "  mapa.shared::cluster.u32 twin, %0, %1;\n"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  // Arrives, and keeps the phase open until copies have delivered `bytes`.
  AK_DEVICE void expect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase of this parity. A new barrier counts parity 1 as ended.
  AK_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "  RETRY: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "  @!ended bra RETRY; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  AK_DEVICE SharedAddress address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// As shared_memory(), with the address in a register. Otherwise ptxas reads the block's place in
// its cluster again wherever a loop needs the address, which is slow.
template <class T, class Config>
AK_DEVICE T& held_shared_memory() {
  const SharedAddress address = uniform(shared_address(&shared_memory<T, Config>()));
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// A position in a ring of stages, with the parity of the current lap.
template <int Stages>
struct Ring {
  uint32_t stage = 0, parity = 0;

  AK_DEVICE void next() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }
};

// Makes new barriers visible to the copy engine and to every thread that will use them.
template <int ClusterBlocks>
AK_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if constexpr (ClusterBlocks > 1) {
    asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
  }
}

// True in one lane of a converged wave.
AK_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p;\n elect.sync _|p, 0xffffffff;\n selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Named barriers, for some of a block's threads. Barrier 0 is sync_block's.
template <int Threads>
AK_DEVICE void signal_threads(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}
template <int Threads>
AK_DEVICE void sync_threads(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}

// Warpgroups trade registers: one gives up what another then claims.
template <int Registers>
AK_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
AK_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace ak
