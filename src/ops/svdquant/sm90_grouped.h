// The exact W4A4 product on wgmma, for fp32 scales. Codes held as e4m3 give each group's sum
// exactly, and already as a float. A warpgroup scales one group while the tensor cores work for the
// others.
#pragma once

#include "sm90_product.h"

namespace kernels::svdquant_wide_gemm {

template <class Config>
struct GroupedProduct : BiasedProduct<Config> {
  static constexpr int kHeldValues = Config::tile_n;
  struct alignas(128) Scales {
    float tokens[2][Config::tile_m], channels[2][Config::tile_n];
  };

  AK_DEVICE void fetch_scales(Scales& scales, const auto& maps, int step, int token, int channel,
                              ak::Barrier& filled) const {
    ak::copy_box(ak::shared_address(scales.tokens), maps.token_scales, {token, 2 * step}, filled);
    ak::copy_box(ak::shared_address(scales.channels), maps.channel_scales, {channel, 2 * step},
                 filled);
  }

  template <class Consumer>
  AK_DEVICE void multiply(Consumer& consumer) const {
    using Run = ak::Words<ak::kRun>;
    const auto own_run = [](const void* vector, int column) {
      return static_cast<const Run*>(vector)[Consumer::own_run(column)];
    };
    float totals[Config::tile_n / 2] = {};
    int (&group)[Config::tile_n / 2] = consumer.sums;
    AK_NO_UNROLL for (int step = 0; step < consumer.steps(); ++step) {
      const auto [tokens, channels, stage] = consumer.acquire();
      const Scales& scales = consumer.scales(stage);
      AK_UNROLL for (int g = 0; g < 2; ++g) {
        ak::settle(group);
        ak::wgmma_begin();
        ak::wgmma_e4m3(group, tokens + 4 * g, channels + 4 * g, false);
        ak::wgmma_e4m3(group, tokens + 4 * g + 2, channels + 4 * g + 2, true);
        ak::wgmma_commit();
        const float* own = scales.tokens[g] + consumer.own_token;
        const float token_scales[2] = {own[0], own[8]};
        Run ahead[Consumer::kColumns];
        AK_UNROLL for (int column = 0; Config::reads_ahead && column < Consumer::kColumns;
                        ++column) {
          ahead[column] = own_run(scales.channels[g], column);
        }
        ak::wgmma_wait<0>();
        ak::settle(group);
        AK_UNROLL for (int column = 0; column < Consumer::kColumns; ++column) {
          const Run run = Config::reads_ahead ? ahead[column] : own_run(scales.channels[g], column);
          AK_UNROLL for (int i = 0; i < 2 * ak::kRun; ++i) {
            const int at = Consumer::at(column, i % 2, i / 2);
            totals[at] = ak::fma(ak::bit_cast<float>(group[at]) * token_scales[i % 2],
                                 ak::bit_cast<float>(run.word[i / 2]), totals[at]);
          }
        }
      }
      ak::sync_wave();
      consumer.release(stage);
    }
    this->add_bias(consumer, totals, 1.0f);
  }
};

template <class Config>
AK_DEVICE void sm90_grouped(const Args& args, const auto& maps) {
  run_product<Config, GroupedProduct<Config>>(args, maps);
}

}  // namespace kernels::svdquant_wide_gemm
