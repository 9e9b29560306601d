// V: one scale a channel, rounded to int8 and transposed.
//
// A thread reads eight channels of the 16 tokens that make one piece, so the transposition happens
// in its registers.
#pragma once

#include "measure.h"

namespace ak::attention {

// Which of a block's tokens is byte `i` of a piece.
AK_DEVICE uint32_t token_in_piece(uint32_t piece, int i) {
  return 4 * WeightMma::weight_word(piece, i / 4) + i % 4;
}

// Stores the bytes of one piece and channel. `code(i)` is in units of the channel's scale.
AK_DEVICE void store_value_piece(int8_t* block, int width, uint32_t piece, int channel, auto code) {
  Bytes16 bytes;
  AK_UNROLL for (int i = 0; i < 16; i += 4) {
    bytes.word[i / 4] = round_to_bytes<true>(code(i), code(i + 1), code(i + 2), code(i + 3)) ^
                        kValueZero * 0x01010101u;
  }
  store(block + 16 * (piece * width + row_of_value_channel(channel)), bytes);
}

template <class Config>
AK_DEVICE void quantize_values(const auto& args) {
  constexpr Dtype T = Config::dtype;
  const uint32_t runs = args.width / kRun, pieces = 4 * blocks_of(args.tokens);
  const uint32_t block_pieces = Config::threads / runs, parts = ceil_div(pieces, block_pieces);
  // Backwards, since what the measuring pass read last is still in L2.
  const uint32_t index = grid_size(0) - 1 - block_x(), head = index / parts;
  const uint32_t piece = index % parts * block_pieces + thread_x() / runs;
  const int channel = thread_x() % runs * kRun, block = piece / 4;
  const HeadRows rows(args.v, head, args.heads, args.batch_stride, args.head_stride,
                      args.token_stride, args.head_dim);
  await_previous_kernel();

  Bytes16 packed[16];
  AK_UNROLL for (int i = 0; i < 16; ++i) {
    const int token = block * kBlock + token_in_piece(piece % 4, i);
    packed[i] = rows.run<Config::aligned>(token, channel, token < args.tokens);
  }

  float steps[kRun];
  float* scales = args.scales + int64_t(head) * args.width + channel;
  if (args.slices) {
    const Bytes16* maxima =
        static_cast<const Bytes16*>(args.maxima) + int64_t(head) * args.slices * runs;
    Bytes16 largest = {};
    for (uint32_t i = thread_x(); i < args.slices * runs; i += Config::threads) {
      keep_larger(largest, maxima[i]);
    }
    unpack<T>(largest_in_block(largest, runs, shared_memory<Bytes16[Config::threads], Config>()),
              steps);
    AK_UNROLL for (float& step : steps)
      step = step_for(step);
    if (piece == 0) store(scales, pack<Dtype::float32>(steps));
  } else {
    unpack<Dtype::float32>(load<PackedRun<Dtype::float32>>(scales), steps);
  }
  if (piece >= pieces) return;

  const int64_t head_blocks = args.head_blocks ? args.head_blocks : pieces / 4;
  int8_t* codes = args.codes + (head * head_blocks + block) * (kBlock * args.width);
  AK_UNROLL for (int c = 0; c < kRun; ++c) {
    const float factor = reciprocal(steps[c]);
    store_value_piece(codes, args.width, piece % 4, channel + c, [&](int i) {
      return min_number(max_number(widen<T>(packed[i].word[c / 2], c % 2) * factor, -127), 127);
    });
  }
}

}  // namespace ak::attention
