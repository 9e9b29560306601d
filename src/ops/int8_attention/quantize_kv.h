// Dense attention's quantizer of K and V. A thread block takes a run of tiles of either.
#pragma once

#include "quantizers.h"
#include "sample.h"

namespace kernels::quantize_kv {

using namespace ak::attention;

// Whether the mask shows a key to the query on its diagonal.
AK_DEVICE bool is_shown(const Args& args, int64_t batch, int64_t head, int key) {
  const int64_t index = batch * args.mask_batch_stride + head * args.mask_head_stride + key +
                        ak::max(0, key + args.queries - args.keys) * args.mask_query_stride;
  const MaskType type = args.mask_type;
  if (type == MaskType::bool_mask) return static_cast<const uint8_t*>(args.mask)[index];
  const ak::Dtype dtype = type == MaskType::fp16_mask   ? ak::Dtype::float16
                          : type == MaskType::bf16_mask ? ak::Dtype::bfloat16
                                                        : ak::Dtype::float32;
  return ak::load_float(args.mask, index, dtype) > kHidingTerm;
}

// A thread measures a channel of `rows`, or for keys one of Q too. Its samples are asked for before
// whatever `start_fetch()` loads, which would hold them up.
template <int Width, int Threads>
AK_DEVICE void measure(const Args& args, const Sequence& sequence, uint32_t head,
                       const HeadRows& rows, bool is_values, Conditioning<Width>& into,
                       auto start_fetch) {
  const uint32_t sharing = args.heads / args.kv_heads;
  AK_UNROLL for (int round = 0; round < 2 * Width; round += Threads) {
    const uint32_t first = round + ak::wave_index() * ak::kWave;
    const auto meanwhile = [&] {
      if (round == 0) start_fetch();
    };
    if (first >= (2 - is_values) * Width) return meanwhile();
    const bool of_queries = first >= Width;
    const Sequence own =
        of_queries ? KeySequences{args.query_starts, args.batch, args.queries}.at(sequence.index)
                   : sequence;
    Sample sample(own.tokens);
    if (args.mask && !of_queries) {
      const int key = ak::min<int>(ak::lane_index() * sample.spacing, own.tokens - 1);
      sample.used &= ak::ballot(is_shown(args, own.index, head * sharing, key));
    }
    HeadRows sampled = rows;
    if (of_queries) {
      sampled = {args.q,          {args.q_batch_stride, args.q_head_stride, args.q_token_stride},
                 own.index,       head * sharing,
                 own.first_token, args.head_dim,
                 args.dtype};
    }
    const int channel = first % Width + ak::lane_index();
    into.measures[of_queries][channel] =
        Measure::of(sampled, sample, channel, !of_queries && !is_values, of_queries ? sharing : 1,
                    args.q_head_stride * rows.element_bytes(), meanwhile);
  }
}

// The sum of a key's two results is negative if the centre lies much further from it than zero
// does.
template <int Width>
AK_DEVICE float condition_keys(RowGroup<Width>& group, const Conditioning<Width>& conditioning) {
  float gain = 0;
  const auto condition = [&](float x, float factor, float offset) {
    const float centred = ak::fma(x, factor, offset);
    gain = ak::fma(ak::abs(x * factor), 1.4f, gain) - ak::abs(centred);
    return centred;
  };
  group.apply(condition, conditioning.factors, conditioning.offsets);
  return gain;
}

template <int Width>
struct Shared {
  Conditioning<Width> conditioning;
  ValueQuantizer<Width, kTileBlocks> values;
};

// Some tiles of one head.
template <class Config>
AK_DEVICE void quantize_tiles(const Args& args, const Sequence& sequence, uint32_t head,
                              uint32_t tile, uint32_t end, bool is_values) {
  constexpr int kWidth = Config::width, kTile = kTileBlocks * kBlock;
  auto& [conditioning, values] = ak::shared_memory<Shared<kWidth>, Config>();
  const HeadRows rows(is_values ? args.v : args.k,
                      {is_values ? args.v_batch_stride : args.k_batch_stride,
                       is_values ? args.v_head_stride : args.k_head_stride,
                       is_values ? args.v_token_stride : args.k_token_stride},
                      sequence.index, head, sequence.first_token, args.head_dim, args.dtype);
  const int wave = ak::wave_index(), end_token = ak::min<int>(sequence.tokens, end * kTile);
  const auto is_live = [&](int token) { return token < end_token; };
  ak::await_previous_kernel();
  typename RowGroup<kWidth>::Fetch fetch;
  measure<kWidth, Config::threads>(args, sequence, head, rows, is_values, conditioning, [&] {
    fetch.start(rows, tile * kTile + wave * kGroup, is_live);
  });
  ak::sync_block();
  const bool masked = args.mask;
  const bool sight_varies = args.is_causal || args.mask_query_stride || args.mask_head_stride;
  if (wave < kWidth / ak::kWave) {
    auto& stored =
        reinterpret_cast<Factors<kWidth>*>(args.factors)[sequence.index * args.kv_heads + head];
    const float undoing = is_values ? conditioning.level(args.head_dim, sight_varies)
                                    : conditioning.balance(args.head_dim);
    if (tile == 0) (is_values ? stored.results : stored.queries)[ak::thread_x()] = undoing;
  }
  ak::sync_block();

  // Calls `body(group, its first token, the index of the tile's first block)`.
  const auto for_each_tile = [&](auto body) {
    AK_NO_UNROLL for (; tile < end; ++tile) {
      ak::sync_wave();  // or the compiler would hold the factors that it has read, and spill
      const int first_token = tile * kTile + wave * kGroup;
      RowGroup<kWidth> group(rows, first_token, fetch);
      fetch.start(rows, first_token + kTile, is_live);
      body(group, first_token,
           (sequence.first_slot * args.kv_heads + head * sequence.slots + tile) * kTileBlocks);
    }
  };
  auto* blocks = static_cast<KeyBlock<kWidth>*>(args.blocks);
  if (is_values) {
    const Sight sight = masked ? Sight::any : args.is_causal ? Sight::first_few : Sight::all;
    for_each_tile([&](auto& group, int, uint32_t block) {
      group.multiply(conditioning.factors);
      values.quantize(group, blocks + block, sight);
    });
  } else if (!masked && !args.is_causal) {
    for_each_tile([&](auto& group, int first_token, uint32_t block) {
      condition_keys(group, conditioning);
      quantize_keys(group, blocks[block + wave / kBlockGroups], first_token % kBlock,
                    {false, nullptr});
    });
  } else {
    const float coarsest =
        conditioning.guard(rows, sequence.tokens, masked, sight_varies, args.scale);
    for_each_tile([&](auto& group, int first_token, uint32_t block) {
      const bool harmed =
          ak::ballot(ak::sum_lanes<2>(condition_keys(group, conditioning)) < 0 && group.live);
      // A causal model's first keys are its sinks, and their error would be that of every row.
      const bool needed = harmed || (args.is_causal && first_token == 0);
      block += wave / kBlockGroups;
      int8_t* low_bytes = args.low_bytes + int64_t(block) * (kBlock * kWidth);
      __builtin_assume(low_bytes != nullptr);
      quantize_keys(group, blocks[block], first_token % kBlock,
                    {false, low_bytes, needed ? 0 : coarsest});
    });
  }
}

template <class Config>
AK_DEVICE void quantize(const Args& args) {
  if (args.key_starts) ak::await_inputs();
  // Packed sequences are cut into parts of four tiles, and others into as many as the grid has.
  constexpr int kPackedTiles = 4;
  const uint32_t index = ak::block_x() / 2, heads = args.batch * args.kv_heads;
  uint32_t batch, parts, within;
  if (args.key_starts) {
    const Sequences<kPackedTiles * kTileBlocks * kBlock> cut = {args.key_starts, args.batch,
                                                                args.keys};
    const Sequence own = cut.holding(index / args.kv_heads);
    batch = own.index, parts = own.slots, within = index - own.first_slot * args.kv_heads;
    if (batch == args.batch || within >= parts * args.kv_heads) return;
  } else {
    parts = ak::grid_size(0) / 2 / heads, batch = index / (parts * args.kv_heads);
    within = index - batch * parts * args.kv_heads;
  }
  const Sequence sequence = KeySequences{args.key_starts, args.batch, args.keys}.at(batch);
  const uint32_t head = within / parts, part = within - head * parts;
  const uint32_t size = sequence.slots / parts, longer = sequence.slots - size * parts;
  const uint32_t tile = part * size + ak::min(part, longer);
  quantize_tiles<Config>(args, sequence, head, tile, tile + size + (part < longer),
                         ak::block_x() % 2);
}

}  // namespace kernels::quantize_kv
