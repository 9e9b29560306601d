// A dense task: some neighbouring query blocks of one head, and the keys that they see.
#pragma once

#include "recipe.h"

namespace kernels::attend_int8 {

using namespace ak::attention;

template <class Config>
struct Task {
  static constexpr int kWidth = Config::width, kMembers = Config::query_blocks;
  static constexpr int kTileKeys = Config::key_blocks * kBlock;
  // Few enough that several blocks read each head's keys at once, from L2.
  static constexpr uint32_t kCausalBand = 32;

  uint32_t batch, head, kv_head;   // the last is counted through the batch
  int first_token, queries, keys;  // of the sequence
  int diagonal;                    // query i sees the keys up to i + diagonal
  int first_block, members;        // there are none in a slot that nothing uses
  uint32_t first_key_block;        // of the head, among all

  static AK_DEVICE Sequences<kMembers * kBlock> sequences(const Args& args) {
    return {args.query_starts, args.batch, args.queries};
  }
  static AK_DEVICE uint32_t count(const Args& args) { return sequences(args).slots() * args.heads; }

  Task() = default;
  AK_DEVICE Task(const Args& args, uint32_t index) {
    const bool packed = args.query_starts;
    const Sequence own =
        packed ? sequences(args).holding(index / args.heads) : sequences(args).at(0);
    const uint32_t heads = packed ? args.heads : args.batch * args.heads;
    const uint32_t within = index - own.first_slot * args.heads;
    first_token = own.first_token, queries = own.tokens;
    head = first_block = members = 0;
    if (within < own.slots * heads) {
      args.is_causal ? place_causal(within, heads, own.slots) : place(within, heads);
      members = ak::min(kMembers, blocks_of(queries) - first_block);
    }
    batch = own.index + head / args.heads, head %= uint32_t(args.heads);

    // Packed queries that belong to no sequence see no key.
    const bool stray = batch == args.batch;
    const Sequence seen = KeySequences{args.key_starts, args.batch, args.keys}.at(batch - stray);
    const uint32_t own_kv_head = head / uint32_t(args.heads / args.kv_heads);
    keys = stray ? 0 : seen.tokens;
    diagonal = !args.is_causal ? keys : packed ? keys - queries : 0;
    kv_head = seen.index * args.kv_heads + own_kv_head;
    first_key_block = (seen.first_slot * args.kv_heads + own_kv_head * seen.slots) * kTileBlocks;
  }

  AK_DEVICE int keys_before(int query_end) const { return ak::min(keys, query_end + diagonal); }
  AK_DEVICE int tiles() const {
    const int end = ak::min(queries, (first_block + members) * kBlock);
    return uint32_t(ak::max(0, keys_before(end)) + kTileKeys - 1) / kTileKeys;
  }
  // The leading tiles, in which every query sees every key as it is.
  AK_DEVICE int plain_tiles() const {
    if (Config::mask_type != MaskType::no_mask) return 0;
    return uint32_t(ak::max(0, keys_before(first_block * kBlock + 1))) / kTileKeys;
  }

  AK_DEVICE const Factors<kWidth>& factors(const Args& args) const {
    return reinterpret_cast<const Factors<kWidth>*>(args.factors)[kv_head];
  }
  AK_DEVICE const KeyBlock<kWidth>* key_blocks(const Args& args) const {
    return static_cast<const KeyBlock<kWidth>*>(args.blocks) + first_key_block;
  }
  AK_DEVICE const int8_t* low_bytes(const Args& args, int block) const {
    return args.low_bytes + int64_t(first_key_block + block) * (kBlock * kWidth);
  }
  AK_DEVICE HeadRows query_rows(const Args& args) const {
    return {args.q,      {args.q_batch_stride, args.q_head_stride, args.q_token_stride},
            batch,       head,
            first_token, args.head_dim,
            args.dtype};
  }

 private:
  // The heads' short last tasks come after all whole ones, where they fill the gaps.
  AK_DEVICE void place(uint32_t index, uint32_t heads) {
    const uint32_t whole = blocks_of(queries) / kMembers;
    const bool last = index >= whole * heads;
    head = last ? index - whole * heads : index / whole;
    first_block = (last ? whole : index - head * whole) * kMembers;
  }

  // Causal tasks grow with their position. So a band of heads goes through the positions together,
  // and bands alternate in direction and end on the shortest: neighbours in the order then take
  // equally long, which is what lets persistent blocks share the work evenly.
  AK_DEVICE void place_causal(uint32_t index, uint32_t heads, uint32_t positions) {
    const uint32_t first = index / (kCausalBand * positions) * kCausalBand;
    const uint32_t within = index - first * positions, left = heads - first;
    const uint32_t band = ak::min(kCausalBand, left), step = within / band;
    const bool rising = (left - 1) / kCausalBand % 2;
    head = first + within - step * band;
    first_block = (rising ? step : positions - 1 - step) * kMembers;
  }
};

}  // namespace kernels::attend_int8
