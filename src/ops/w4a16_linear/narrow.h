// Brings fp32 rows into fp16's range. A block reads its row twice: for the peak, then to divide.
#pragma once

#include "args/narrow_rows.h"
#include "device/floats.h"
#include "device/wave.h"

namespace kernels::narrow_rows {

template <class Config>
AK_DEVICE void narrow(const Args& args) {
  constexpr int kWaves = Config::threads / ak::kWave, kPitch = 4 * Config::threads;
  auto& wave_peaks = ak::shared_memory<float[kWaves], Config>();
  const int64_t row = ak::block_x();
  const int first = 4 * ak::thread_x();
  const float* x = args.x + row * args.x_stride;
  const auto larger = [](float a, float b) { return ak::max_magnitude(a, b); };
  ak::await_previous_kernel();

  float peak = 0.0f;
  for (int column = first; column < args.k; column += kPitch) {
    const auto piece = ak::load<ak::Bytes16>(x + column);
    AK_UNROLL for (int i = 0; i < 4; ++i)
      peak = larger(peak, ak::abs(ak::bit_cast<float>(piece.word[i])));
  }
  peak = ak::reduce_lanes<ak::kWave>(peak, larger);
  if (ak::lane_index() == 0) wave_peaks[ak::thread_x() / ak::kWave] = peak;
  ak::sync_block();
  peak = ak::reduce_lanes<kWaves>(wave_peaks[ak::thread_x() % kWaves], larger);
  peak = ak::clamp(peak, 0x1p-126f, 0x1p126f);  // so that it and its reciprocal are normal
  if (first == 0) args.peaks[row] = peak;

  const float inverse = ak::reciprocal(peak);
  for (int column = first; column < args.k; column += kPitch) {
    const auto piece = ak::load<ak::Bytes16>(x + column);
    const auto scaled = [&](int i) { return ak::bit_cast<float>(piece.word[i]) * inverse; };
    ak::Words<2> halves;
    AK_UNROLL for (int i = 0; i < 2; ++i)
      halves.word[i] = ak::narrow<ak::Dtype::float16>(scaled(2 * i), scaled(2 * i + 1));
    ak::store(ak::advance(args.narrowed, 2 * (row * args.k + column)), halves);
  }
}

}  // namespace kernels::narrow_rows
