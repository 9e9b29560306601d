// token_aug's two passes over the tokens that a pair did not route, with its centroid as the query.
// The first counts their scores in bins. The second marks the tokens of the top bins that fit the
// budget, and attends to the rest. Both compute the same bits, so the budget always holds.
//
// A thread block has 64 pairs and one slice of the keys.
#pragma once

#include "common.h"
#include "ops/int8_attention/wave_products.h"

namespace kernels::sol_score_tokens {

using namespace ak::sol;

// Its floor is 1 + the bin: 96 bins of 0.25 from 8 below the best pooled score, then bins of 2.
AK_DEVICE float slot_of(float logit, float origin) {
  const float fine = ak::fma(logit, 4.0f, origin);
  return ak::min_number(fine, ak::fma(fine, 0.125f, 97 - 97 * 0.125f));
}

// The lowest slot that is admitted.
AK_DEVICE float lowest_slot(const uint32_t* histogram, uint32_t budget) {
  uint32_t total = 0;
  int slot = kBins + 1;
  _Pragma("unroll 8") for (int first = kBins - 4; first >= 0; first -= 4) {
    const auto counts = ak::load<ak::Bytes16>(histogram + first);
    AK_UNROLL for (int i = 3; i >= 0; --i)
      slot -= (total += counts.word[i]) <= budget;
  }
  return slot > kBins ? ak::kInfinity : float(slot);
}

template <class Schedule>
struct Tiling : Schedule {
  static constexpr int width = Schedule::head_dim, query_blocks = 1, key_blocks = 1,
                       wave_queries = 16;
};

template <class Config>
AK_DEVICE void score_tokens(const Args& args) {
  using Products = WaveProducts<Tiling<Config>, false>;
  using State = typename Products::State;
  constexpr int kWidth = Config::head_dim, kRows = State::kRows, kOffset = Products::kOffset;
  constexpr int kGroups = Products::Tile::kGroups;
  struct Shared {
    typename Products::Shared tiles;
    uint32_t slots[Config::selecting ? 1 : kBlock][kBins + 1];
  };
  auto& shared = ak::shared_memory<Shared, Config>();
  const int pairs = pairs_of(args.queries), blocks = blocks_of(args.keys),
            words = route_words(args.keys);
  const uint32_t pair_blocks = blocks_of(pairs), slice = ak::block_x() / pair_blocks % args.slices;
  const int64_t head = ak::block_x() / pair_blocks / args.slices;
  const int first_pair = ak::block_x() % pair_blocks * kBlock;
  const int64_t query_block = head * pair_blocks + first_pair / kBlock;
  const int begin = slice * blocks / args.slices, end = (slice + 1) * blocks / args.slices;
  const auto* keys = static_cast<const KeyBlock<kWidth>*>(args.blocks) + head * blocks;
  const auto tile = [&](int block) { return [=](int) { return keys + ak::min(block, end - 1); }; };
  ak::await_previous_kernel();

  Products products(shared.tiles);
  State state;
  state.load_scales(args.q_scales + query_block * kBlock + products.first_query);
  products.copy_queries([&](int) { return args.q_codes + query_block * kBlock * kWidth; });
  products.begin(tile(begin));
  const auto pair_of = [&](int row) {
    return first_pair + products.first_query + State::query(row);
  };
  const uint32_t* routes = args.routes + head * blocks_of(args.queries) * words;
  float origins[kRows], cuts[kRows];
  uint32_t route_rows[kRows][2];
  AK_UNROLL for (int row = 0; row < kRows; ++row) {
    const int pair = ak::min(pair_of(row), pairs - 1);
    origins[row] = ak::fma(args.best_scores[head * pairs + pair], -4.0f, 33.0f);
    route_rows[row][0] = 2 * pair * words;
    route_rows[row][1] = ak::min(2 * pair + 1, blocks_of(args.queries) - 1) * words;
    if constexpr (Config::selecting)
      cuts[row] = lowest_slot(args.histograms + (head * pairs + pair) * kBins, args.budget);
  }
  if constexpr (!Config::selecting) {
    for (int i = ak::thread_x(); i < kBlock * (kBins + 1); i += Config::threads)
      (&shared.slots[0][0])[i] = 0;
  }

  AK_NO_UNROLL for (int block = begin; block < end; ++block) {
    bool routed[kRows];
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      const uint32_t word =
          routes[route_rows[row][0] + block / 32] | routes[route_rows[row][1] + block / 32];
      routed[row] = word >> block % 32 & 1;
    }
    if constexpr (Config::selecting) {
      const auto select = [&](int row, int group, float (&logits)[kGroup]) {
        uint32_t admitted = 0;
        AK_UNROLL for (int i = 0; i < kGroup; ++i) {
          const bool high = slot_of(logits[i], origins[row]) >= cuts[row];
          admitted |= high << i;
          logits[i] = high || routed[row] ? -ak::kInfinity : logits[i];
        }
        const int64_t entry = (head * blocks + block) * (pair_blocks * kBlock) + pair_of(row);
        static_cast<uint16_t*>(args.chosen)[entry * kBlockGroups + first_key_of(group) / kGroup] =
            routed[row] ? 0 : admitted;
      };
      products.attend(state, tile(block), tile(block + 1), true,
                      [&](const auto& scores, const auto& steps, auto& weights) {
                        if (steps.is_marked())
                          return state.template weigh_apart<kOffset>(scores, steps, weights,
                                                                     select);
                        state.template weigh_some<kOffset>(scores, steps, weights, select);
                      });
    } else {
      products.only_score(tile(block), tile(block + 1), [&](const auto& scores, const auto& steps) {
        float logits[kRows][kGroups][kGroup];
        if (steps.is_marked()) {
          state.template find_logits_apart<kOffset>(0, scores, steps, logits);
        } else {
          AK_UNROLL for (int i = 0; i < kRows * kGroups; ++i) {
            const int row = i % kRows, g = i / kRows;
            state.template find_logits<kOffset>(row, scores[row][g], steps.keys[g], logits[row][g]);
          }
        }
        AK_UNROLL for (int i = 0; i < kRows * kGroups; ++i) {
          const int row = i % kRows;
          const float highest = routed[row] ? 0 : kBins;
          AK_UNROLL for (const float logit : logits[row][i / kRows]) {
            const float slot = ak::clamp(slot_of(logit, origins[row]), 0, highest);
            ak::add_to_counter(shared.slots[pair_of(row) - first_pair][int(slot)], 1);
          }
        }
      });
    }
  }
  products.end();

  if constexpr (Config::selecting) {
    const auto part_of = [&](int row) {
      return (head * pairs + pair_of(row)) * args.slices + slice;
    };
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      const auto& own = state.softmax[row / State::kTileRows];
      const Tail tail = {ak::WeightMma::from_owner(own.peak, row % State::kTileRows),
                         ak::WeightMma::from_owner(own.true_mass(), row % State::kTileRows)};
      if (pair_of(row) < pairs && lane_of_query() == 0)
        ak::store(args.slice_tails + 2 * part_of(row), tail);
    }
    state.finish(args.v_factors + head * kWidth, [&](int row, int run, const auto& values) {
      if (pair_of(row) >= pairs) return;
      ak::store(args.slice_means + part_of(row) * kWidth + State::channel(run),
                ak::pack<ak::Dtype::float32>(values));
    });
  } else {
    ak::sync_block();
    for (int i = ak::thread_x(); i < ak::min(kBlock, pairs - first_pair) * kBins;
         i += Config::threads) {
      const uint32_t count = shared.slots[i / kBins][1 + i % kBins];
      if (count)
        ak::add_to_counter(args.histograms[(head * pairs + first_pair) * kBins + i], count);
    }
  }
}

}  // namespace kernels::sol_score_tokens
