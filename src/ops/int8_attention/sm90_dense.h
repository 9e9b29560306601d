// Dense attention on wgmma. Thread blocks are persistent, so that a task's first copies overlap
// the end of the one before. One wave chooses the tasks, and posts them to the others.
#pragma once

#define AK_REREAD_THREAD_INDEX
#include "dense.h"
#include "device/sm90_send.h"
#include "sm90_products.h"

namespace kernels::attend_int8 {

template <class Config>
class WgmmaDense {
  static constexpr bool kMasked = Config::mask_type != MaskType::no_mask;
  static constexpr int kWidth = Config::width, kBlocks = Config::key_blocks;
  using Task = attend_int8::Task<Config>;
  using Products = WarpgroupProducts<Config, kMasked>;
  using State = typename Products::State;
  using Queries = typename Products::Queries;
  using Ring = typename Products::Ring;
  static constexpr int kConsumers = Products::kConsumers;
  // Two warpgroups with a long softmax would only wait for each other.
  static constexpr bool kTakesTurns = !kMasked && (kConsumers == 3 || kWidth == 256);
  using Order = Turns<kTakesTurns ? kConsumers : 0>;

  struct Header {
    int8_t codes[kConsumers][kBlock * kWidth];
    Factors<kWidth> factors;
    float scales[kConsumers][kBlock];
    Task task;  // with no members after the last
  };
  using Shared = typename Products::template Shared<Header>;

 public:
  AK_DEVICE explicit WgmmaDense(const Args& args) : args_(args) {}

  AK_DEVICE void run() {
    Products::run(
        shared_,
        [&](int wave) {
          if (wave == 0) produce();
        },
        [&](int member, int first) { consume(member, first); });
  }

 private:
  // Tasks that would leave most of the last round idle are shared out in smaller parts, which
  // finish sooner.
  AK_DEVICE void for_each_task(auto body) const {
    const uint32_t tasks = Task::count(args_), grid = ak::grid_size(0);
    bool backwards = false;  // every other round, which evens out unequal tasks
    AK_NO_UNROLL for (uint32_t first = 0; first < tasks; first += grid, backwards = !backwards) {
      const uint32_t place = backwards ? grid - 1 - ak::block_x() : ak::block_x();
      const uint32_t left = ak::min(tasks - first, grid);
      const uint32_t parts = left * kConsumers <= grid ? kConsumers : 2 * left <= grid ? 2 : 1;
      if (place >= left * parts) break;
      const int part = (place >= left) + (place >= 2 * left);
      const int size = parts == 1 ? kConsumers : parts == kConsumers ? 1 : (kConsumers + 1) / 2;
      Task task(args_, first + place - part * left);
      task.first_block += part * size;
      task.members = ak::min(size, task.members - part * size);
      if (task.members > 0) body(task);
    }
  }

  AK_DEVICE void produce() {
    Ring ring;
    ak::Ring<2> turn;
    if (args_.query_starts) ak::await_inputs();
    for_each_task([&](const Task& task) {
      if (args_.q) {
        const int end = ak::min(task.queries, (task.first_block + task.members) * kBlock);
        task.query_rows(args_).prefetch_rows(task.first_block * kBlock, end);
      }
      ak::await_previous_kernel();
      auto& header = shared_.tasks[turn.stage];
      header.drained.wait(turn.parity ^ 1);
      if (ak::lane_index() == 0) {
        header.task = task;
        header.filled.expect(sizeof(header.factors));
        ak::copy_bytes(ak::shared_address(&header.factors), &task.factors(args_),
                       sizeof(header.factors), header.filled);
      }
      turn.next();
      stage_tiles(task.key_blocks(args_), task.low_bytes(args_, 0), task.tiles(), ring);
    });
    auto& header = shared_.tasks[turn.stage];
    header.drained.wait(turn.parity ^ 1);
    if (ak::lane_index() == 0) header.task.members = 0, header.filled.arrive();
  }

  // A tile whose keys need their low bytes is followed by a stage of those.
  AK_DEVICE void stage_tiles(const KeyBlock<kWidth>* blocks, const int8_t* low_bytes, int tiles,
                             Ring& ring) {
    constexpr int kBytes = kBlock * kWidth;
    uint32_t refined = 0;
    AK_NO_UNROLL for (int tile = 0; tile < tiles; ++tile, refined >>= 1) {
      shared_.await_free(ring);
      if (ak::elect_one()) shared_.fill(ring.stage, ring.stage, blocks + tile * kBlocks);
      ring.next();
      if (tile % ak::kWave == 0 && (kMasked || args_.is_causal)) {
        const auto* own = blocks + ak::min<int>(tile + ak::lane_index(), tiles - 1) * kBlocks;
        bool found = false;
        AK_UNROLL for (int key = 0; key < kBlocks * kBlock; key += kGroup)
          found |= needs_low_bytes(own[key / kBlock].steps.keys[key % kBlock]);
        refined = ak::ballot(found);
      }
      if (refined % 2 == 0) continue;
      shared_.await_free(ring);
      if (ak::elect_one()) {
        shared_.filled[ring.stage].expect(kBlocks * kBytes);
        AK_UNROLL for (int b = 0; b < kBlocks; ++b) {
          ak::copy_bytes(ak::shared_address(shared_.tiles[ring.stage][b].keys),
                         low_bytes + int64_t(tile * kBlocks + b) * kBytes, kBytes,
                         shared_.filled[ring.stage]);
        }
      }
      ring.next();
    }
  }

  AK_DEVICE void consume(int member, int wave_query) {
    const Order turns{member};
    turns.begin();
    Ring ring;
    ak::Ring<2> turn;
    QuerySource<Config> queries;
    // Through uniform(), or ptxas would carry all that follows from it across the tiles, and spill.
    const auto first = [&] { return int(ak::uniform(member * kBlock + wave_query)); };
    const auto await_task = [&] {
      auto& header = shared_.tasks[turn.stage];
      header.filled.wait(turn.parity);
      queries.start(args_, header.task, first(), member < header.task.members);
    };
    await_task();
    AK_NO_UNROLL while (shared_.tasks[turn.stage].task.members) {
      auto& header = shared_.tasks[turn.stage];
      const Task& task = header.task;
      turn.next();
      if (member >= ak::uniform(task.members)) {
        skip_tiles(task.tiles(), ring, turns);
        await_task();
      } else {
        queries.finish(args_, task, first(), header.factors.queries, header.codes[member],
                       header.scales[member]);
        ak::show_to_copy_engine();
        ak::sync_threads<ak::kWarpgroup>(1 + kConsumers + member);
        State state;
        state.load_scales(header.scales[member] + wave_query);
        const Attending<Config, State, Products::kOffset> wave{args_, task, state, first()};
        attend_tiles(wave, Queries(ak::shared_address(header.codes[member])).held(), ring, turns);
        // The next queries arrive while these results leave.
        await_task();
        wave.store(header.factors.results);
      }
      header.drained.arrive();
    }
  }

  AK_DEVICE uint32_t await_stage(Ring& ring) {
    const uint32_t stage = ring.stage;
    shared_.filled[stage].wait(ring.parity);
    ring.next();
    return stage;
  }

  AK_DEVICE void attend_tiles(const auto& wave, Queries codes, Ring& ring, Order turns) {
    const auto refine = [&](auto& scores) {
      const uint32_t stage = await_stage(ring);
      Products::template score<true>(scores, codes, shared_.tiles, &stage);
      shared_.release(stage);
    };
    const int tiles = ak::uniform(wave.task.tiles());
    AK_NO_UNROLL for (int tile = 0; tile < tiles; ++tile) {
      const auto weigh = [&](auto&... operands) { wave.weigh(tile, operands..., refine); };
      Products::attend(wave.state, codes, shared_, {await_stage(ring)}, weigh, turns);
    }
  }

  AK_DEVICE void skip_tiles(int tiles, Ring& ring, Order turns) {
    AK_NO_UNROLL for (tiles = ak::uniform(tiles); tiles > 0; --tiles) {
      const uint32_t stage = await_stage(ring);
      const TileSteps<kBlocks> steps([&](int b) { return &shared_.tiles[stage][b]; });
      if (steps.is_refined()) shared_.release(await_stage(ring));
      turns.take();
      turns.pass();
      shared_.release(stage);
    }
  }

  const Args& args_;
  Shared& shared_ = ak::held_shared_memory<Shared, Config>();
};

template <class Config>
AK_DEVICE void wgmma_dense(const Args& args) {
  WgmmaDense<Config>(args).run();
}

}  // namespace kernels::attend_int8
