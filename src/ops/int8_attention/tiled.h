// Dense attention, one task a thread block, on whichever wave-wide instruction the target has.
#pragma once

#include "dense.h"
#include "wave_products.h"

namespace kernels::attend_int8 {

template <class Config>
AK_DEVICE void tiled(const Args& args) {
  using Products =
      WaveProducts<Config, Config::mask_type != MaskType::no_mask, Config::value_parts>;
  using State = typename Products::State;
  auto& shared = ak::shared_memory<typename Products::Shared, Config>();
  ak::await_previous_kernel();
  const Task<Config> task(args, ak::block_x());
  if (!task.members) return;

  Products products(shared);
  const int tiles = task.tiles();
  const auto blocks_in = [first = task.key_blocks(args), last = ak::max(0, tiles - 1)](int tile) {
    return [=](int b) { return first + ak::min(tile, last) * Config::key_blocks + b; };
  };
  const auto& factors = task.factors(args);

  // The scales pass through the values' tile, which is not yet in use.
  auto* scales = reinterpret_cast<float*>(shared.values);
  constexpr int kQueries = Config::query_blocks * kBlock;
  AK_UNROLL for (int round = 0; round < kQueries; round += Config::threads / ak::kWave * kGroup) {
    const int first = round + ak::wave_index() * kGroup;
    if (first >= kQueries) break;
    QuerySource<Config> queries;
    queries.start(args, task, first);
    queries.finish(args, task, first, factors.queries, shared.queries[first / kBlock],
                   scales + first / kBlock * kBlock);
  }
  products.begin(blocks_in(0));
  ak::sync_block();
  State state;
  const int first = products.member * kBlock + products.first_query;
  state.load_scales(scales + first);

  using Wave = Attending<Config, State, Products::kOffset>;
  const Wave wave{args, task, state, first};
  AK_NO_UNROLL for (int tile = 0; tile < tiles; ++tile) {
    const auto low = [&](int b) { return task.low_bytes(args, tile * Config::key_blocks + b); };
    products.attend(state, blocks_in(tile), blocks_in(tile + 1), true, [&](auto&... operands) {
      wave.weigh(tile, operands..., [&](auto& scores) { products.refine(scores, low); });
    });
  }
  products.end();
  if constexpr (ak::kAsyncCopy) {
    // With no scalar registers the loop cannot hold the task, so it is worked out again.
    const Task<Config> same(args, ak::uniform(ak::block_x()));
    Wave{args, same, state, first}.store(factors.results, products.first_channel);
  } else {
    wave.store(factors.results, products.first_channel);
  }
}

}  // namespace kernels::attend_int8
