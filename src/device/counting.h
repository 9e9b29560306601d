// Votes and integer counters. Integer sums do not depend on the order of their terms.
#pragma once

#include "device/types.h"

namespace ak {

#if AK_AMD
// A bit for each lane in which `vote` holds.
AK_DEVICE uint32_t ballot(bool vote) {
  return __builtin_amdgcn_ballot_w32(vote);
}
AK_DEVICE bool any_lane(bool vote) { return ballot(vote); }
AK_DEVICE int count_bits(uint32_t word) { return __builtin_popcount(word); }
AK_DEVICE int lowest_bit(uint32_t word) { return __builtin_ctz(word); }
AK_DEVICE void add_to_counter(uint32_t& counter, uint32_t amount) {
  __scoped_atomic_fetch_add(&counter, amount, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
#else
AK_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }
AK_DEVICE bool any_lane(bool vote) { return __any_sync(~0u, vote); }
AK_DEVICE int count_bits(uint32_t word) { return __popc(word); }
AK_DEVICE int lowest_bit(uint32_t word) { return __ffs(word) - 1; }
AK_DEVICE int highest_bit(uint32_t word) { return 31 - __clz(word); }
AK_DEVICE float read_lane(float value, uint32_t lane) { return __shfl_sync(~0u, value, lane); }
AK_DEVICE void add_to_counter(uint32_t& counter, uint32_t amount) { atomicAdd(&counter, amount); }
AK_DEVICE uint32_t take_ticket(uint32_t& counter) { return atomicAdd(&counter, 1); }
#endif

}  // namespace ak
