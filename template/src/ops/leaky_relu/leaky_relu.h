// One source for every target. Args and Config are generated from op.toml.
#pragma once

#include "args/leaky_relu.h"
#include "device/floats.h"
#include "device/wave.h"

namespace kernels::leaky_relu {

template <class Config>
AK_DEVICE void leaky_relu(const Args& args) {
  const int64_t first =
      int64_t(ak::block_x()) * Config::threads * Config::per_thread + ak::thread_x();
  // All loads come before the first store, so that they are in flight together.
  float values[Config::per_thread];
  AK_UNROLL
  for (int i = 0; i < Config::per_thread; ++i) {
    const int64_t index = first + i * Config::threads;
    values[i] = index < args.count ? ak::load_float<Config::dtype>(args.x, index) : 0.0f;
  }
  AK_UNROLL
  for (int i = 0; i < Config::per_thread; ++i) {
    const int64_t index = first + i * Config::threads;
    const float result = values[i] > 0.0f ? values[i] : args.slope * values[i];
    if (index < args.count) ak::store_float<Config::dtype>(args.out, index, result);
  }
}

}  // namespace kernels::leaky_relu
