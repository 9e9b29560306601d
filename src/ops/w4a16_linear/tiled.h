// One tile a block, on mma.sync, WMMA or the vector unit. Weights are dequantized on their way to
// shared memory, so once for all the block's waves.
#pragma once

#include "device/float_mma.h"
#include "device/int4_group.h"
#include "device/tiled_product.h"
#include "operands.h"

namespace kernels::w4a16_gemm {

// Stands in for a TileLoader, whose columns count bytes of dequantized weights.
template <class Config>
class WeightLoader {
  using Mma = ak::FloatMma<Config::dtype>;
  using Tile = ak::SwizzledTile<Config::tile_k>;
  static constexpr int kThreadsPerRow = Config::threads / Config::tile_n;
  static constexpr int kRuns = Config::tile_k / 16 / kThreadsPerRow;
  static_assert(kRuns <= 4, "a thread's weights lie in one group");
  static_assert(Config::stages == 2, "registers hold one tile in flight");

 public:
  AK_DEVICE WeightLoader(const Args& args, int first_channel) : args_(args), groups_(args) {
    const int within = row() % Mma::kChannels;
    const int channel = first_channel + row() - within + Mma::channel_of_row(within);
    row_codes_ = codes_of(args, channel);
    term_offset_ = 2 * ak::min(channel, args.n - 1);
  }

  AK_DEVICE void fetch(Tile, uint32_t column, uint32_t width) {
    const bool inside = width == Config::tile_k || 16 * first_run() < width;
    const uint32_t start =
        ak::min<uint32_t>(column / 2 + ak::kRun * first_run(), args_.k - ak::kRun * kRuns);
    const uint32_t offset = groups_.row_of(start) + term_offset_;
    codes_ = ak::load<ak::Words<kRuns>>(ak::advance(row_codes_, start / 2));
    // A symmetric layer loads its scales twice, which keeps a branch out of the main loop.
    const void* zeros = args_.wzeros ? args_.wzeros : args_.wscales;
    scale_ = inside ? ak::load<uint16_t>(ak::advance(args_.wscales, offset)) : 0;
    zero_ = inside ? ak::load<uint16_t>(ak::advance(zeros, offset)) : 0;
  }

  AK_DEVICE void land(Tile tile) const {
    const ak::Int4Group<Config::dtype> group(format_of(args_), scale_, args_.wzeros ? zero_ : 0, 0);
    AK_UNROLL for (int run = 0; run < kRuns; ++run)
      ak::store_shared(tile.at(row(), first_run() + run), group.run(codes_.word[run]));
  }

 private:
  static AK_DEVICE uint32_t row() { return ak::thread_x() / kThreadsPerRow; }
  static AK_DEVICE uint32_t first_run() { return ak::thread_x() % kThreadsPerRow * kRuns; }

  const Args& args_;
  const Groups groups_;
  const void* row_codes_;
  uint32_t term_offset_, scale_, zero_;
  ak::Words<kRuns> codes_;
};

template <class Config>
AK_DEVICE void tiled(const Args& args) {
  using Mma = ak::FloatMma<Config::dtype>;
  using Product = ak::TiledProduct<Mma, Config>;
  struct Shared {
    typename Product::Stages stages;
    alignas(16) float bias[Config::tile_n];
  };
  auto& shared = ak::shared_memory<Shared, Config>();
  const Product product(args.m, args.n);
  WeightLoader<Config> weights(args, product.first_channel);
  ak::await_previous_kernel();

  const auto fetch_bias = [&] {
    if (ak::thread_x() >= Config::tile_n) return;
    Bias bias;
    bias.load(args, product.first_channel + ak::thread_x());
    shared.bias[ak::thread_x()] = bias.value(args);
  };
  typename Product::template Sums<float> sums = {};
  product.accumulate_with(sums, shared.stages, {args.x, 2 * args.x_stride}, weights, 2 * args.k,
                          ak::PlainSteps<Mma>{}, fetch_bias);
  product.template store<Config::dtype>(
      sums, {args.m, args.n, args.out, args.n}, [](int) { return 0.0f; },
      [&](float sum, float, int run, int i) { return sum + shared.bias[run * ak::kRun + i]; });
}

}  // namespace kernels::w4a16_gemm
