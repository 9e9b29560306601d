// What Sol's kernels agree on. All their logits are in base 2.
#pragma once

#include "device/counting.h"
#include "ops/int8_attention/softmax.h"

namespace ak::sol {

using namespace attention;

constexpr int kBins = 128;  // of a pair's histogram of token scores

// Some keys' share of a softmax: their weights add up to mass * 2^peak.
struct alignas(8) Tail {
  float peak, mass;
};

// A query block's route is a bit for each key block.
AK_DEVICE int route_words(int keys) {
  return ceil_div(keys, 32 * kBlock);
}
AK_DEVICE int pairs_of(int queries) { return ceil_div(queries, 2 * kBlock); }

}  // namespace ak::sol
