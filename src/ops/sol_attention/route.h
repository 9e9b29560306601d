// Turns pooled scores into routes, and in place into the weights of the pooled tail. A wave takes a
// pair of query blocks, since token_aug treats the two as one.
#pragma once

#include "common.h"

namespace kernels::sol_route {

using namespace ak::sol;

// Orders floats as unsigned integers, with both zeros equal.
AK_DEVICE uint32_t rank_of(float score) {
  const uint32_t bits = ak::bit_cast<uint32_t>(score + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

struct QueryBlock {
  const Args& args;
  int64_t head, stored;
  int index;
  float* scores;
  uint32_t cut;  // the lowest rank that is routed

  AK_DEVICE QueryBlock(const Args& args, int64_t head, int index)
      : args(args),
        head(head),
        stored(head * blocks_of(args.queries) + index),
        index(index),
        scores(args.scores + stored * row_length(args)),
        cut(args.by_rank ? top_cut() : threshold_cut()) {}

  static AK_DEVICE int row_length(const Args& args) {
    return ak::ceil_div(args.keys, kBlock * 64) * 64;
  }

  AK_DEVICE float live_keys(int block) const {
    const int blocks = blocks_of(args.keys);
    return block < blocks ? args.key_counts[head * blocks + block] : 0;
  }
  AK_DEVICE float score(int block) const {
    const float pooled = scores[block];
    return live_keys(block) > 0 ? pooled : -ak::kInfinity;
  }

  AK_DEVICE bool is_sink(int block) const {
    return block >= args.first_sink && block < args.end_sink;
  }

  AK_DEVICE bool is_exact(int block, float score) const {
    const int first = index + args.q_offset / kBlock - 1,
              last = index + (args.q_offset + kBlock - 1) / kBlock + 1;
    return rank_of(score) >= cut || is_sink(block) || (block >= first && block <= last) ||
           (index >= args.first_sink_query && index < args.end_sink_query);
  }

 private:
  // The scores are centred on `centre`, which may be an earlier step's, and the rule on the mean.
  AK_DEVICE uint32_t threshold_cut() const {
    float spread = 0, shift = 0;
    for (int channel = ak::lane_index(); channel < args.head_dim; channel += ak::kWave) {
      const int64_t at = head * args.head_dim + channel;
      const float query = args.query_means[stored * args.head_dim + channel] * args.factor;
      spread = ak::fma(query * query, args.variance[at], spread);
      shift = ak::fma(query, args.mean[at] - args.centre[at], shift);
    }
    spread = ak::sum_lanes<ak::kWave>(spread) + 1e-6f;
    return rank_of(ak::fma(args.tau, spread * ak::rsqrt(spread), ak::sum_lanes<ak::kWave>(shift))) +
           1;
  }

  // Finds the rank of the k-th best a bit at a time, stopping once exactly k reach it.
  AK_DEVICE uint32_t top_cut() const {
    if (args.top == 0) return ~0u;
    uint32_t found = 0;
    AK_NO_UNROLL for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
      int count = 0;
      _Pragma("unroll 4") for (int block = ak::lane_index(); block < blocks_of(args.keys);
                               block += ak::kWave) {
        count += rank_of(score(block)) >= (found | bit) && !is_sink(block);
      }
      count = ak::uniform(ak::sum_lanes<ak::kWave>(count));
      if (count >= args.top) found |= bit;
      if (count == args.top) break;
    }
    return found;
  }
};

// What the token kernels need of a pair.
AK_DEVICE void describe_pair(const Args& args, int64_t pair, const QueryBlock (&members)[2],
                             float best) {
  const int lane = ak::lane_index();
  if (lane == 0) args.best_scores[pair] = best;
  ak::store(args.histograms + pair * kBins + 4 * lane, ak::Bytes16{});
  for (int channel = lane; channel < args.head_dim; channel += ak::kWave) {
    const auto mean = [&](int m) {
      return args.query_means[members[m].stored * args.head_dim + channel];
    };
    ak::store_float<ak::Dtype::bfloat16>(args.centroids, pair * args.head_dim + channel,
                                         0.5f * (mean(0) + mean(1)));
  }
}

template <class Config>
AK_DEVICE void route(const Args& args) {
  const uint32_t pair = ak::block_x() * Config::waves + ak::wave_index(),
                 pairs = pairs_of(args.queries);
  const int lane = ak::lane_index(), blocks = blocks_of(args.keys), words = route_words(args.keys);
  ak::await_previous_kernel();
  if (args.tasks_taken && pair + lane == 0) *args.tasks_taken = 0;
  if (pair >= args.heads * pairs) return;
  // An odd last block is its own partner.
  const int first = pair % pairs * 2, count = ak::min(2, blocks_of(args.queries) - first);
  const int row_length = QueryBlock::row_length(args);
  const float* rows =
      args.scores + (int64_t(pair / pairs) * blocks_of(args.queries) + first) * row_length;
  for (int i = 32 * lane; i < count * row_length; i += 32 * ak::kWave) ak::prefetch(rows + i);
  const QueryBlock members[2] = {{args, pair / pairs, first},
                                 {args, pair / pairs, first + count - 1}};

  // Calls body(block, scores, exact, pooled) with 32 blocks at a time. With token_aug, the blocks
  // that neither member routes are not pooled: their tokens enter the tail one by one.
  const auto sweep = [&](int end, auto body) {
    AK_NO_UNROLL for (int start = 0; start < end; start += ak::kWave) {
      const int block = start + lane;
      float scores[2];
      bool exact[2], pooled[2];
      AK_UNROLL for (int m = 0; m < 2; ++m) {
        scores[m] = members[m].score(block);
        exact[m] = block < blocks && members[m].is_exact(block, scores[m]);
      }
      AK_UNROLL for (int m = 0; m < 2; ++m)
        pooled[m] = args.tail && !exact[m] && (!args.centroids || exact[1 - m]);
      body(block, scores, exact, pooled);
    }
  };

  float best = -ak::kLargestFloat, peaks[2] = {best, best}, tops[2] = {best, best};
  sweep(blocks, [&](int block, const float* scores, const bool* exact, const bool* pooled) {
    AK_UNROLL for (int m = 0; m < 2; ++m) {
      const uint32_t word = ak::ballot(exact[m]);
      if (lane == 0 && m < count) args.routes[members[m].stored * words + block / 32] = word;
      if (pooled[m]) peaks[m] = ak::max_number(peaks[m], scores[m]);
      if (!exact[0] && !exact[1]) best = ak::max_number(best, scores[m]);
      tops[m] = ak::max_number(tops[m], scores[m]);
    }
  });
  if (args.centroids) describe_pair(args, pair, members, max_in_wave(best));
  AK_UNROLL for (int m = 0; m < 2; ++m)
    peaks[m] = max_in_wave(peaks[m]), tops[m] = max_in_wave(tops[m]);

  float masses[2] = {}, coarse_masses[2] = {};
  sweep(row_length, [&](int block, const float* scores, const bool*, const bool* pooled) {
    const float live = members[0].live_keys(block);
    AK_UNROLL for (int m = 0; m < 2; ++m) {
      if (m == count) break;
      masses[m] += members[m].scores[block] =
          pooled[m] ? ak::exp2(scores[m] - peaks[m]) * live : 0.0f;
      if (args.coarse_weights) {
        coarse_masses[m] += args.coarse_weights[members[m].stored * row_length + block] =
            ak::exp2(scores[m] - tops[m]);
      }
    }
  });
  AK_UNROLL for (int m = 0; m < 2; ++m) {
    if (m == count) break;
    const Tail tail = {peaks[m], ak::sum_lanes<ak::kWave>(masses[m])};
    if (lane == 0) ak::store(args.tails + 2 * members[m].stored, tail);
    if (!args.coarse_weights) continue;
    const float normalizer =
        ak::reciprocal(ak::max_number(ak::sum_lanes<ak::kWave>(coarse_masses[m]), 1));
    for (int block = lane; block < blocks; block += ak::kWave) {
      args.coarse_weights[members[m].stored * row_length + block] *= normalizer;
    }
  }
}

}  // namespace kernels::sol_route
