// Each row of the block takes a row of x, and each lane Config::runs runs of it at a step.
// A `resident` row is one step long, and so is read only once.
#pragma once

#include "args/adaln.h"
#include "device/math.h"
#include "device/row_axes.h"

namespace kernels::adaln {

// The sum over a row's lanes, in a fixed order. `sums` has room for each wave of the block.
AK_DEVICE float sum_row(float value, float* sums) {
  const uint32_t lanes = ak::block_width(), waves = lanes / ak::kWave, lane = ak::lane_index();
  float total[] = {value};
  ak::sum_team(total, lanes);
  if (waves <= 1) return total[0];
  sums += ak::thread_y() * waves;
  if (lane == 0) sums[ak::thread_x() / ak::kWave] = total[0];
  ak::sync_block();
  return ak::sum_lanes<ak::kWave>(lane < waves ? sums[lane] : 0.0f);
}

template <class Config>
AK_DEVICE void adaln(const Args& args) {
  constexpr int kRun = Config::run, kRuns = Config::runs;
  using Run = ak::Stored<Config::dtype, kRun>;
  auto& sums = ak::shared_memory<float[2][Config::threads / ak::kWave], Config>();
  const ak::RowIndex row(ak::block_x() * ak::block_height() + ak::thread_y(), args.sizes);
  // Spare rows stay for the barriers, but find nothing to read or write.
  const int width = row.exists() ? args.width : 0, pitch = ak::block_width() * kRun;
  const int64_t x_row = row.offset(args.x_strides);
  ak::await_previous_kernel();

  Run runs[kRuns];
  const auto for_each_run = [&](bool read, auto body) {
    AK_NO_UNROLL for (int first = ak::thread_x() * kRun; first < width; first += kRuns * pitch) {
      AK_UNROLL for (int i = 0; i < kRuns; ++i) {
        if (read && first + i * pitch < width) runs[i].read(args.x, x_row + first + i * pitch);
      }
      AK_UNROLL for (int i = 0; i < kRuns; ++i) {
        if (first + i * pitch < width) body(runs[i], first + i * pitch);
      }
      if (Config::resident) break;
    }
  };
  constexpr bool kRereads = !Config::resident;
  if (Config::resident) for_each_run(true, [](const Run&, int) {});

  // The variance is taken about the mean, so a large mean cancels nothing.
  float mean = 0.0f, squares = 0.0f;
  if (args.center) {
    for_each_run(kRereads, [&](const Run& run, int) {
      AK_UNROLL for (int i = 0; i < kRun; ++i)
        mean += run[i];
    });
    mean = sum_row(mean, sums[0]) / float(args.width);
  }
  for_each_run(kRereads, [&](const Run& run, int) {
    AK_UNROLL for (int i = 0; i < kRun; ++i)
      squares = ak::fma(run[i] - mean, run[i] - mean, squares);
  });
  const float norm =
      ak::rsqrt(ak::fma(sum_row(squares, sums[1]), ak::reciprocal(float(args.width)), args.eps));

  const int64_t scale_row = row.offset(args.scale_strides);
  const int64_t shift_row = row.offset(args.shift_strides), out_row = row.offset(args.out_strides);
  const auto modulate = [&](auto type) {
    for_each_run(kRereads, [&](const Run& run, int column) {
      ak::Stored<decltype(type)::value, kRun> scale, shift;
      scale.read(args.scale, scale_row + column);
      shift.read(args.shift, shift_row + column);
      float values[kRun];
      AK_UNROLL for (int i = 0; i < kRun; ++i)
        values[i] = ak::fma((run[i] - mean) * norm, 1.0f + scale[i], shift[i]);
      Run::write(args.out, out_row + column, values);
    });
  };
  if (Config::dtype == ak::Dtype::float32 || args.scale_dtype == Config::dtype) {
    modulate(ak::Constant<Config::dtype>{});
  } else {
    modulate(ak::Constant<ak::Dtype::float32>{});
  }
}

}  // namespace kernels::adaln
