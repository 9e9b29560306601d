// How the quantizers store Q, K and V for the attention kernels.
//
// Each head is a sequence of blocks of 64 tokens, zero past its end, and each block's codes are a
// PieceTile. In Q and K a row is a token; in V it is a channel. Rows are permuted so that a lane's
// scores are groups of 16 consecutive keys, and its outputs are runs of eight consecutive channels.
#pragma once

#include "device/floats.h"
#include "device/piece_tile.h"
#include "device/weight_mma.h"

namespace ak::attention {

constexpr int kBlock = 64;
constexpr int kGroup = 16;
constexpr int kBlockGroups = kBlock / kGroup;
constexpr int kLanes = WeightMma::kLanes;
constexpr int kValueZero = 128;  // V's codes are unsigned: see softmax.h
constexpr float kLeastStep = 1e-30f;

// How many channels of Q or K are rotated together.
template <int Width>
constexpr int kRotated = Width <= 128 ? 64 : Width / 2;

AK_DEVICE int blocks_of(int tokens) { return ceil_div(tokens, kBlock); }

// What one code of each token is worth. Usually a group of keys shares a step, and so do a block's
// values. Tokens too unlike for that have steps of their own, which are marked by a minus sign.
// A marked key with a step of zero is absent, and a token that is not finite has a step of NaN.
struct alignas(16) Steps {
  float keys[kBlock], values[kBlock];
};

constexpr uint32_t kMarked = 1u << 31;
constexpr uint32_t kRefined = 1;  // in a marked key's step: its low byte is needed too

AK_DEVICE float marked(float step) { return bit_cast<float>(bit_cast<uint32_t>(step) | kMarked); }

AK_DEVICE bool needs_low_bytes(float step) {
  return (~bit_cast<uint32_t>(step) & (kMarked | kRefined)) == 0;
}

template <int Width>
struct KeyBlock {
  int8_t keys[kBlock * Width], values[kBlock * Width];
  Steps steps;
};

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

// Which of a block's tokens is byte `i` of a piece of its values.
AK_DEVICE uint32_t token_in_piece(uint32_t piece, int i) {
  return 4 * WeightMma::weight_word(piece, i / 4) + i % 4;
}

struct alignas(16) Floats4 {
  float value[4];
};

// Moves a run down by one element, so that a rolled loop can reach each at a fixed register.
AK_DEVICE void shift_in(float (&run)[kRun], float last) {
  AK_UNROLL for (int i = 0; i < kRun; ++i)
    run[i] = i + 1 < kRun ? run[i + 1] : last;
}

// The int8 step for a largest magnitude. The floor keeps its reciprocal finite.
AK_DEVICE float step_for(float largest) {
  return max_magnitude(largest * (1.0f / 127), kLeastStep);
}

AK_DEVICE float max_in_wave(float value) {
  return reduce_lanes<kWave>(value, [](float a, float b) { return max_number(a, b); });
}

}  // namespace ak::attention
