// A persistent wgmma kernel for 8-bit operands. One wave feeds a ring of stages by TMA, three fetch
// each tile's terms, and every further warpgroup multiplies 64 tokens by the tile's channels.
//
// The channels' tensor map splits a channel into 8 q + 2 b + e and delivers the rows in the order
// (b, q, e). A thread's accumulators are then runs of eight neighbouring channels, and go to global
// memory as 16-byte stores with no transposition. Where registers allow, they wait and leave one
// run at a time during the next tile's main loop, since all blocks storing at once stall on L2.
//
// A Product gives what is particular to an op:
//   kOut, kDefersStores    the output's type, and whether there are registers to spare
//   kHeldValues            how many registers a thread fills with sums and results
//   Terms, fill_terms()    what a tile needs besides its operands, in shared memory
//   Scales, fetch_scales() what each stage needs besides them; Scales may be empty
//   multiply(consumer)     takes one stage for each 128 bytes of K, and leaves fp32 in the sums
// A bf16 low-rank product is then added to those sums, through the same ring.
#pragma once

#include "device/sm90_results.h"
#include "device/sm90_tma.h"
#include "device/sm90_wgmma.h"
#include "device/tile_order.h"

namespace ak {

template <class Config, class Product>
class Sm90Gemm {
  static constexpr int kTokens = Config::tile_m, kChannels = Config::tile_n, kDepth = 128;
  static constexpr int kConsumers = kTokens / 64, kStages = Config::stages;
  static constexpr int kCluster = Config::cluster;  // blocks of the same channels, which each fetch
  static constexpr int kChannelPart = kChannels / kCluster;  // a part of them for all
  static constexpr int kTermThreads = 3 * kWave;
  static constexpr bool kTradesRegisters = kConsumers > 1 && Product::kHeldValues > 100;
  static constexpr int kRegisters = kConsumers == 3 ? 160 : Product::kHeldValues > 200 ? 240 : 232;
  static constexpr uint32_t kScaleBytes =
      __is_empty(typename Product::Scales) ? 0 : sizeof(typename Product::Scales);

  struct Stage {
    int8_t tokens[kTokens * kDepth], channels[kChannels * kDepth];
  };
  struct Shared {
    Stage stages[kStages];
    typename Product::Scales scales[kStages];
    typename Product::Terms terms;
    int first_token, first_channel, first_stored;
    Barrier filled[kStages], drained[kStages], terms_filled, terms_drained;
  };

 public:
  // One warpgroup's view of a tile.
  class Consumer {
   public:
    static constexpr int kColumns = kChannels / 32;  // runs in each of a thread's two rows
    static constexpr int kDeferred = Product::kDefersStores ? kColumns : 0;
    int sums[kChannels / 2];  // the bits of whichever type the last product gave
    const int own_token = (thread_x() - kWarpgroup) / kWave * 16 + lane_index() / 4;

    AK_DEVICE Consumer(const Sm90Gemm& gemm, int group) : gemm_(gemm), group_(group) {}

    // The tile's run that a thread holds in each column.
    static AK_DEVICE int own_run(int column) { return 4 * column + lane_index() % 4; }

    // Where element i of that run lies among the sums. Each part is permuted alone.
    static AK_DEVICE constexpr int at(int column, int r, int i) {
      constexpr int kPartColumns = kChannelPart / 32;
      const int j = (column / kPartColumns * 4 + i / 2) * kPartColumns + column % kPartColumns;
      return 4 * j + 2 * r + i % 2;
    }

    struct Operands {
      uint64_t tokens, channels;
      uint32_t stage;
    };

    AK_DEVICE Operands acquire() {
      const Stage& stage = gemm_.shared_.stages[ring_.stage];
      const Operands operands = {
          matrix_descriptor(shared_address(stage.tokens + 64 * group_ * kDepth)),
          matrix_descriptor(shared_address(stage.channels)), ring_.stage};
      gemm_.shared_.filled[ring_.stage].wait(ring_.parity);
      ring_.next();
      return operands;
    }

    AK_DEVICE void release(uint32_t stage) const {
      if (lane_index() >= kCluster) return;
      Barrier& drained = gemm_.shared_.drained[stage];
      kCluster > 1 ? drained.arrive_in_block(lane_index()) : drained.arrive();
    }

    AK_DEVICE int steps() const { return gemm_.steps_; }
    AK_DEVICE int group() const { return group_; }
    AK_DEVICE const auto& scales(uint32_t stage) const { return gemm_.shared_.scales[stage]; }

    // Stores a column of the previous tile, whose residual the step before asked for. A product
    // that defers stores calls this in each step, with the same `addends`, and then store_rest().
    using Results = Sm90Results<Product::kOut, kColumns>;
    AK_DEVICE void store_previous(int step, typename Results::Addends& addends) {
      if (step > kDeferred) return;
      AK_UNROLL for (int column = 0; column < kDeferred; ++column) {
        // An equality would let the compiler index the registers by `step`, and so spill them.
        if (1 << step & 2 << column) results_.store(gemm_.out_, column, addends);
      }
      if (kDeferred > 0) addends = results_.read_residual(gemm_.out_, step);
    }
    AK_DEVICE void store_rest() {
      if (steps() > kDeferred) return;
      AK_UNROLL for (int column = 0; column < kDeferred; ++column) {
        if (column >= steps() - 1) results_.store(gemm_.out_, column);
      }
    }

    // Once a tile, after the previous one is stored.
    AK_DEVICE const auto& await_terms() {
      Shared& shared = gemm_.shared_;
      shared.terms_filled.wait(terms_parity_ ^= 1);
      // The position comes with the terms, which keeps the divisions out of this warpgroup.
      results_.place(gemm_.out_, shared.first_token + own_token,
                     shared.first_channel + own_run(0) * kRun, shared.first_stored);
      return shared.terms;
    }

    AK_DEVICE void run() {
      await_previous_kernel();
      gemm_.for_each_tile([&](int, int) {
        gemm_.product_.multiply(*this);
        gemm_.shared_.terms_drained.arrive();
        add_low_rank();
        AK_UNROLL for (int column = 0; column < kColumns; ++column) {
          results_.take(column,
                        [&](int r, int i) { return bit_cast<float>(sums[at(column, r, i)]); });
          if (!Product::kDefersStores) results_.store(gemm_.out_, column);
        }
      });
      if (Product::kDefersStores) results_.store_all(gemm_.out_);
    }

   private:
    AK_DEVICE void add_low_rank() {
      AK_NO_UNROLL for (int left = gemm_.low_rank_bytes_; left > 0; left -= kDepth) {
        const Operands operands = acquire();
        settle(sums);
        AK_NO_UNROLL for (int i = 0; i < kDepth / 32 && 32 * i < left; ++i) {
          wgmma_begin();
          wgmma_bf16(sums, operands.tokens + 2 * i, operands.channels + 2 * i, true);
          wgmma_commit();
        }
        wgmma_wait<0>();
        settle(sums);
        release(operands.stage);
      }
    }

    const Sm90Gemm& gemm_;
    const int group_;
    Ring<kStages> ring_;
    uint32_t terms_parity_ = 1;
    Results results_;
  };

  AK_DEVICE Sm90Gemm(const Product& product, const GemmOutput& out, int k, int low_rank_depth)
      : product_(product),
        out_(out),
        steps_(ceil_div(k, kDepth)),
        low_rank_bytes_(2 * low_rank_depth) {}

  // `maps` has tokens, channels, low_rank_tokens and low_rank_channels.
  AK_DEVICE void run(const auto& maps) const {
    const uint32_t wave = wave_index();
    if (wave == 0 && elect_one()) {
      prefetch_map(maps.tokens);
      prefetch_map(maps.channels);
      AK_UNROLL for (int stage = 0; stage < kStages; ++stage) {
        shared_.filled[stage].init(1);
        shared_.drained[stage].init(4 * kConsumers * kCluster);
      }
      shared_.terms_filled.init(kTermThreads);
      shared_.terms_drained.init(kConsumers * kWarpgroup);
    }
    publish_barriers<kCluster>();

    if (wave < 4) {
      if constexpr (kTradesRegisters)
        release_registers<kConsumers == 3 ? 32 : 504 - 2 * kRegisters>();
      if (wave > 0) {
        fetch_terms();
      } else if (elect_one()) {
        fetch_operands(maps);
      }
    } else {
      if constexpr (kTradesRegisters) claim_registers<kRegisters>();
      Consumer(*this, wave / 4 - 1).run();
    }
  }

 private:
  AK_DEVICE void for_each_tile(auto body) const {
    const int rows = ceil_div(out_.m, kTokens * kCluster), columns = ceil_div(out_.n, kChannels);
    const uint32_t clusters = grid_size(0) / kCluster;
    AK_NO_UNROLL for (uint32_t i = block_x() / kCluster; i < rows * columns; i += clusters) {
      const auto tile = tile_in_band_order<Config::band / kCluster>(i, rows, columns);
      body((tile.row * kCluster + block_x() % kCluster) * kTokens, tile.column * kChannels);
    }
  }

  // TMA fills rows past the end slowly, so the last tile moves up, and stores only its new rows.
  // Scales come in aligned blocks of tokens, and cannot follow.
  AK_DEVICE int moved_inside(int token) const {
    return kScaleBytes > 0 ? token : min(token, max(out_.m - kTokens, 0));
  }

  AK_DEVICE void fetch_operands(const auto& maps) const {
    const int part = block_x() % kCluster * kChannelPart;
    // With fewer tokens than a tile, their box is only that high.
    const uint32_t stage_bytes = (min(out_.m, kTokens) + kChannels) * kDepth;
    Ring<kStages> ring;
    bool first = true;
    for_each_tile([&](int token, int channel) {
      const int run = (channel + part) / kRun;
      const auto fetch = [&](const TensorMap& tokens, const TensorMap& channels, int byte,
                             uint32_t more_bytes) {
        Stage& stage = shared_.stages[ring.stage];
        Barrier& filled = shared_.filled[ring.stage];
        shared_.drained[ring.stage].wait(ring.parity ^ 1);
        filled.expect(stage_bytes + more_bytes);
        copy_box(shared_address(stage.tokens), tokens, {byte, moved_inside(token)}, filled);
        copy_box<(kCluster > 1)>(shared_address(stage.channels + part * kDepth), channels,
                                 {byte, 0, run, 0}, filled, (1 << kCluster) - 1);
      };
      if (first) {
        // Weights start on their way from DRAM while the previous kernel ends. The blocks of a
        // column take turns, and so reach further along K.
        const int rows = min(ceil_div(out_.m, kTokens), Config::band);
        int step = token / kTokens % Config::band;
        AK_NO_UNROLL for (int i = 0; i < kStages && step < steps_; ++i, step += rows) {
          prefetch_box(maps.channels, {step * kDepth, 0, run, 0});
        }
        await_previous_kernel();
        first = false;
      }
      AK_NO_UNROLL for (int step = 0; step < steps_; ++step, ring.next()) {
        fetch(maps.tokens, maps.channels, step * kDepth, kScaleBytes);
        if constexpr (kScaleBytes > 0) {
          product_.fetch_scales(shared_.scales[ring.stage], maps, step, token, channel,
                                shared_.filled[ring.stage]);
        }
      }
      AK_NO_UNROLL for (int byte = 0; byte < low_rank_bytes_; byte += kDepth, ring.next()) {
        fetch(maps.low_rank_tokens, maps.low_rank_channels, byte, 0);
      }
    });
    // The block must outlive the last arrivals from the rest of its cluster.
    if constexpr (kCluster > 1) {
      AK_NO_UNROLL for (int stage = 0; stage < kStages; ++stage, ring.next()) {
        shared_.drained[ring.stage].wait(ring.parity ^ 1);
      }
    }
  }

  AK_DEVICE void fetch_terms() const {
    constexpr int kLine = 128 / kBytesOf<Product::kOut>, kLines = (kChannels + kLine - 1) / kLine;
    const int thread = thread_x() - kWave;
    uint32_t parity = 0;
    await_previous_kernel();
    for_each_tile([&](int first_stored, int first_channel) {
      const int first_token = moved_inside(first_stored);
      shared_.terms_drained.wait(parity ^= 1);
      product_.template fill_terms<kTermThreads>(shared_.terms, first_token, first_channel, thread);
      if (thread == 0) {
        shared_.first_token = first_token, shared_.first_channel = first_channel;
        shared_.first_stored = first_stored;
      }
      shared_.terms_filled.arrive();
      if (!out_.residual) return;
      AK_NO_UNROLL for (int i = thread; i < kTokens * kLines; i += kTermThreads) {
        const int token = first_token + i / kLines, channel = first_channel + i % kLines * kLine;
        if (token < out_.m && channel < out_.n)
          prefetch(out_.residual_at<Product::kOut>(token, channel));
      }
    });
  }

  const Product product_;
  const GemmOutput out_;
  const int steps_, low_rank_bytes_;
  Shared& shared_ = shared_memory<Shared, Config>();
};

}  // namespace ak
