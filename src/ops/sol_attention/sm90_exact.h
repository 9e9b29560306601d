// The exact blocks on wgmma, in persistent thread blocks.
//
// One wave stages the union of the members' routes, a block a stage, and each member has another
// that posts it its tiles. Their instructions take issue slots from the members, so the work is
// spread over the schedulers, and done a word of the route at a time.
#pragma once

#define AK_REREAD_THREAD_INDEX
#include "exact.h"
#include "ops/int8_attention/sm90_products.h"
#include "sm90_mailbox.h"

namespace kernels::sol_attn {

template <class Config>
class WgmmaExact {
  using Task = sol_attn::Task<Config>;
  using Products = WarpgroupProducts<Tiling<Config>, false, kFills>;
  using Mailbox = ak::sol::Mailbox<Config::stages>;
  using Place = ak::sol::Place<Config::stages>;
  static constexpr int kMembers = Config::query_blocks;
  static_assert(kMembers == 1 || kReach < Config::stages);

  // All of it comes by TMA, so no consumer waits for global memory.
  struct Header {
    int8_t codes[kMembers][Products::kBytes];
    float scales[kMembers][kBlock], value_factors[Config::head_dim];
    uint32_t index;
  };
  struct Shared : Products::template Shared<Header> {
    Mailbox mailboxes[kMembers];
  };

 public:
  AK_DEVICE explicit WgmmaExact(const Args& args) : args_(args) {}

  AK_DEVICE void run() {
    if (ak::thread_x() < kMembers * ak::kWave) shared_.mailboxes[ak::thread_x() / ak::kWave].init();
    Products::run(
        shared_,
        [&](int wave) {
          ak::await_previous_kernel();
          if (wave == 0) {
            load();
          } else if (wave <= kMembers) {
            post(wave - 1);
          }
        },
        [&](int member, int first) { consume(member, first); });
  }

 private:
  AK_DEVICE bool exists(uint32_t index) const {
    return index < args_.batch * args_.heads * Task::per_head(args_);
  }
  static AK_DEVICE void sync_producers() { ak::sync_threads<(1 + kMembers) * ak::kWave>(1); }

  // Calls body(first block, the word of `member`, the union). Each calls sync_producers() once, so
  // that no wave begins a word before all earlier ones are on their way.
  static AK_DEVICE void for_each_word(const Task& task, int member, auto body) {
    AK_NO_UNROLL for (int first = 0; first <= task.first_gathered(); first += 32) {
      const auto [own, all] = task.merged_word(member, first / 32);
      if (all) body(first, own, all);
    }
  }

  AK_DEVICE void fill(auto& header, const Task& task) const {
    const auto copy = [&](auto& to, const auto* from, uint32_t bytes) {
      ak::copy_bytes(ak::shared_address(&to), from, bytes, header.filled);
    };
    const uint32_t queries = task.members() * kBlock;
    const int64_t first = task.query_block(0) * kBlock;
    header.filled.expect(queries * (Config::head_dim + 4) + sizeof(header.value_factors));
    copy(header.codes, args_.q_codes + first * Config::head_dim, queries * Config::head_dim);
    copy(header.scales, args_.q_scales + first, 4 * queries);
    copy(header.value_factors, args_.v_factors + int64_t(task.head) * Config::head_dim,
         sizeof(header.value_factors));
  }

  // That of a block's values, or zero if any of its steps is marked.
  static AK_DEVICE float plain_step(const Steps& steps) {
    float least = steps.values[0];
    AK_UNROLL for (int key = 0; key < kBlock; key += kGroup)
      least = ak::bit_cast<int>(steps.keys[key]) < 0 ? 0 : least;
    return ak::max_number(least, 0);
  }

  // Routes differ in length, so with a counter each block takes the next task when it is ready.
  AK_DEVICE void load() {
    const uint32_t lane = ak::lane_index();
    typename Products::Ring ring;
    uint32_t index = ak::block_x(), count = 0;
    AK_NO_UNROLL for (ak::Ring<2> turn;; turn.next()) {
      const Task task(args_, index);
      auto& header = shared_.tasks[turn.stage];
      header.drained.wait(turn.parity ^ 1);
      if (ak::elect_one()) {
        header.index = index;
        exists(index) ? fill(header, task) : header.filled.arrive();
      }
      sync_producers();
      if (!exists(index)) return;

      for_each_word(task, lane % 4, [&](int first, uint32_t own, uint32_t all) {
        sync_producers();
        const auto stage_each = [&](auto source) {
          AK_NO_UNROLL for (; all; all &= all - 1, ring.next(), ++count) {
            const int bit = ak::lowest_bit(all);
            shared_.await_free(ring);
            if (ak::elect_one()) shared_.fill(ring.stage, count % kFills, source(bit));
            // Lane m stands in for member m, if that skips the block.
            if (lane < kMembers && !(own >> bit & 1))
              ak::arrive_for(shared_.drained[ring.stage], ak::kWarpgroup);
            ak::sync_wave();
          }
        };
        if (first < task.first_gathered()) {
          stage_each([start = task.key_block(first)](int bit) { return start + bit; });
        } else {
          stage_each([&](int bit) { return task.key_block(first + bit); });
        }
      });
      if (args_.tasks_taken && lane == 0) index = ak::take_ticket(*args_.tasks_taken);
      index = ak::uniform(index) + ak::grid_size(0);
    }
  }

  AK_DEVICE void post(int member) {
    Mailbox& mailbox = shared_.mailboxes[member];
    typename Mailbox::Cursor sent;
    Place place;
    AK_NO_UNROLL for (ak::Ring<2> turn;; turn.next()) {
      sync_producers();
      const uint32_t index = ak::uniform(shared_.tasks[turn.stage].index);
      if (!exists(index)) return;
      const Task task(args_, index);
      for_each_word(task, member, [&](int first, uint32_t own, uint32_t all) {
        const uint32_t lane = ak::lane_index();
        const bool may_be_plain =
            !Config::biased && own >> lane & 1 && first < task.first_gathered();
        const float step = may_be_plain ? plain_step(task.key_block(first + lane)->steps) : 0;
        sync_producers();
        if (own) mailbox.post(sent, own, all, step, first, place);
        place = place.plus(ak::count_bits(all));
      });
      mailbox.post_last(sent);
    }
  }

  AK_DEVICE void consume(int member, int wave_query) {
    Mailbox& mailbox = shared_.mailboxes[member];
    typename Mailbox::Cursor read;
    AK_NO_UNROLL for (ak::Ring<2> turn;; turn.next()) {
      auto& header = shared_.tasks[turn.stage];
      header.filled.wait(turn.parity);
      const uint32_t index = ak::uniform(shared_.tasks[turn.stage].index);
      if (!exists(index)) return;
      const Task task(args_, index);
      const typename Products::Queries codes(ak::shared_address(header.codes[member]));
      typename Products::State state;
      state.load_scales(header.scales[ak::min(member, task.members() - 1)] + wave_query);
      task.start_from_tail(state, member, header.value_factors);
      const auto plain = [&](auto&... operands) { state.template weigh_all<0>(operands...); };

      const Letter* letter;
      Letter::Head head = {Letter::kEndsBatch};
      const auto open_next = [&] {
        letter = &mailbox.next(read, head.bits);
        const Letter::Head own = letter->head;
        head = {ak::uniform(own.bits),
                {ak::uniform(own.stages[0]), ak::uniform(own.stages[1])},
                own.block};
      };
      const auto await_blocks = [&](int count) {
        const Letter::Waits waits = letter->waits;
        AK_UNROLL for (int i = 0; i < count; ++i)
          static_cast<ak::Barrier*>(ak::advance(shared_.filled, waits.offsets[i]))
              ->wait(waits.parities[i]);
      };
      AK_NO_UNROLL for (open_next();; open_next()) {
        // A loop of its own, or ptxas would reach the usual kind through a jump table.
        AK_NO_UNROLL for (; !Config::biased && head.kind() == Letter::kTwo; open_next()) {
          await_blocks(2);
          const Letter::Values values = letter->values;
          Products::attend(state, codes, shared_, head.stages,
                           [&](const auto& scores, const auto& steps, auto& weights) {
                             state.template weigh_all<0>(scores, steps.keys, values.of, weights);
                           });
        }
        if (head.kind() == Letter::kLast) break;
        await_blocks(1);
        if (!Config::biased && head.kind() == Letter::kOne) {
          Products::attend(state, codes, shared_, {head.stages[0]}, plain);
        } else {
          Products::attend(
              state, codes, shared_, {head.stages[0]},
              task.template careful_softmax<0>(state, ak::uniform(letter->head.block)));
        }
      }
      // Through uniform(), or ptxas would carry the rows' position from task to task, and spill.
      task.store(state, member, ak::uniform(wave_query), header.value_factors);
      header.drained.arrive();
    }
  }

  const Args& args_;
  Shared& shared_ = ak::held_shared_memory<Shared, Config>();
};

template <class Config>
AK_DEVICE void wgmma_exact(const Args& args) {
  WgmmaExact<Config>(args).run();
}

}  // namespace kernels::sol_attn
