// The exact blocks, one task a thread block, on whichever wave-wide instruction the target has.
#pragma once

#include "exact.h"
#include "ops/int8_attention/wave_products.h"

namespace kernels::sol_attn {

template <class Config>
AK_DEVICE void tiled(const Args& args) {
  using Products = WaveProducts<Tiling<Config>, false>;
  const Task<Config> task(args, ak::block_x());
  Products products(ak::shared_memory<typename Products::Shared, Config>());
  const float* value_factors = args.v_factors + int64_t(task.head) * Config::head_dim;
  const auto tile = [&](int block) {
    return [found = task.key_block(block)](int) { return found; };
  };
  ak::await_previous_kernel();

  typename Task<Config>::Walk walk(task, products.member);
  walk.next();
  products.copy_queries([&](int member) {
    return args.q_codes + task.query_block(member) * kBlock * Config::head_dim;
  });
  products.begin(tile(walk.block));
  typename Products::State state;
  state.load_scales(args.q_scales + task.query_block(products.member) * kBlock +
                    products.first_query);
  task.start_from_tail(state, products.member, value_factors);

  AK_NO_UNROLL while (walk.block != task.kEnd) {
    const int block = walk.block;
    const bool active = Config::query_blocks == 1 || ak::uniform(walk.routed);
    walk.next();
    const auto weigh = [&](const auto& scores, const auto& steps, auto& weights) {
      if (Config::biased || steps.is_marked())
        return task.template careful_softmax<Products::kOffset>(state, block)(scores, steps,
                                                                              weights);
      state.template weigh_all<Products::kOffset>(scores, steps, weights);
    };
    products.attend(state, tile(block), tile(walk.block == task.kEnd ? block : walk.block), active,
                    weigh);
  }
  products.end();
  task.store(state, products.member, products.first_query, value_factors);
}

}  // namespace kernels::sol_attn
