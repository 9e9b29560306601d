// Gives a product of narrowed rows its size back, and adds the bias.
#pragma once

#include "args/widen_rows.h"
#include "device/floats.h"
#include "device/wave.h"

namespace kernels::widen_rows {

template <class Config>
AK_DEVICE void widen(const Args& args) {
  const uint32_t blocks_per_row = ak::ceil_div(args.n, Config::columns);
  const int64_t row = ak::block_x() / blocks_per_row;
  const int first = ak::block_x() % blocks_per_row * Config::columns + ak::thread_x();
  ak::await_previous_kernel();

  const float peak = args.peaks[row];
  AK_UNROLL for (int step = 0; step < Config::columns; step += Config::threads) {
    const int column = first + step;
    if (column >= args.n) return;
    const int64_t at = row * args.n + column;
    const float bias = args.bias ? ak::load_float(args.bias, column, args.bias_dtype) : 0.0f;
    args.out[at] = ak::fma(ak::load_float<ak::Dtype::float16>(args.product, at), peak, bias);
  }
}

}  // namespace kernels::widen_rows
