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
  constexpr ak::Dtype T = Config::dtype;
  auto& sums = ak::shared_memory<float[2][Config::threads / ak::kWave], Config>();
  const ak::RowIndex row(ak::block_x() * ak::block_height() + ak::thread_y(), args.sizes);
  // Spare rows stay for the barriers, but find nothing to read or write.
  const int width = row.exists() ? args.width : 0, pitch = ak::block_width() * kRun;
  const int own = ak::thread_x() * kRun, term_bytes = args.scale_dtype == T ? ak::kBytesOf<T> : 4;
  const void* x = ak::advance(args.x, row.offset(args.x_strides) * ak::kBytesOf<T>);
  const void* scale = ak::advance(args.scale, row.offset(args.scale_strides) * term_bytes);
  const void* shift = ak::advance(args.shift, row.offset(args.shift_strides) * term_bytes);
  // With few rows nothing else would hide the wait for these.
  if (ak::block_x() == 0 && own < width) {
    ak::prefetch(ak::advance(scale, own * term_bytes));
    ak::prefetch(ak::advance(shift, own * term_bytes));
  }
  const float count = float(args.width), inverse = ak::reciprocal(count);
  ak::await_previous_kernel();

  ak::Stored<T, kRun> runs[kRuns];
  const auto for_each_step = [&](bool read, auto body) {
    AK_NO_UNROLL for (int first = own; first < width; first += kRuns * pitch) {
      AK_UNROLL for (int i = 0; i < kRuns; ++i) {
        if (read && first + i * pitch < width) runs[i].read(x, first + i * pitch);
      }
      body(first);
      if (Config::resident) break;
    }
  };
  const auto for_each_value = [&](auto body) {
    for_each_step(!Config::resident, [&](int first) {
      AK_UNROLL for (int i = 0; i < kRuns; ++i) {
        if (first + i * pitch >= width) continue;
        AK_UNROLL for (int j = 0; j < kRun; ++j)
          body(runs[i][j]);
      }
    });
  };
  if (Config::resident) for_each_step(true, [](int) {});

  // The variance is taken about the mean, so a large mean cancels nothing.
  float mean = 0.0f, squares = 0.0f;
  if (args.center) {
    for_each_value([&](float value) { mean += value; });
    // One correction makes the quotient exact where it can be, as for a constant row.
    const float sum = sum_row(mean, sums[0]), estimate = sum * inverse;
    mean = ak::fma(ak::fma(-estimate, count, sum), inverse, estimate);
  }
  for_each_value([&](float value) { squares = ak::fma(value - mean, value - mean, squares); });
  const float norm = ak::rsqrt(ak::fma(sum_row(squares, sums[1]), inverse, args.eps));

  void* out = ak::advance(args.out, row.offset(args.out_strides) * ak::kBytesOf<T>);
  const auto modulate = [&](auto type) {
    // A load cannot pass a store, so as many runs as registers allow are read together.
    constexpr int kBatch = kRun == 1 ? kRuns : 1;
    for_each_step(!Config::resident, [&](int first) {
      AK_UNROLL for (int batch = 0; batch < kRuns; batch += kBatch) {
        if (first + batch * pitch >= width) break;
        ak::Stored<decltype(type)::value, kRun> scales[kBatch], shifts[kBatch];
        AK_UNROLL for (int i = 0; i < kBatch; ++i) {
          const int column = ak::min(first + (batch + i) * pitch, width - kRun);
          scales[i].read(scale, column);
          shifts[i].read(shift, column);
        }
        AK_UNROLL for (int i = 0; i < kBatch; ++i) {
          const int column = first + (batch + i) * pitch;
          float values[kRun];
          AK_UNROLL for (int j = 0; j < kRun; ++j)
            values[j] =
                ak::fma((runs[batch + i][j] - mean) * norm, 1.0f + scales[i][j], shifts[i][j]);
          if (column < width) ak::Stored<T, kRun>::write(out, column, values);
        }
      }
    });
  };
  if (T == ak::Dtype::float32 || args.scale_dtype == T) {
    modulate(ak::Constant<T>{});
  } else {
    modulate(ak::Constant<ak::Dtype::float32>{});
  }
}

}  // namespace kernels::adaln
