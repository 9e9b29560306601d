// Quantizes Q ahead of attention, for the prequantized form. A thread block takes one block.
#pragma once

#include "quantizers.h"
#include "recipe.h"

namespace ak::attention {

template <class Config>
AK_DEVICE void quantize_q(const auto& args) {
  constexpr int kWidth = Config::width;
  const uint32_t blocks = blocks_of(args.queries), head = block_x() / blocks;
  const int first = wave_index() * kGroup, first_token = block_x() % blocks * kBlock + first;
  const HeadRows rows(args.q, {args.q_batch_stride, args.q_head_stride, args.q_token_stride},
                      head / args.heads, head % args.heads, 0, args.head_dim, args.dtype);
  await_previous_kernel();

  typename RowGroup<kWidth>::Fetch fetch;
  fetch.start(rows, first_token, [&](int token) { return token < args.queries; });
  RowGroup<kWidth> group(rows, first_token, fetch);
  const auto* factors = reinterpret_cast<const Factors<kWidth>*>(args.factors);
  group.multiply(factors[head / (args.heads / args.kv_heads)].queries);
  quantize_queries(group, args.q_codes + int64_t(block_x()) * (kBlock * kWidth),
                   args.q_scales + int64_t(block_x()) * kBlock, first, args.scale);
}

}  // namespace ak::attention
