// The quantizer on wgmma. One wave feeds a ring of groups by TMA. Each warpgroup quantizes 64 rows
// of a group while the tensor cores multiply them by lora_down, which they read as it is stored.
//
// The blocks of a cluster split K, so that few rows still reach many processors.
#pragma once

#include "device/prefetch.h"
#include "device/sm90_send.h"
#include "device/sm90_tma.h"
#include "device/sm90_wgmma_transposed.h"
#include "quantizer_steps.h"

namespace kernels::svdquant_quantize {

template <class Config>
class WgmmaQuantizer {
  static constexpr ak::Dtype T = Config::dtype;
  static constexpr int kRows = Config::tile_m, kRanks = Config::ranks, kStages = Config::stages;
  static constexpr int kConsumers = 2 * kRows, kWaves = kConsumers / ak::kWave;
  using Down = ak::TransposedTile<kGroup, kRanks>;

  struct Stage {
    uint16_t x[kRows * kGroup];
    Down down;
  };
  struct Shared {
    union {
      Stage stages[kStages];
      float parts[kRows][kRanks + ak::kRun];
    };
    uint32_t factors[kStages][kGroup / 2];
    alignas(16) float multipliers[kWaves][kGroup];
    ak::Barrier filled[kStages], drained[kStages];
  };

 public:
  AK_DEVICE explicit WgmmaQuantizer(const Args& args) : args_(args) {}

  AK_DEVICE void run(const auto& maps) {
    const uint32_t wave = ak::wave_index();
    if (wave == kWaves && ak::elect_one()) {
      prefetch(maps);
      AK_UNROLL for (int stage = 0; stage < kStages; ++stage) {
        shared_.filled[stage].init(1);
        shared_.drained[stage].init(kConsumers);
      }
    }
    ak::publish_barriers<1>();
    ak::await_inputs();
    // LoRA-down alone has other kernels to run beside it. Otherwise early blocks would only heap up
    // on the processors that have room.
    if (!args_.codes) ak::start_next_kernel();
    if (wave < kWaves) {
      consume(wave);
    } else if (ak::elect_one()) {
      produce(maps);
    }
    ak::sync_wave();
    ak::sync_cluster();
    if (args_.codes) ak::start_next_kernel();
    write_low_rank();
    ak::sync_cluster();  // no block may end while another reads its parts
  }

 private:
  // TMA fills rows past the end slowly, so the last tiles move up. The rows that they then share
  // with the tile before stand in for the padding.
  AK_DEVICE int first_read() const {
    return ak::min(first_row_, ak::max(args_.rows - kRows, 0));
  }
  AK_DEVICE int row_at(uint32_t place) const { return first_row_ + (first_read() + place) % kRows; }

  AK_DEVICE int first_group(uint32_t block) const { return args_.k / kGroup * block / split_; }

  AK_DEVICE void for_each_stage(auto body) const {
    GroupWalk walk(args_, first_group(ak::cluster_rank()), first_group(ak::cluster_rank() + 1));
    AK_NO_UNROLL for (ak::Ring<kStages> ring; !walk.done(); walk.next(), ring.next())
      body(walk.group, walk.multiplies, walk.quantizes(), ring);
  }

  AK_DEVICE void prefetch(const auto& maps) const {
    const int first = first_group(ak::cluster_rank()),
              end = ak::min(first + kStages, first_group(ak::cluster_rank() + 1));
    ak::prefetch_map(maps.down);
    AK_NO_UNROLL for (int group = first; group < end; ++group)
      ak::prefetch_plane(maps.lora_x, {group * kGroup, first_read()});
  }

  AK_DEVICE void produce(const auto& maps) {
    const uint32_t x_bytes = ak::min(args_.rows, kRows) * 2 * kGroup;
    for_each_stage([&](int group, bool multiplies, bool quantizes, ak::Ring<kStages> ring) {
      Stage& stage = shared_.stages[ring.stage];
      ak::Barrier& filled = shared_.filled[ring.stage];
      shared_.drained[ring.stage].wait(ring.parity ^ 1);
      filled.expect(x_bytes + multiplies * sizeof(Down) + quantizes * 2 * kGroup);
      ak::copy_box(ak::shared_address(stage.x), multiplies ? maps.lora_x : maps.x,
                   {group * kGroup, first_read()}, filled);
      AK_UNROLL for (int box = 0; multiplies && box < Down::kBoxes; ++box) {
        ak::copy_box(ak::shared_address(stage.down.boxes[box]), maps.down,
                     {first_rank_ + box * Down::kBoxColumns, group * kGroup}, filled);
      }
      if (quantizes) {
        ak::copy_bytes(ak::shared_address(shared_.factors[ring.stage]),
                       ak::advance(args_.smooth, 2 * kGroup * group), 2 * kGroup, filled);
      }
    });
  }

  AK_DEVICE void consume(uint32_t wave) {
    const uint32_t lane = ak::lane_index();
    int sums[kRanks / 2] = {};
    for_each_stage([&](int group, bool multiplies, bool quantizes, ak::Ring<kStages> ring) {
      const Stage& stage = shared_.stages[ring.stage];
      const ak::SwizzledTile<128> x{ak::shared_address(stage.x)};
      shared_.filled[ring.stage].wait(ring.parity);
      if (multiplies) {
        const uint64_t rows = ak::matrix_descriptor(x.from_row(wave / 4 * 64).base);
        ak::wgmma_begin();
        AK_UNROLL for (int step = 0; step < kGroup / 16; ++step)
          ak::wgmma_transposed<T>(sums, rows + 2 * step, stage.down.descriptor(16 * step));
        ak::wgmma_commit();
      }
      if (quantizes) {
        const uint32_t place = ak::thread_x() / 2;
        quantize_staged_row<T, (kRanks < 256)>(args_, x, place, row_at(place), group,
                                               shared_.factors[ring.stage][lane],
                                               shared_.multipliers[wave]);
      }
      ak::wgmma_wait<0>();
      shared_.drained[ring.stage].arrive();
    });
    ak::settle(sums);

    ak::sync_threads<kConsumers>(1);
    AK_UNROLL for (int i = 0; i < kRanks / 2; i += 2) {
      float* row = shared_.parts[16 * wave + lane / 4 + i / 2 % 2 * 8];
      ak::store(row + i / 4 * 8 + lane % 4 * 2,
                ak::Words<2>{uint32_t(sums[i]), uint32_t(sums[i + 1])});
    }
  }

  AK_DEVICE void write_low_rank() const {
    constexpr uint32_t kRuns = kRanks / ak::kRun;
    AK_NO_UNROLL for (uint32_t i = ak::cluster_rank() * Config::threads + ak::thread_x();
                    i < kRows * kRuns; i += split_ * Config::threads) {
      const uint32_t place = i / kRuns, within = i % kRuns * ak::kRun;
      const ak::SharedAddress own = ak::shared_address(&shared_.parts[place][within]);
      write_low_rank_run(args_, row_at(place), first_rank_ + within, [&](float* total) {
        _Pragma("unroll 4") for (uint32_t block = 0; block < split_; ++block) {
          AK_UNROLL for (int first = 0; first < ak::kRun; first += 4) {
            const ak::Bytes16 part = ak::load_from_cluster(ak::in_block(own + 4 * first, block));
            AK_UNROLL for (int r = 0; r < 4; ++r)
              total[first + r] += ak::bit_cast<float>(part.word[r]);
          }
        }
      });
    }
  }

  const Args& args_;
  Shared& shared_ = ak::shared_memory<Shared, Config>();
  const uint32_t split_ = ak::cluster_blocks();
  const int first_row_ = ak::block_x() / split_ * kRows, first_rank_ = ak::block_y() * kRanks;
};

template <class Config>
AK_DEVICE void wgmma_quantize(const Args& args, const auto& maps) {
  WgmmaQuantizer<Config>(args).run(maps);
}

}  // namespace kernels::svdquant_quantize
