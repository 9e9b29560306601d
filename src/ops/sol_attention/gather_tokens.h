// Packs a pair's admitted tokens, in their own order, into key blocks of marked steps, and adds
// the tail of the tokens that were not admitted to both members' tails. A thread block has a pair.
#pragma once

#include "common.h"

namespace kernels::sol_gather_tokens {

using namespace ak::sol;

constexpr int kThreads = 256;

struct Shared {
  uint32_t value_offsets[kThreads];  // in the order of the bytes that they fill
  uint32_t tokens[kThreads], wave_counts[kThreads / ak::kWave];
};

// The sum of `value` over the lower lanes. `total` becomes the sum over all.
template <int Lanes = ak::kWave>
AK_DEVICE uint32_t sum_below(uint32_t& total) {
  if constexpr (Lanes == 1) {
    return 0;
  } else {
    const uint32_t below = sum_below<Lanes / 2>(total), other = ak::swap_lanes<Lanes / 2>(total);
    total += other;
    return below + (ak::lane_index() & Lanes / 2 ? other : 0);
  }
}

// Returns how many there are.
AK_DEVICE uint32_t list_tokens(const Args& args, int64_t head, int pair, Shared& shared) {
  const int blocks = blocks_of(args.keys), share = ak::ceil_div(blocks, kThreads);
  const int begin = ak::thread_x() * share, end = ak::min(blocks, begin + share);
  const auto chosen = [&](int block) {
    const int64_t entry =
        (head * blocks + block) * (blocks_of(pairs_of(args.queries)) * kBlock) + pair;
    return static_cast<const ak::Words<2>*>(args.chosen)[entry];
  };
  uint32_t count = 0, total = 0;
  for (int block = begin; block < end; ++block) {
    const auto bits = chosen(block);
    count += ak::count_bits(bits.word[0]) + ak::count_bits(bits.word[1]);
  }
  uint32_t place = sum_below(count);
  const uint32_t own_wave = ak::wave_index();
  if (ak::lane_index() == 0) shared.wave_counts[own_wave] = count;
  ak::sync_block();
  AK_UNROLL for (uint32_t wave = 0; wave < kThreads / ak::kWave; ++wave) {
    place += wave < own_wave ? shared.wave_counts[wave] : 0;
    total += shared.wave_counts[wave];
  }
  for (int block = begin; block < end; ++block) {
    const auto bits = chosen(block);
    AK_UNROLL for (int half = 0; half < 2; ++half) {
      for (uint32_t left = bits.word[half]; left && place < args.budget; left &= left - 1) {
        shared.tokens[place++] = block * kBlock + half * 32 + ak::lowest_bit(left);
      }
    }
  }
  ak::sync_block();
  return ak::min<uint32_t>(total, args.budget);
}

template <int Width>
AK_DEVICE void copy_key(const KeyBlock<Width>& from, uint32_t token, bool live,
                        KeyBlock<Width>& to) {
  using Tile = ak::PieceTile<kBlock>;
  const uint32_t place = ak::thread_x() % kBlock;
  const float key_step = from.steps.keys[token], value_step = from.steps.values[token];
  ak::Bytes16 pieces[Width / 16];
  AK_UNROLL for (int piece = 0; piece < Width / 16; ++piece)
    pieces[piece] = ak::load<ak::Bytes16>(from.keys + Tile::offset(row_of_key(token), piece));
  AK_UNROLL for (int piece = 0; piece < Width / 16; ++piece)
    ak::store(to.keys + Tile::offset(row_of_key(place), piece), pieces[piece]);
  to.steps.keys[place] = marked(live ? key_step : 0);
  to.steps.values[place] = marked(value_step);
}

template <int Width>
AK_DEVICE void copy_values(const int8_t* head, KeyBlock<Width>* to, int blocks,
                           const Shared& shared) {
  AK_NO_UNROLL for (uint32_t i = ak::thread_x(); i < blocks * 4 * Width; i += kThreads) {
    const uint32_t* offsets = shared.value_offsets + i / Width * 16;
    ak::Bytes16 piece = {};
    AK_UNROLL for (int byte = 0; byte < 16; ++byte)
      piece.word[byte / 4] |= uint32_t(uint8_t(head[offsets[byte] + 16 * (i % Width)]))
                              << byte % 4 * 8;
    ak::store(to[i / (4 * Width)].values + 16 * (i % (4 * Width)), piece);
  }
}

template <int Width>
AK_DEVICE void merge_tails(const Args& args, int64_t head, int pair) {
  const int block = 2 * pair + ak::thread_x() / Width, channel = ak::thread_x() % Width;
  const bool present = ak::thread_x() < 2 * Width && block < blocks_of(args.queries);
  const int64_t stored = head * blocks_of(args.queries) + block,
                first = int64_t(ak::block_x()) * args.slices;
  Tail tail = {};
  if (present) {
    tail = ak::load<Tail>(args.tails + 2 * stored);
    float sum = args.tail_sums[stored * Width + channel];
    _Pragma("unroll 4") for (int slice = 0; slice < args.slices; ++slice) {
      const auto part = ak::load<Tail>(args.slice_tails + 2 * (first + slice));
      const float peak = ak::max_number(tail.peak, part.peak), carry = ak::exp2(tail.peak - peak);
      const float mass = part.mass * ak::exp2(part.peak - peak);
      sum = ak::fma(sum, carry, mass * args.slice_means[(first + slice) * Width + channel]);
      tail = {peak, ak::fma(tail.mass, carry, mass)};
    }
    args.tail_sums[stored * Width + channel] = sum;
  }
  ak::sync_block();
  if (present && channel == 0) ak::store(args.tails + 2 * stored, tail);
}

template <class Config>
AK_DEVICE void gather_tokens(const Args& args) {
  constexpr int kWidth = Config::head_dim;
  auto& shared = ak::shared_memory<Shared, Config>();
  const uint32_t pairs = pairs_of(args.queries), pair = ak::block_x() % pairs,
                 thread = ak::thread_x();
  const int64_t head = ak::block_x() / pairs,
                first_block = int64_t(ak::block_x()) * (args.budget / kBlock);
  const auto* keys =
      static_cast<const KeyBlock<kWidth>*>(args.blocks) + head * blocks_of(args.keys);
  auto* gathered = static_cast<KeyBlock<kWidth>*>(args.token_blocks) + first_block;
  ak::await_previous_kernel();

  const uint32_t count = list_tokens(args, head, pair, shared),
                 blocks = (count + kBlock - 1) / kBlock;
  if (thread == 0) args.token_counts[ak::block_x()] = count;
  if (thread < blocks * kBlock) {
    const uint32_t token = shared.tokens[ak::min(thread, count - 1)];
    // The order of tokens within a block's values is its own inverse.
    const auto position = [](uint32_t t) { return token_in_piece(t / 16 % 4, t % 16); };
    shared.value_offsets[thread / kBlock * kBlock + position(thread)] =
        token / kBlock * uint32_t(sizeof(*keys)) + position(token) / 16 * (16 * kWidth) +
        position(token) % 16;
    copy_key(keys[token / kBlock], token % kBlock, thread < count, gathered[thread / kBlock]);
    if (args.key_bias) {
      const int64_t batch = uint32_t(head) / uint32_t(args.heads);
      args.token_bias[first_block * kBlock + thread] =
          args.key_bias[batch * args.key_bias_stride + token];
    }
  }
  ak::sync_block();
  copy_values(keys->values, gathered, blocks, shared);
  if (args.tails) merge_tails<kWidth>(args, head, pair);
}

}  // namespace kernels::sol_gather_tokens
