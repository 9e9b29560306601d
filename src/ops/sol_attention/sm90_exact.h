// The exact blocks on wgmma, in persistent thread blocks.
//
// One wave stages the union of the members' routes, a block a stage, and each member has another
// that posts it its tiles. Their instructions take issue slots from the members, so the work is
// spread over the schedulers, and done a word of the route at a time.
#pragma once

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

  struct Shared : Products::Shared {
    Mailbox mailboxes[kMembers];
    uint32_t tasks[2];
  };

 public:
  AK_DEVICE explicit WgmmaExact(const Args& args) : args_(args) {}

  AK_DEVICE void run() {
    if (ak::thread_x() < kMembers * ak::kWave) shared_.mailboxes[ak::thread_x() / ak::kWave].init();
    Products::run(
        shared_,
        [&](int wave) {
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

  // Calls body(first block, the word of `member`, the union). No wave begins a word before all
  // earlier ones are on their way.
  static AK_DEVICE void for_each_word(const Task& task, int member, auto body) {
    AK_NO_UNROLL for (int first = 0; first <= task.first_gathered(); first += 32) {
      const auto [own, all] = task.merged_word(member, first / 32);
      if (!all) continue;
      sync_producers();
      body(first, own, all);
    }
  }

  // Routes differ in length, so with a counter each block takes the next task when it is ready.
  AK_DEVICE void load() {
    const uint32_t lane = ak::lane_index();
    typename Products::Ring ring;
    uint32_t index = ak::block_x(), count = 0;
    AK_NO_UNROLL for (ak::Ring<2> turn;; turn.next()) {
      const Task task(args_, index);
      auto& queries = shared_.queries[turn.stage];
      queries.drained.wait(turn.parity ^ 1);
      if (ak::elect_one()) {
        shared_.tasks[turn.stage] = index;
        exists(index) ? queries.fill(args_, task.query_block(0), task.members(), task.head)
                      : queries.filled.arrive();
      }
      sync_producers();
      if (!exists(index)) return;

      for_each_word(task, lane % 4, [&](int first, uint32_t own, uint32_t all) {
        const auto stage_each = [&](auto source) {
          AK_NO_UNROLL for (; all; all &= all - 1, ring.next(), ++count) {
            const int bit = ak::lowest_bit(all);
            shared_.await_free(ring);
            if (ak::elect_one()) shared_.fill(ring.stage, count % kFills, source(bit), 1);
            // Lane m stands in for member m, if that skips the block.
            if (lane < kMembers && !(own >> bit & 1))
              ak::arrive_for(shared_.drained[ring.stage], ak::kWarpgroup);
            ak::sync_wave();
          }
        };
        if (first < task.first_gathered()) {
          const KeyBlock start = task.first_key_block().template plus<Config::head_dim>(first);
          stage_each([&](int bit) { return start.plus<Config::head_dim>(bit); });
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
      const uint32_t index = ak::uniform(shared_.tasks[turn.stage]);
      if (!exists(index)) return;
      const Task task(args_, index);
      for_each_word(task, member, [&](int first, uint32_t own, uint32_t all) {
        if (own) {
          const uint32_t lane = ak::lane_index();
          const bool careful =
              own >> lane & 1 && (Config::biased || task.live_keys(first + lane) < kBlock);
          mailbox.post(sent, own, all, ak::ballot(careful), first, place);
        }
        place = place.plus(ak::count_bits(all));
      });
      mailbox.post_last(sent);
    }
  }

  AK_DEVICE void consume(int member, int wave_query) {
    Mailbox& mailbox = shared_.mailboxes[member];
    typename Mailbox::Cursor read;
    AK_NO_UNROLL for (ak::Ring<2> turn;; turn.next()) {
      auto& queries = shared_.queries[turn.stage];
      queries.filled.wait(turn.parity);
      const uint32_t index = ak::uniform(shared_.tasks[turn.stage]);
      if (!exists(index)) return;
      const Task task(args_, index);
      const ak::SharedAddress codes = ak::shared_address(queries.codes[member]);
      typename Products::State state;
      state.load_scales(queries.scales[ak::min(member, task.members() - 1)] + wave_query);
      task.start_from_tail(state, member, queries.value_scales);
      const auto plain = [&](auto&... operands) { state.template weigh_all<0>(operands...); };

      Letter letter = mailbox.next(read);
      const auto await_stage = [&](int first_bit) {
        const Place place = letter.place<Config::stages>(first_bit);
        shared_.filled[place.fill()].wait(place.parity());
        return place.stage;
      };
      AK_NO_UNROLL for (;; letter = mailbox.next(read, letter)) {
        // A loop of its own, or ptxas would reach the usual kind through a jump table.
        AK_NO_UNROLL for (; letter.kind() == Letter::kTwo; letter = mailbox.next(read, letter)) {
          Products::attend(state, codes, shared_,
                           {await_stage(Letter::kFirst), await_stage(Letter::kSecond)}, plain);
        }
        if (letter.kind() == Letter::kLast) break;
        const uint32_t stage = await_stage(Letter::kFirst);
        if (letter.kind() == Letter::kOne) {
          Products::attend(state, codes, shared_, {stage}, plain);
        } else {
          Products::attend(state, codes, shared_, {stage},
                           task.template careful_softmax<0>(state, letter.careful_block()));
        }
      }
      // Through uniform(), or ptxas would carry the rows' position from task to task, and spill.
      task.store(state, member, ak::uniform(wave_query), queries.value_scales);
      queries.drained.arrive();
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
