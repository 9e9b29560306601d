// Each channel's statistics over a head's pooled blocks. A lane has a channel, and waves take turns
// at the blocks.
#pragma once

#include "common.h"

namespace kernels::sol_statistics {

using namespace ak::sol;

template <class Config>
AK_DEVICE void statistics(const Args& args) {
  constexpr int kWaves = Config::threads / ak::kWave;
  auto& shared = ak::shared_memory<float[6][kWaves][ak::kWave], Config>();
  const int blocks = blocks_of(args.keys), wave = ak::wave_index(), lane = ak::lane_index();
  const uint32_t slices = args.head_dim / ak::kWave;
  const int64_t head = ak::block_x() / slices;
  const int channel = ak::block_x() % slices * ak::kWave + lane;
  const auto at = [&](int block) { return (head * blocks + block) * args.head_dim + channel; };
  const auto combined = [&](int slot, float value, auto combine) {
    shared[slot][wave][lane] = value;
    ak::sync_block();
    float result = 0;
    AK_UNROLL for (const auto& from : shared[slot])
      result = combine(result, from[lane]);
    return result;
  };
  const auto add = [](float a, float b) { return a + b; };
  ak::await_previous_kernel();

  float sum = 0, token_sum = 0, tokens = 0, live_blocks = 0, largest = 0;
  _Pragma("unroll 4") for (int block = wave; block < blocks; block += kWaves) {
    const float mean = args.key_means[at(block)], live = args.key_counts[head * blocks + block];
    live_blocks += live > 0;
    sum += mean;
    token_sum = ak::fma(mean, live, token_sum);
    tokens += live;
    largest = ak::max_magnitude(largest, args.value_maxima[at(block)]);
  }
  live_blocks = ak::max_number(combined(5, live_blocks, add), 1);
  const float mean = combined(0, sum, add) / live_blocks;
  float squares = 0;
  _Pragma("unroll 4") for (int block = wave; block < blocks; block += kWaves) {
    const float gap = args.key_means[at(block)] - mean;
    if (args.key_counts[head * blocks + block] > 0) squares = ak::fma(gap, gap, squares);
  }
  squares = combined(1, squares, add);
  token_sum = combined(2, token_sum, add);
  tokens = combined(3, tokens, add);
  largest = combined(4, largest, [](float a, float b) { return ak::max_magnitude(a, b); });
  if (wave > 0) return;
  const int64_t index = head * args.head_dim + channel;
  args.mean[index] = mean;
  args.variance[index] = squares / live_blocks;
  args.token_mean[index] = token_sum / ak::max_number(tokens, 1);
  args.v_scales[index] = ak::max_magnitude(step_for(largest * args.margin), args.least_scale);
}

}  // namespace kernels::sol_statistics
