// All that the w4a16 route needs before its product, in one launch. The first blocks each multiply
// 32 rows by 32 ranks of one slice of lora_down, so that few rows still reach many processors. The
// others smooth whole rows.
#pragma once

#include "args/svdquant_smooth.h"
#include "device/prefetch.h"
#include "quantize.h"

namespace kernels::svdquant_smooth {

template <class Config>
AK_DEVICE void multiply_slice(const Args& args, uint32_t index) {
  using svdquant_quantize::kRanks, svdquant_quantize::kRows;
  const uint32_t row_tiles = ak::ceil_div(args.rows, kRows),
                 rank_tiles = ak::ceil_div(args.rank, kRanks), tiles = row_tiles * rank_tiles;
  const uint32_t part = index / tiles, tile = index % tiles;
  const int first = part * args.slice;
  svdquant_quantize::Args slice = {};
  slice.x = ak::advance(args.x, 2 * first), slice.x_stride = args.x_stride;
  slice.rows = slice.padded_rows = args.rows;
  slice.k = ak::min(args.slice, args.k - first), slice.rank = args.rank;
  slice.lora_down = ak::advance(args.lora_down, 2 * int64_t(first) * args.rank);
  slice.lora_act = args.lora_parts + int64_t(part) * args.rows * args.rank;
  if (tile + ak::thread_x() == 0)
    ak::prefetch_bytes(slice.lora_down, 2 * ak::min(slice.k, 4096) * args.rank);
  svdquant_quantize::Quantizer<Config, false, kRanks>(slice, tile / rank_tiles, tile % rank_tiles)
      .run();
}

// The block's waves form a team for each row. Teams past the last row repeat it, and store nothing.
template <class Config>
AK_DEVICE void smooth_rows(const Args& args, uint32_t index) {
  constexpr ak::Dtype T = Config::dtype;
  constexpr int kBatch = 2;
  const uint32_t team_waves = Config::waves / args.block_rows, team = ak::wave_index() / team_waves;
  const int thread = ak::thread_x() - team * team_waves * ak::kWave,
            stride = team_waves * ak::kWave * ak::kRun;
  const int wanted = index * args.block_rows + team, row = ak::min(wanted, args.rows - 1);
  const void* x = ak::advance(args.x, 2 * row * args.x_stride);
  const auto for_each_run = [&](auto body) {
    AK_NO_UNROLL for (int first = thread * ak::kRun; first < args.k; first += kBatch * stride) {
      ak::Bytes16 inputs[kBatch], factors[kBatch];
      AK_UNROLL for (int b = 0; b < kBatch; ++b) {
        const int column = ak::min(first + b * stride, args.k - ak::kRun);
        inputs[b] = ak::load<ak::Bytes16>(ak::advance(x, 2 * column));
        factors[b] = ak::load<ak::Bytes16>(ak::advance(args.smooth, 2 * column));
      }
      AK_UNROLL for (int b = 0; b < kBatch; ++b) {
        if (first + b * stride >= args.k) break;
        float values[ak::kRun], divisors[ak::kRun];
        ak::unpack<T>(inputs[b], values);
        ak::unpack<T>(factors[b], divisors);
        AK_UNROLL for (int i = 0; i < ak::kRun; ++i)
          values[i] = (values[i] + args.shift) * svdquant::smoothing_multiplier(divisors[i]);
        body(first + b * stride, values);
      }
    }
  };
  if (index + ak::thread_x() == 0) ak::prefetch_bytes(args.smooth, 2 * args.k);
  ak::await_previous_kernel();

  svdquant::PowerOfTwo scale = {1.0f, 1.0f};
  if constexpr (T == ak::Dtype::float16) {
    const auto larger = [](float a, float b) { return ak::max_magnitude(a, b); };
    auto& peaks = ak::shared_memory<float[Config::waves], Config>();
    float peak = 0.0f;
    for_each_run([&](int, const float (&values)[ak::kRun]) {
      AK_UNROLL for (float value : values)
        peak = larger(peak, ak::abs(value));
    });
    peak = ak::reduce_lanes<ak::kWave>(peak, larger);
    if (ak::lane_index() == 0) peaks[ak::thread_x() / ak::kWave] = peak;
    ak::sync_block();
    AK_NO_UNROLL for (uint32_t other = 0; other < team_waves; ++other)
      peak = larger(peak, peaks[team * team_waves + other]);
    // The product is rounded to fp16 too, so a small row is raised only as far as about 1.
    scale = svdquant::excess_of<0, 11>(peak);
    if (thread == 0 && row == wanted) args.row_scales[row] = scale.value;
  }
  if (row < wanted) return;
  for_each_run([&](int column, float (&values)[ak::kRun]) {
    AK_UNROLL for (float& value : values)
      value *= scale.inverse;
    ak::store(ak::advance(args.smoothed, 2 * (int64_t(row) * args.k + column)),
              ak::pack<T>(values));
  });
}

template <class Config>
AK_DEVICE void smooth(const Args& args) {
  const int index = ak::block_x() - (ak::grid_size(0) - ak::ceil_div(args.rows, args.block_rows));
  index < 0 ? multiply_slice<Config>(args, ak::block_x()) : smooth_rows<Config>(args, index);
}

}  // namespace kernels::svdquant_smooth
