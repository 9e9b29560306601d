// The quantizer for wide ranks on mma.sync. 64 rows share each group of lora_down, which arrives
// by cp.async as it is stored, and is transposed on its way to the registers.
//
// Three teams fetch, multiply and quantize, so that each scheduler has all three kinds of work.
#pragma once

#include "device/float_mma.h"
#include "device/tile_loader.h"
#include "quantizer_steps.h"

namespace kernels::svdquant_quantize {

template <class Config>
class WideQuantizer {
  static constexpr ak::Dtype T = Config::dtype;
  using Mma = ak::FloatMma<T>;
  using Tile = ak::SwizzledTile<128>;
  enum Role { kFetching, kMultiplying, kQuantizing };
  static constexpr int kWaves = 4, kTeam = kWaves * ak::kWave;
  using Loader = ak::TileLoader<64, 128, kTeam>;
  static constexpr int kRows = 64, kRanks = Config::ranks, kStages = Config::stages;
  static constexpr int kBoxes = kRanks / 64;
  static constexpr int kAcross = kRanks / Mma::kChannels, kWaveRows = kRows * kAcross / kWaves;

  struct Stage {
    uint16_t x[kRows * kGroup], down[kBoxes][kGroup * 64];
    uint32_t factors[kGroup / 2];
  };
  struct Shared {
    union {
      Stage stages[kStages];
      float sums[kRows][kRanks + ak::kRun];
    };
    alignas(16) float multipliers[kWaves][kGroup];
  };

 public:
  AK_DEVICE explicit WideQuantizer(const Args& args) : args_(args) {}

  AK_DEVICE void run() {
    GroupWalk walk(args_, 0, args_.k / kGroup), ahead = walk;
    ak::await_previous_kernel();
    AK_NO_UNROLL for (int stage = 0; role_ == kFetching && stage < kStages - 1; ++stage)
      fetch(ahead, shared_.stages[stage]);
    AK_NO_UNROLL for (uint32_t turn = 0; !walk.done(); walk.next(), ++turn) {
      ak::await_fetch_groups<kStages - 2>();
      ak::sync_block();
      const Stage& stage = shared_.stages[turn % kStages];
      if (role_ == kFetching) {
        fetch(ahead, shared_.stages[(turn + kStages - 1) % kStages]);
      } else if (role_ == kMultiplying) {
        if (walk.multiplies) multiply(stage);
      } else if (walk.quantizes()) {
        const uint32_t place = ak::thread_x() % kTeam / 2;
        quantize_staged_row<T, true>(args_, {ak::shared_address(stage.x)}, place,
                                     first_row_ + place, walk.group,
                                     stage.factors[ak::lane_index()], shared_.multipliers[wave_]);
      }
    }
    ak::sync_block();
    write_low_rank();
  }

 private:
  // Rows past the end repeat the last.
  AK_DEVICE Loader rows_of(const void* x, int64_t stride) const {
    const int first = ak::min(first_row_, args_.rows - 1);
    return Loader(ak::advance(x, 2 * first * stride), 2 * stride, 128,
                  [&](int row) { return ak::min(row, args_.rows - 1 - first); });
  }

  AK_DEVICE Loader down_loader() const {
    return Loader(ak::advance(args_.lora_down, 2 * first_rank_), stride_, 128,
                  [](int row) { return row; });
  }

  AK_DEVICE void fetch(GroupWalk& walk, const Stage& stage) {
    if (!walk.done()) {
      const Tile x{ak::shared_address(stage.x)};
      walk.multiplies ? lora_x_.fetch(x, 128 * walk.group) : x_.fetch(x, 128 * walk.group);
      AK_UNROLL for (int box = 0; walk.multiplies && box < kBoxes; ++box) {
        down_.fetch({ak::shared_address(stage.down[box])},
                    kGroup * stride_ * walk.group + 128 * box,
                    ak::min(ak::max(stride_ - 2 * first_rank_ - 128 * box, 0), 128));
      }
      if (const uint32_t byte = 16 * ak::thread_x(); byte < sizeof(stage.factors)) {
        ak::fetch_piece(ak::shared_address(stage.factors) + byte,
                        ak::advance(args_.smooth, 128 * walk.group + byte));
      }
      walk.next();
    }
    ak::end_fetch_group();
  }

  AK_DEVICE void multiply(const Stage& stage) {
    const Tile x = Tile{ak::shared_address(stage.x)}.from_row(wave_row_);
    const Tile down{ak::shared_address(stage.down[wave_rank_ / 64])};
    AK_UNROLL for (int depth = 0; depth < kGroup; depth += 16) {
      const auto ranks = Mma::load_transposed(down.from_row(depth), wave_rank_ % 64 / ak::kRun);
      AK_UNROLL for (int tile = 0; tile < kWaveRows / Mma::kTokens; ++tile) {
        Mma::multiply(sums_[tile],
                      Mma::load_tokens(x.from_row(tile * Mma::kTokens), depth / ak::kRun), ranks);
      }
    }
  }

  AK_DEVICE void write_low_rank() const {
    AK_UNROLL for (int i = 0; role_ == kMultiplying && i < kWaveRows / 8 * ak::kRun; ++i) {
      const int tile = i / 16, run = i / ak::kRun % 2, e = i % ak::kRun;
      float* row = shared_.sums[wave_row_ + tile * Mma::kTokens + Mma::token(run)];
      row[wave_rank_ + e / 2 * 8 + ak::lane_index() % 4 * 2 + e % 2] = sums_[tile][run][e];
    }
    ak::sync_block();
    constexpr uint32_t kRuns = kRanks / ak::kRun;
    AK_NO_UNROLL for (uint32_t i = ak::thread_x(); i < kRows * kRuns; i += Config::threads) {
      const uint32_t place = i / kRuns, within = i % kRuns * ak::kRun;
      write_low_rank_run(args_, first_row_ + place, first_rank_ + within, [&](float* total) {
        AK_UNROLL for (int r = 0; r < ak::kRun; ++r)
          total[r] = shared_.sums[place][within + r];
      });
    }
  }

  const Args& args_;
  Shared& shared_ = ak::shared_memory<Shared, Config>();
  const int first_row_ = ak::block_x() * kRows, first_rank_ = ak::block_y() * kRanks;
  const int stride_ = 2 * svdquant::whole_runs(args_.rank);  // of lora_down, in bytes
  const uint32_t role_ = ak::wave_index() / kWaves, wave_ = ak::wave_index() % kWaves,
                 wave_row_ = wave_ / kAcross * kWaveRows,
                 wave_rank_ = wave_ % kAcross * Mma::kChannels;
  Loader x_ = rows_of(args_.x, args_.x_stride);
  Loader lora_x_ = args_.lora_x ? rows_of(args_.lora_x, args_.lora_x_stride) : x_;
  Loader down_ = down_loader();
  float sums_[kWaveRows / Mma::kTokens][Mma::kRuns][ak::kRun] = {};
};

template <class Config>
AK_DEVICE void quantize_wide(const Args& args) {
  WideQuantizer<Config>(args).run();
}

}  // namespace kernels::svdquant_quantize
