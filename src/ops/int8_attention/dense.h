// What a wave does around the products in both dense kernels: quantize its queries, mask, and
// store.
#pragma once

#include "quantizers.h"
#include "query_state.h"
#include "task.h"

namespace kernels::attend_int8 {

// Sixteen queries on their way to shared memory, from Q itself or from its codes.
template <class Config>
class QuerySource {
  static constexpr int kWidth = Config::width;
  using Group = RowGroup<kWidth>;

 public:
  // `first` counts from the task's first query.
  AK_DEVICE void start(const Args& args, const Task<Config>& task, int first, bool wanted = true) {
    fetch_.start(task.query_rows(args), task.first_block * kBlock + first,
                 [&](int token) { return wanted && args.q && token < task.queries; });
  }

  // Into the codes and scales of the queries' block.
  AK_DEVICE void finish(const Args& args, const Task<Config>& task, int first, const float* factors,
                        int8_t* codes, float* scales) const {
    if (!args.q) return copy(args, task, first, codes, scales);
    Group group(task.query_rows(args), task.first_block * kBlock + first, fetch_);
    group.multiply(factors);
    quantize_queries(group, codes, scales, first % kBlock, args.scale);
  }

 private:
  static AK_DEVICE void copy(const Args& args, const Task<Config>& task, int first, int8_t* codes,
                            float* scales) {
    const int64_t block = int64_t(task.batch * args.heads + task.head) * blocks_of(task.queries) +
                          task.first_block + ak::min(first / kBlock, task.members - 1);
    const uint32_t row = first % kBlock + ak::lane_index() % kGroup;
    AK_UNROLL for (int piece = 0; piece < kWidth / 16; piece += 2) {
      const uint32_t offset = ak::PieceTile<kBlock>::offset(row, piece + ak::lane_index() / kGroup);
      ak::store(codes + offset,
                ak::load<ak::Bytes16>(args.q_codes + block * kBlock * kWidth + offset));
    }
    if (ak::lane_index() < kGroup) scales[row] = args.q_scales[block * kBlock + row];
  }

  typename Group::Fetch fetch_;
};

// One wave's part in a task. `first` counts from the task's first query.
template <class Config, class State, int Offset>
struct Attending {
  static constexpr MaskType kMask = Config::mask_type;
  static constexpr int kMaskBytes = kMask == MaskType::bool_mask   ? 1
                                    : kMask == MaskType::fp32_mask ? 4
                                                                   : 2;
  const Args& args;
  const Task<Config>& task;
  State& state;
  const int first;
  const int plain_tiles = ak::uniform(task.plain_tiles());

  // The softmax that a tile needs. `refine(scores)` adds the product of the keys' low bytes.
  AK_DEVICE void weigh(int tile, auto& scores, const auto& steps, auto& weights,
                       auto refine) const {
    const bool marked = steps.is_marked();
    if (kMask == MaskType::no_mask && __builtin_expect(!marked && tile < plain_tiles, true))
      return state.template weigh_all<Offset>(scores, steps, weights);
    if (!marked)
      return state.template weigh_some<Offset>(scores, steps, weights, masks<false>(tile));
    const bool refined = steps.is_refined();
    if (refined) refine(scores);
    state.template weigh_apart<Offset>(scores, steps, weights, masks<true>(tile),
                                       refined ? 1.0f / 256 : 1.0f);
  }

  AK_DEVICE void store(const float* factors, int first_channel = 0) const {
    factors += first_channel;
    const int first_query = task.first_block * kBlock + first;
    const int64_t first_row = task.batch * args.out_batch_stride +
                              task.head * args.out_head_stride +
                              int64_t(task.first_token + first_query) * args.out_token_stride;
    const int rows = task.queries - first_query;
    const bool whole_runs =
        ak::is_aligned(args.out, 16) &&
        (args.head_dim | args.out_batch_stride | args.out_head_stride | args.out_token_stride) %
                8 ==
            0;
    const int channel = first_channel + State::channel(0), channels = args.head_dim - channel;
    int64_t starts[State::kRows];
    bool present[State::kRows];
    AK_UNROLL for (int row = 0; row < State::kRows; ++row) {
      const int query = State::query(row);
      starts[row] = first_row + query * args.out_token_stride + channel,
      present[row] = query < rows;
    }
    constexpr int kStep = ak::Int8Mma::kChannels;
    if (whole_runs) {
      return ak::with_dtype(args.dtype, [&](auto type) {
        constexpr int kBytes = ak::kBytesOf<type.value>;
        state.finish(factors, [&](int row, int run, auto& means) {
          void* out =
              ak::advance(ak::advance(args.out, kBytes * starts[row]), kBytes * kStep * run);
          if (present[row] && kStep * run < channels) store_result<type.value>(out, means);
        });
      });
    }
    state.finish(factors, [&](int row, int run, auto& means) {
      const int end = present[row] ? ak::min(kStep * run + ak::kRun, channels) : 0;
      AK_NO_UNROLL for (int i = kStep * run; i < end; ++i, shift_in(means, 0)) {
        ak::with_dtype(args.dtype, [&](auto type) {
          ak::store_float<type.value>(args.out, starts[row] + i,
                                      within_range<type.value>(means[0]));
        });
      }
    });
  }

 private:
  // Only the logits of a marked tile can be `Wild`: huge, or NaN.
  template <bool Wild>
  AK_DEVICE auto masks(int tile) const {
    return [this, tile](int row, int group, float (&logits)[kGroup]) {
      const int query = task.first_block * kBlock + first + State::query(row);
      const int key = tile * task.kTileKeys + first_key_of(group);
      if constexpr (kMask != MaskType::no_mask) apply_mask<Wild>(query, key, logits);
      if (!Wild || tile >= plain_tiles) drop_keys_from(task.keys_before(query + 1) - key, logits);
    };
  }

  template <bool Wild>
  AK_DEVICE void apply_mask(int query, int first_key, float (&logits)[kGroup]) const {
    const int64_t row = task.batch * args.mask_batch_stride + task.head * args.mask_head_stride +
                        ak::min(query, args.queries - 1) * args.mask_query_stride;
    AK_UNROLL for (int run = 0; run < 2; ++run) {
      // A run past the last key rereads the last run, and is dropped afterwards.
      const int key = ak::min(first_key + run * ak::kRun, (args.keys - 1) / ak::kRun * ak::kRun);
      const auto terms =
          ak::load<ak::Words<2 * kMaskBytes>>(ak::advance(args.mask, (row + key) * kMaskBytes));
      AK_UNROLL for (int i = 0; i < ak::kRun; ++i) {
        float& logit = logits[run * ak::kRun + i];
        logit = masked<Wild>(logit, terms.word[i * kMaskBytes / 4], i);
      }
      ak::keep_order();
    }
  }

  template <bool Wild>
  static AK_DEVICE float masked(float logit, uint32_t word, int i) {
    if constexpr (kMask == MaskType::bool_mask) {
      return word & 0xffu << i % 4 * 8 ? logit : -ak::kInfinity;
    } else {
      const float term = kMask == MaskType::fp16_mask ? ak::widen<ak::Dtype::float16>(word, i % 2)
                         : kMask == MaskType::bf16_mask
                             ? ak::widen<ak::Dtype::bfloat16>(word, i % 2)
                             : ak::bit_cast<float>(word);
      return (Wild && term <= kHidingTerm ? ak::min_number(logit, kHidingTerm / -2) : logit) + term;
    }
  }
};

}  // namespace kernels::attend_int8
