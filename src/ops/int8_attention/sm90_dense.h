// Dense attention on wgmma. Thread blocks are persistent, so that a task's first copies overlap
// the end of the one before.
#pragma once

#include "dense.h"
#include "sm90_products.h"

namespace kernels::attend_int8 {

template <class Config>
class WgmmaDense {
  using Task = attend_int8::Task<Config>;
  using Products = WarpgroupProducts<Config, Task::kMasked>;
  static constexpr int kConsumers = Products::kConsumers;
  // Two warpgroups with a long softmax would only wait for each other.
  static constexpr bool kTakesTurns = !Task::kMasked && (kConsumers == 3 || Config::width == 256);
  using Shared = typename Products::Shared;

 public:
  AK_DEVICE explicit WgmmaDense(const Args& args) : args_(args) {}

  AK_DEVICE void run() {
    Products::run(
        shared_,
        [&](int wave) {
          if (wave == 0 && ak::elect_one()) produce();
        },
        [&](int member, int first) { consume(member, first); });
  }

 private:
  // Calls body(task, number of query blocks, turn). Tasks that would leave most of the last round
  // idle are shared out in smaller parts, which finish sooner.
  AK_DEVICE void for_each_task(auto body) const {
    const uint32_t tasks = args_.batch * args_.heads * Task::per_head(args_);
    const uint32_t grid = ak::grid_size(0);
    ak::Ring<2> turn;
    AK_NO_UNROLL for (uint32_t first = 0; first < tasks; first += grid, turn.next()) {
      // Every other round runs backwards, which evens out causal tasks.
      const uint32_t place = turn.stage ? grid - 1 - ak::block_x() : ak::block_x();
      const uint32_t left = ak::min(tasks - first, grid);
      const uint32_t parts = left * kConsumers <= grid ? kConsumers : 2 * left <= grid ? 2 : 1;
      if (place >= left * parts) break;
      const int part = (place >= left) + (place >= 2 * left);
      const int size = parts == 1 ? kConsumers : parts == kConsumers ? 1 : (kConsumers + 1) / 2;
      Task task(args_, first + place - part * left);
      const int end = ak::min(task.first_block + kConsumers, blocks_of(args_.queries));
      task.first_block += part * size;
      if (task.first_block >= end) break;
      body(task, ak::min(size, end - task.first_block), turn);
    }
  }

  AK_DEVICE void produce() {
    typename Products::Ring ring;
    for_each_task([&](const Task& task, int members, ak::Ring<2> turn) {
      shared_.queries[turn.stage].drained.wait(turn.parity ^ 1);
      shared_.queries[turn.stage].fill(args_, task.query_block(0), members, task.kv_head());
      const KeyBlock first = task.first_key_block();
      const int end = task.tiles() * Config::key_blocks;
      AK_NO_UNROLL for (int block = 0; block < end; block += Config::key_blocks, ring.next()) {
        shared_.await_free(ring);
        shared_.fill(ring.stage, ring.stage, first.plus<Config::width>(block),
                     ak::min(Config::key_blocks, blocks_of(args_.keys) - block));
      }
    });
  }

  AK_DEVICE void consume(int member, int wave_query) {
    const Turns<kTakesTurns ? kConsumers : 0> turns{member};
    turns.begin();
    typename Products::Ring ring;
    for_each_task([&](const Task& task, int members, ak::Ring<2> turn) {
      auto& queries = shared_.queries[turn.stage];
      queries.filled.wait(turn.parity);
      if (member < members) {
        const int first_query = (task.first_block + member) * kBlock + wave_query;
        typename Products::State state;
        state.load_scales(queries.scales[member] + wave_query);
        task.template sweep<Products::kOffset>(state, first_query, [&](int, auto weigh) {
          shared_.filled[ring.stage].wait(ring.parity);
          Products::attend(state, ak::shared_address(queries.codes[member]), shared_, {ring.stage},
                           weigh, turns);
          ring.next();
        });
        task.store(state, first_query, queries.value_scales);
      } else {
        AK_NO_UNROLL for (int tile = task.tiles(); tile > 0; --tile, ring.next()) {
          shared_.filled[ring.stage].wait(ring.parity);
          turns.take();
          turns.pass();
          shared_.release(ring.stage);
        }
      }
      queries.drained.arrive();
    });
  }

  const Args& args_;
  Shared& shared_ = ak::held_shared_memory<Shared, Config>();
};

template <class Config>
AK_DEVICE void wgmma_dense(const Args& args) {
  WgmmaDense<Config>(args).run();
}

}  // namespace kernels::attend_int8
