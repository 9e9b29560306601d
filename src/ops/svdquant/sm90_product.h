// What both forms of the exact product give to Sm90Gemm.
#pragma once

#include "args/svdquant_wide_gemm.h"
#include "common.h"
#include "device/sm90_gemm.h"

namespace kernels::svdquant_wide_gemm {

template <class Config>
struct BiasedProduct {
  static constexpr ak::Dtype kOut = Config::dtype;
  static constexpr bool kDefersStores = false;
  using Terms = svdquant::TileBias<Config::tile_n>;
  const Args& args;

  template <int Threads>
  AK_DEVICE void fill_terms(Terms& terms, int, int first_channel, int thread) const {
    terms.template fill<Threads>(args, first_channel, thread);
  }

  // Leaves totals * factor + bias in the consumer's sums.
  template <class Consumer>
  static AK_DEVICE void add_bias(Consumer& consumer, const float* totals, float factor) {
    const Terms& terms = consumer.await_terms();
    AK_UNROLL for (int column = 0; column < Consumer::kColumns; ++column) {
      const auto bias = terms.runs[Consumer::own_run(column)];
      AK_UNROLL for (int i = 0; i < 2 * ak::kRun; ++i) {
        const int at = Consumer::at(column, i % 2, i / 2);
        consumer.sums[at] = ak::bit_cast<int>(ak::fma(totals[at], factor, bias.values[i / 2]));
      }
    }
  }
};

template <class Config, class Product>
AK_DEVICE void run_product(const Args& args, const auto& maps) {
  ak::Sm90Gemm<Config, Product>(Product{{args}}, {args.m, args.n, args.out, args.n}, args.k,
                                args.low_rank_depth)
      .run(maps);
}

}  // namespace kernels::svdquant_wide_gemm
