// What dense attention's kernels agree on: a head's factors, and which keys a mask hides.
#pragma once

#include "blocks.h"
#include "sequences.h"

namespace ak::attention {

constexpr int kTileBlocks = 2;  // whose values share a step
using KeySequences = Sequences<kTileBlocks * kBlock>;

// They undo what was done to the channels of a KV head's K and V.
template <int Width>
struct Factors {
  float queries[Width], results[Width];
};

// An added term this low is a mask, and hides even a NaN.
constexpr float kHidingTerm = -9000;

}  // namespace ak::attention
