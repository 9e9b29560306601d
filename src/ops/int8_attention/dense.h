// What both dense kernels do around their products: divide the work, mask, and store.
#pragma once

#include "device/wide_store.h"
#include "softmax.h"

namespace kernels::attend_int8 {

using namespace ak::attention;

// Some neighbouring query blocks of one head, and the keys that they see.
template <class Config>
struct Task {
  static constexpr int kTileKeys = Config::key_blocks * kBlock;
  static constexpr MaskType kMask = Config::mask_type;
  static constexpr bool kMasked = kMask != MaskType::no_mask;
  static constexpr int kMaskBytes = kMask == MaskType::bool_mask   ? 1
                                    : kMask == MaskType::fp32_mask ? 4
                                                                   : 2;
  // Few enough that several blocks read each head's keys at once, from L2.
  static constexpr uint32_t kCausalBand = 32;
  const Args& args;
  uint32_t head;  // counted through the batch
  int first_block;

  static AK_DEVICE uint32_t per_head(const Args& args) {
    return ak::ceil_div(args.queries, Config::query_blocks * kBlock);
  }

  // Causal tasks grow with their position. So a band of heads goes through the positions together,
  // and bands alternate in direction and end on the shortest: neighbours in the order then take
  // equally long, which is what lets persistent blocks share the work evenly.
  AK_DEVICE Task(const Args& args, uint32_t index) : args(args) {
    const uint32_t positions = per_head(args), band = args.is_causal ? kCausalBand : 1;
    const uint32_t first = index / (band * positions) * band, within = index - first * positions;
    const uint32_t left = args.batch * args.heads - first, members = ak::min(band, left);
    const uint32_t step = within / members;
    const bool rising = args.is_causal && (left - 1) / kCausalBand % 2;
    head = first + within - step * members;
    first_block = (rising ? step : positions - 1 - step) * Config::query_blocks;
  }

  AK_DEVICE int64_t kv_head() const { return head / uint32_t(args.heads / args.kv_heads); }
  AK_DEVICE KeyBlock first_key_block() const {
    const KeyBlock first = {args.k_codes, args.k_scales, args.v_codes};
    return first.plus<Config::width>(kv_head() * blocks_of(args.keys));
  }

  // Counted through all heads. A block past the head's end repeats its last.
  AK_DEVICE int64_t query_block(int member) const {
    const int blocks = blocks_of(args.queries);
    return int64_t(head) * blocks + ak::min(first_block + member, blocks - 1);
  }

  AK_DEVICE int keys_before(int query_end) const {
    return args.is_causal ? ak::min(args.keys, query_end) : args.keys;
  }
  AK_DEVICE int tiles() const {
    return ak::ceil_div(keys_before((first_block + Config::query_blocks) * kBlock), kTileKeys);
  }
  // The leading tiles, in which every query sees every key as it is.
  AK_DEVICE int plain_tiles() const {
    return kMasked ? 0 : keys_before(first_block * kBlock + 1) / kTileKeys;
  }

  // Calls `attend(tile, weigh)` for every tile, with the softmax that it needs.
  template <int Offset, class State>
  AK_DEVICE void sweep(State& state, int first_query, auto attend) const {
    const int plain = plain_tiles(), all = tiles();
    AK_NO_UNROLL for (int tile = 0; tile < plain; ++tile) {
      attend(tile, [&](auto&... operands) { state.template weigh_all<Offset>(operands...); });
    }
    AK_NO_UNROLL for (int tile = plain; tile < all; ++tile) {
      const auto adjust = [&](int row, int group, float (&logits)[kGroup]) {
        const int query = first_query + State::query(row);
        const int key = tile * kTileKeys + State::first_key(group);
        if constexpr (kMasked) apply_mask(query, key, logits);
        drop_keys_from(keys_before(query + 1) - key, logits);
      };
      attend(tile,
             [&](auto&... operands) { state.template weigh_some<Offset>(operands..., adjust); });
    }
  }

  template <class State>
  AK_DEVICE void store(const State& state, int first_query, const float* value_scales) const {
    const bool whole_runs = args.head_dim % ak::kRun == 0 && ak::is_aligned(args.out, 16);
    const uint32_t interleaved = args.token_major ? args.heads : 1, within = head % interleaved;
    const uint32_t first_row = (head - within) * args.queries + within;  // under 2^28
    state.finish(value_scales, [&](int row, int run, const auto& values) {
      const int query = first_query + State::query(row), channel = State::channel(run);
      if (query >= args.queries || channel >= args.head_dim) return;
      const uint64_t start = uint64_t(first_row + query * interleaved) * uint32_t(args.head_dim);
      const ak::Bytes16 packed = pack_halves(values, args.dtype);
      void* out = ak::advance(args.out, 2 * (start + channel));
      whole_runs ? ak::store_wide(out, packed)
                 : ak::store_ragged(out, packed, args.head_dim - channel);
    });
  }

 private:
  AK_DEVICE void apply_mask(int query, int first_key, float (&logits)[kGroup]) const {
    const int64_t row = head / uint32_t(args.heads) * args.mask_batch_stride +
                        head % uint32_t(args.heads) * args.mask_head_stride +
                        ak::min(query, args.queries - 1) * args.mask_query_stride;
    AK_UNROLL for (int run = 0; run < 2; ++run) {
      // A run past the last key rereads the last run, and is dropped afterwards.
      const int key = ak::min(first_key + run * ak::kRun, (args.keys - 1) / ak::kRun * ak::kRun);
      const auto terms =
          ak::load<ak::Words<2 * kMaskBytes>>(ak::advance(args.mask, (row + key) * kMaskBytes));
      AK_UNROLL for (int i = 0; i < ak::kRun; ++i)
        logits[run * ak::kRun + i] =
            masked(logits[run * ak::kRun + i], terms.word[i * kMaskBytes / 4], i);
    }
  }

  static AK_DEVICE float masked(float logit, uint32_t word, int i) {
    switch (kMask) {
      case MaskType::bool_mask:
        return logit + (word & 0xffu << i % 4 * 8 ? 0.0f : -ak::kInfinity);
      case MaskType::fp16_mask:
        return logit + ak::widen<ak::Dtype::float16>(word, i % 2);
      case MaskType::bf16_mask:
        return logit + ak::widen<ak::Dtype::bfloat16>(word, i % 2);
      default:
        return logit + ak::bit_cast<float>(word);
    }
  }
};

}  // namespace kernels::attend_int8
