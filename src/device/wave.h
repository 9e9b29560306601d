// Threads, waves and blocks. A wave has 32 lanes on every target.
#pragma once

#include "device/types.h"

namespace ak {

constexpr int kWave = 32;

#if AK_AMD
AK_DEVICE uint32_t thread_x() { return __builtin_amdgcn_workitem_id_x(); }
AK_DEVICE uint32_t thread_y() { return __builtin_amdgcn_workitem_id_y(); }
AK_DEVICE uint32_t block_width() { return __builtin_amdgcn_workgroup_size_x(); }
AK_DEVICE uint32_t block_height() { return __builtin_amdgcn_workgroup_size_y(); }
AK_DEVICE uint32_t block_x() { return __builtin_amdgcn_workgroup_id_x(); }
AK_DEVICE uint32_t block_y() { return __builtin_amdgcn_workgroup_id_y(); }
// Code object 5 puts the grid's size, in blocks, first among the hidden arguments.
AK_DEVICE uint32_t grid_size(int axis) {
  return ((const uint32_t*)__builtin_amdgcn_implicitarg_ptr())[axis];
}

// Orders shared memory alone, so that global loads stay in flight across it.
AK_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// Lets a wave's lanes read what others among them wrote to shared memory.
AK_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront", "local");
  __builtin_amdgcn_wave_barrier();
}

// The value of lane `lane ^ Mask`.
template <int Mask, class T>
AK_DEVICE T swap_lanes(T value) {
  static_assert(Mask <= 16);
  const int bits = bit_cast<int>(value);
  if constexpr (Mask == 16) {
    return bit_cast<T>(
        __builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xfedcba98, true, true));
  } else {
    constexpr int kRowXmask = 0x160;
    return bit_cast<T>(__builtin_amdgcn_update_dpp(0, bits, kRowXmask | Mask, 0xf, 0xf, true));
  }
}

// Marks a value that all lanes share, so that it can live in a scalar register.
AK_DEVICE uint32_t uniform(uint32_t value) {
  return __builtin_amdgcn_readfirstlane(value);
}

// The compiler moves no instruction across this point.
AK_DEVICE void keep_order() {
  __builtin_amdgcn_sched_barrier(0);
}
#else
// A kernel that is short of registers defines this before any include. What follows from the index
// is then worked out where it is used, and not held across the main loop.
#ifdef AK_REREAD_THREAD_INDEX
AK_DEVICE uint32_t thread_x() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
#else
AK_DEVICE uint32_t thread_x() { return threadIdx.x; }
#endif
AK_DEVICE uint32_t thread_y() { return threadIdx.y; }
AK_DEVICE uint32_t block_width() { return blockDim.x; }
AK_DEVICE uint32_t block_height() { return blockDim.y; }
AK_DEVICE uint32_t block_x() { return blockIdx.x; }
AK_DEVICE uint32_t block_y() { return blockIdx.y; }
AK_DEVICE uint32_t grid_size(int axis) { return axis == 0 ? gridDim.x : gridDim.y; }
AK_DEVICE void sync_block() { __syncthreads(); }
AK_DEVICE void sync_wave() { __syncwarp(); }

template <int Mask, class T>
AK_DEVICE T swap_lanes(T value) {
  return __shfl_xor_sync(~0u, value, Mask);
}

AK_DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }
AK_DEVICE void keep_order() {}
#endif

// These two are for blocks of one dimension.
AK_DEVICE uint32_t lane_index() {
  return thread_x() % kWave;
}
AK_DEVICE uint32_t wave_index() { return uniform(thread_x() / kWave); }

// Combines each aligned run of `Lanes` lanes. All of them get the same bits.
template <int Lanes, class T, class Combine>
AK_DEVICE T reduce_lanes(T value, Combine combine) {
  if constexpr (Lanes == 1) {
    return value;
  } else {
    value = reduce_lanes<Lanes / 2>(value, combine);
    return combine(value, swap_lanes<Lanes / 2>(value));
  }
}

template <int Lanes, class T>
AK_DEVICE T sum_lanes(T value) {
  return reduce_lanes<Lanes>(value, [](T a, T b) { return a + b; });
}

// The two halves of await_previous_kernel(), for a kernel that chooses when the next one starts.
AK_DEVICE void await_inputs() {
#if AK_HAS_EARLY_START
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
AK_DEVICE void start_next_kernel() {
#if AK_HAS_EARLY_START
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A kernel that declares `early_start` may begin while the previous one still runs. Every thread
// calls this before it touches global memory; it also lets the next kernel begin.
AK_DEVICE void await_previous_kernel() {
  await_inputs();
  start_next_kernel();
}

// Stands in for await_previous_kernel() in a chain of launches. An `independent` kernel needs
// nothing from the chain's earlier ones, the first of which waited for all before it, and so runs
// beside them. Its last block waits on the way out, so that to wait for it is to wait for them all.
class ChainLink {
 public:
  AK_DEVICE explicit ChainLink(bool independent) : independent_(independent) {
    if (!independent) await_inputs();
    start_next_kernel();
  }
  AK_DEVICE ~ChainLink() {
    if (independent_ && block_x() == grid_size(0) - 1) await_inputs();
  }

 private:
  const bool independent_;
};

}  // namespace ak
