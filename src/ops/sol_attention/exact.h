// What both exact kernels do around their products: merge routes, start from the tail, mask, store.
//
// A thread block serves neighbouring query blocks, its members, and stages each key block that any
// of them routes once. A member meets its own blocks in rising order whoever its neighbours are,
// so every schedule of a kernel gives the same bits.
#pragma once

#include "common.h"
#include "ops/int8_attention/query_state.h"

namespace kernels::sol_attn {

using namespace ak::sol;

template <class Schedule>
struct Tiling : Schedule {
  static constexpr int width = Schedule::head_dim, key_blocks = 1;
};

template <class Config>
struct Task {
  static constexpr int kWidth = Config::head_dim, kMembers = Config::query_blocks;
  static constexpr int kEnd = 1 << 30;
  static constexpr int kPairBits = 8;
  const Args& args;
  uint32_t head;  // counted through the batch
  int first_block;

  static AK_DEVICE uint32_t per_head(const Args& args) {
    return ak::ceil_div(args.queries, kMembers * kBlock);
  }

  AK_DEVICE Task(const Args& args, uint32_t index)
      : args(args), head(index / per_head(args)), first_block(index % per_head(args) * kMembers) {}

  AK_DEVICE int members() const { return ak::min(kMembers, blocks_of(args.queries) - first_block); }

  // Counted through all heads. An absent member repeats the last.
  AK_DEVICE int64_t query_block(int member) const {
    return int64_t(head) * blocks_of(args.queries) + first_block + ak::min(member, members() - 1);
  }

  // Blocks of gathered tokens are numbered from here, far enough from the routed ones never to
  // share a tile with them, and kPairBits apart for each pair that has a member in the task.
  AK_DEVICE int first_gathered() const {
    return 32 * (route_words(args.keys) + 1);
  }

  // A word of one member's route, and of the union of all. All lanes of a wave take part.
  struct MergedWord {
    uint32_t own, all;
  };
  AK_DEVICE MergedWord merged_word(int member, int word) const {
    const uint32_t own = route_word(member, word);
    const uint32_t each = kMembers == 1 ? own : route_word(ak::lane_index() % 4, word);
    const auto either = [](uint32_t a, uint32_t b) { return a | b; };
    return {own, ak::uniform(ak::reduce_lanes<4>(each, either))};
  }

  // Steps through the union of the members' blocks. All lanes of a wave walk together.
  class Walk {
   public:
    AK_DEVICE Walk(const Task& task, int member) : task_(task), member_(member) {}

    int block;  // kEnd after the last
    bool routed;  // by `member`

    AK_DEVICE void next() {
      while (!all_) {
        if (32 * ++word_ > task_.first_gathered()) {
          block = kEnd;
          return;
        }
        const MergedWord merged = task_.merged_word(member_, word_);
        own_ = merged.own, all_ = merged.all;
      }
      const int bit = ak::lowest_bit(all_);
      all_ &= all_ - 1;
      block = 32 * word_ + bit;
      routed = own_ >> bit & 1;
    }

   private:
    const Task& task_;
    const int member_;
    int word_ = -1;
    uint32_t all_ = 0, own_ = 0;
  };

  AK_DEVICE const KeyBlock<kWidth>* key_block(int block) const {
    using Blocks = const KeyBlock<kWidth>*;
    if (block >= first_gathered()) return Blocks(args.token_blocks) + gathered_index(block);
    return Blocks(args.blocks) + int64_t(head) * blocks_of(args.keys) + block;
  }

  // The softmax of a block that is marked, or has a bias.
  template <int Offset, class State>
  AK_DEVICE auto careful_softmax(State& state, int block) const {
    const int64_t routed = head / uint32_t(args.heads) * args.key_bias_stride + block * kBlock;
    const float* bias = block < first_gathered() ? args.key_bias + routed
                                                 : args.token_bias + gathered_index(block) * kBlock;
    return [&state, bias](auto&... operands) {
      state.template weigh_apart<Offset>(operands..., [&](int, int group, float (&logits)[kGroup]) {
        AK_UNROLL for (int first = 0; first < kGroup * Config::biased; first += 4) {
          const auto terms = ak::load<Floats4>(bias + first_key_of(group) + first);
          AK_UNROLL for (int i = 0; i < 4; ++i)
            logits[first + i] = ak::fma(terms.value[i], ak::kLog2e, logits[first + i]);
        }
      });
    };
  }

  // The tail is the same for all of a block's queries, and serves as their first tile.
  template <class State>
  AK_DEVICE void start_from_tail(State& state, int member, const float* value_factors) const {
    if (!args.tails) return;
    const auto tail = ak::load<Tail>(args.tails + 2 * query_block(member));
    const float* sums = args.tail_sums + query_block(member) * kWidth;
    float terms[State::kRuns][ak::kRun];
    AK_UNROLL for (int i = 0; i < 2 * State::kRuns; ++i) {
      const int channel = State::channel(i / 2) + i % 2 * 4;
      const auto own = ak::load<Floats4>(sums + channel),
                 factors = ak::load<Floats4>(value_factors + channel);
      AK_UNROLL for (int j = 0; j < 4; ++j)
        terms[i / 2][i % 2 * 4 + j] = own.value[j] * ak::reciprocal(factors.value[j]);
    }
    state.start_from(tail.peak, tail.mass, terms);
  }

  template <class State>
  AK_DEVICE void store(const State& state, int member, int wave_query,
                       const float* value_factors) const {
    const int64_t batch = head / uint32_t(args.heads), own_head = head % uint32_t(args.heads);
    ak::with_dtype(args.dtype, [&](auto type) {
      using Packed = ak::PackedRun<type.value>;
      state.finish(value_factors, [&](int row, int run, float (&values)[ak::kRun]) {
        const int query = (first_block + member) * kBlock + wave_query + State::query(row),
                  channel = State::channel(run);
        if (query >= args.queries) return;
        const int64_t offset = ak::kBytesOf<type.value> *
                               (batch * args.out_batch_stride + query * args.out_token_stride +
                                own_head * kWidth + channel);
        if (args.coarse) {
          float gates[ak::kRun], coarse[ak::kRun];
          ak::unpack<type.value>(ak::load<Packed>(ak::advance(args.coarse_gate, offset)), gates);
          ak::unpack<ak::Dtype::float32>(ak::load<ak::PackedRun<ak::Dtype::float32>>(
                                             args.coarse + query_block(member) * kWidth + channel),
                                         coarse);
          AK_UNROLL for (int i = 0; i < ak::kRun; ++i)
            values[i] = ak::fma(gates[i], coarse[i], values[i]);
        }
        store_result<type.value>(ak::advance(args.out, offset), values);
      });
    });
  }

 private:
  AK_DEVICE int64_t pair_at(int block) const {
    return int64_t(head) * pairs_of(args.queries) + first_block / 2 + block % 32 / kPairBits;
  }
  AK_DEVICE int64_t gathered_index(int block) const {
    return pair_at(block) * (args.budget / kBlock) + block % kPairBits;
  }

  AK_DEVICE uint32_t route_word(int member, int word) const {
    const int words = route_words(args.keys);
    if (member >= members()) return 0;
    if (word < words) return args.routes[query_block(member) * words + word];
    if (word == words || !args.budget) return 0;
    const int first_bit = (first_block % 2 + member) / 2 * kPairBits;
    return ((1u << (args.token_counts[pair_at(first_bit)] + kBlock - 1) / kBlock) - 1) << first_bit;
  }
};

}  // namespace kernels::sol_attn
