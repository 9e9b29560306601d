// Reaching other blocks of the cluster, and asynchronous writes from shared to global memory.
#pragma once

#include "device/sm90_barrier.h"

namespace ak {

AK_DEVICE uint32_t cluster_blocks() {
  uint32_t blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}

AK_DEVICE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The twin of a shared address in a block of the cluster.
AK_DEVICE SharedAddress in_block(SharedAddress address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Waits for every thread of the cluster, and orders their shared memory. Waves must be converged.
AK_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;\n barrier.cluster.wait.aligned;" ::: "memory");
}

AK_DEVICE Bytes16 load_from_cluster(SharedAddress address) {
  Bytes16 bytes;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bytes.word[0]), "=r"(bytes.word[1]), "=r"(bytes.word[2]), "=r"(bytes.word[3])
               : "r"(address)
               : "memory");
  return bytes;
}

// Writes four words, and counts their bytes on a barrier of the block that receives them.
AK_DEVICE void send_words(SharedAddress destination, const uint32_t* words, SharedAddress barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(destination),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(barrier)
      : "memory");
}

// Each thread that wrote a part of a box calls this, before the barrier that precedes send_box.
AK_DEVICE void show_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The parts of the box that lie outside the tensor are left out.
AK_DEVICE void send_box(const TensorMap& map, const int (&at)[2], SharedAddress source) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(source)
      : "memory");
}

// Waits until this thread's boxes have left shared memory.
AK_DEVICE void await_sent_boxes() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace ak
