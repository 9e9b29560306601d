// How the quantizers store Q, K and V for the attention kernels.
//
// Each head is a sequence of blocks of 64 tokens, zero past its end, and each block is a PieceTile
// of 64 * Width bytes. In Q and K a row is a token; in V it is a channel. Rows are permuted so that
// a lane's scores are groups of 16 consecutive keys, which share a scale, and its outputs are runs
// of eight consecutive channels.
#pragma once

#include "device/piece_tile.h"
#include "device/weight_mma.h"

namespace ak::attention {

constexpr int kBlock = 64;
constexpr int kGroup = 16;
constexpr int kBlockGroups = kBlock / kGroup;
constexpr int kLanes = WeightMma::kLanes;
constexpr int kValueZero = 128;  // V's codes are unsigned: see softmax.h
constexpr float kLeastStep = 1e-30f;

AK_DEVICE int blocks_of(int tokens) { return ceil_div(tokens, kBlock); }

// Which of the lanes that share a query this one is.
AK_DEVICE int lane_of_query() {
  return Int8Mma::first_channel() / kRun;
}

// A lane's group is its run in two neighbouring tiles of Int8Mma.
AK_DEVICE uint32_t row_of_key(uint32_t key) {
  const uint32_t group = key / kGroup, tile = group / kLanes * 2 + key / kRun % 2;
  return tile * Int8Mma::kChannels + Int8Mma::row_of_channel(group % kLanes * kRun + key % kRun);
}

AK_DEVICE uint32_t row_of_value_channel(uint32_t channel) {
  const uint32_t within = channel % Int8Mma::kChannels;
  return channel - within + Int8Mma::row_of_channel(within);
}

// Where a block's keys, their scales and its values lie.
struct KeyBlock {
  const int8_t* keys;
  const float* scales;
  const int8_t* values;

  template <int Width>
  AK_DEVICE KeyBlock plus(int64_t blocks) const {
    return {keys + blocks * (kBlock * Width), scales + blocks * kBlockGroups,
            values + blocks * (kBlock * Width)};
  }
};

// One head of a 16-bit tensor [batch, heads, tokens, head_dim]. Strides count elements.
struct HeadRows {
  const void* first;
  int64_t token_stride;
  int head_dim;

  // `head` counts through the batch.
  AK_DEVICE HeadRows(const void* base, uint32_t head, uint32_t heads, int64_t batch_stride,
                     int64_t head_stride, int64_t token_stride, int head_dim)
      : first(advance(base, 2 * (head / heads * batch_stride + head % heads * head_stride))),
        token_stride(token_stride),
        head_dim(head_dim) {}

  // A wave asks for 16 rows, which the kernel before may still be writing.
  template <int Width>
  AK_DEVICE void prefetch_rows(int first_token, int tokens) const {
    const int token = first_token + lane_index() % kGroup;
    AK_UNROLL for (int pair = 0; pair < Width; pair += 128) {
      const int channel = pair + lane_index() / kGroup * 64;
      if (token < tokens && channel < head_dim)
        prefetch(advance(first, 2 * (token * token_stride + channel)));
    }
  }

  // Eight channels, zero past the head's last or if the token is not `live`.
  template <bool Aligned>
  AK_DEVICE Bytes16 run(int token, int channel, bool live) const {
    const void* address = advance(first, 2 * (token * token_stride + channel));
    if constexpr (Aligned) {
      return live && channel < head_dim ? load<Bytes16>(address) : Bytes16{};
    } else {
      return load_ragged<2>(address, live ? head_dim - channel : 0);
    }
  }
};

// Calls `body` with a run-time 16-bit float type as a Constant.
AK_DEVICE void with_half_dtype(Dtype dtype, auto body) {
  dtype == Dtype::float16 ? body(Constant<Dtype::float16>{}) : body(Constant<Dtype::bfloat16>{});
}

// The int8 step for a largest magnitude. The floor keeps its reciprocal finite.
AK_DEVICE float step_for(float largest) {
  return max_magnitude(largest * (1.0f / 127), kLeastStep);
}

}  // namespace ak::attention
