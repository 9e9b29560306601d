// The exact W4A4 product on wgmma, for 16-bit scales. Reading a scale for each accumulator would
// saturate shared memory, so the tensor cores also form each group's outer product of token and
// channel scales, which is exact in fp32. One fused operation for each element is then left.
//
// Scales come in runs of eight groups. The tokens' operand has zeros for all but one of them.
#pragma once

#include "device/sm90_piece_wgmma.h"
#include "device/sm90_wgmma_e4m3.h"
#include "device/sm90_wgmma_registers.h"
#include "sm90_product.h"

namespace kernels::svdquant_wide_gemm {

constexpr int kStepsInRun = ak::kRun / 2;

// A warpgroup adds up one half of its channels while the tensor cores work on the other.
template <class Config, class Consumer>
class HalfTiles {
  static constexpr int kChannels = Config::tile_n / 2, kSums = kChannels / 2;

 public:
  float totals[2 * kSums] = {};

  AK_DEVICE explicit HalfTiles(Consumer& consumer) : consumer_(consumer) {}

  // As many spans of steps as are left. ptxas serializes products that stay in flight around a
  // loop, so each span drains them.
  template <int Span>
  AK_DEVICE void take_steps() {
    AK_NO_UNROLL for (; step_ + Span <= consumer_.steps(); step_ += Span) {
      AK_UNROLL for (int i = 0; i < Span; ++i)
        take_step((step_ / Span * Span + i) % kStepsInRun, i > 0);
      ak::wgmma_wait<1>();
      add_half(0);
      ak::wgmma_wait<0>();
      consumer_.release(held_);
      add_half(1);
    }
  }

 private:
  // Of the four lanes that share a token, each keeps the scales of one step of the run.
  AK_DEVICE void take_step(uint32_t step_in_run, bool in_flight) {
    const uint32_t slot = ak::lane_index() % 4, token = consumer_.own_token;
    const auto [tokens, channels, stage] = consumer_.acquire();
    const auto& scales = consumer_.scales(stage);
    if (step_in_run == 0) {
      const uint32_t row = token / 32 * 32 + ak::MmaSyncLayout::row_of_channel(token % 32);
      AK_UNROLL for (int r = 0; r < 2; ++r)
        token_scales_[r] = scales.tokens[row + 2 * r].word[slot];
    }
    // The instruction is two runs deep. With no distance between them, both are this one.
    const ak::SharedAddress scales_address = ak::shared_address(scales.channels);
    const ak::PieceDescriptor<0> channel_scales(scales_address);
    const auto own_tokens = ak::described_tile(tokens, scales_address)
                                .from_row(token - ak::lane_index() / 4 - 64 * consumer_.group());
    AK_UNROLL for (int g = 0; g < 2; ++g) {
      const uint32_t mask = slot == step_in_run ? 0xffffu << 16 * g : 0;
      uint32_t rows[4] = {token_scales_[0] & mask, token_scales_[1] & mask, 0, 0};
      ak::Bytes16 codes[2];
      AK_UNROLL for (int i = 0; i < 2; ++i)
        codes[i] = ak::MmaSyncLayout::load_tokens(own_tokens, 4 * g + 2 * i);
      ak::settle(rows), ak::settle(codes[0].word), ak::settle(codes[1].word);
      AK_UNROLL for (int h = 0; h < 2; ++h) {
        if (in_flight || g > 0) {
          ak::wgmma_wait<1>();
          if (g == 0 && h == 1) consumer_.release(held_);
          add_half(h);
        }
        const uint64_t half = channels + h * kChannels * 128 / 16 + 4 * g;
        ak::wgmma_begin();
        ak::wgmma_from_registers<Config::dtype>(outer_[h], rows,
                                                channel_scales.at(h * kChannels, 0), false);
        AK_UNROLL for (int i = 0; i < 2; ++i)
          ak::wgmma_e4m3(sums_[h], codes[i], half + 2 * i, i > 0);
        ak::wgmma_commit();
      }
    }
    held_ = stage;
  }

  AK_DEVICE void add_half(int h) {
    ak::settle(sums_[h]), ak::settle(outer_[h]);
    AK_UNROLL for (int i = 0; i < kSums; ++i) {
      float& total = totals[h * kSums + i];
      total = ak::fma(ak::bit_cast<float>(sums_[h][i]), ak::bit_cast<float>(outer_[h][i]), total);
    }
  }

  Consumer& consumer_;
  uint32_t step_ = 0, held_ = 0, token_scales_[2], sums_[2][kSums], outer_[2][kSums];
};

template <class Config>
struct OuterScaledProduct : BiasedProduct<Config> {
  static constexpr int kSums = Config::tile_n / 2, kHeldValues = 3 * kSums + 24;
  struct alignas(128) Scales {
    ak::Bytes16 tokens[Config::tile_m], channels[Config::tile_n];
  };

  AK_DEVICE void fetch_scales(Scales& scales, const auto& maps, int step, int token, int channel,
                              ak::Barrier& filled) const {
    const int run = step / kStepsInRun;
    ak::copy_box(ak::shared_address(scales.tokens), maps.token_scales, {0, token / 32, 0, run},
                 filled);
    ak::copy_box(ak::shared_address(scales.channels), maps.channel_scales,
                 {0, channel / 32, 0, run}, filled);
  }

  template <class Consumer>
  AK_DEVICE void multiply(Consumer& consumer) const {
    HalfTiles<Config, Consumer> halves(consumer);
    halves.template take_steps<kStepsInRun>();
    halves.template take_steps<1>();
    constexpr float kCodeUnits = 512.0f * 512.0f;  // see expand.h
    this->add_bias(consumer, halves.totals, kCodeUnits);
  }
};

template <class Config>
AK_DEVICE void sm90_outer(const Args& args, const auto& maps) {
  run_product<Config, OuterScaledProduct<Config>>(args, maps);
}

}  // namespace kernels::svdquant_wide_gemm
