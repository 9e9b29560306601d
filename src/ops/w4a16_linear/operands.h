// Where the operands of w4a16_gemm lie.
#pragma once

#include "args/w4a16_gemm.h"
#include "device/int4_group.h"
#include "device/prefetch.h"
#include "device/wave.h"

namespace kernels::w4a16_gemm {

// The group size is not compiled in: one multiplication finds a column's group.
class Groups {
 public:
  // Whole rows are -1, whose reciprocal as an unsigned number puts every column in group 0.
  AK_DEVICE explicit Groups(const Args& args)
      : reciprocal_(~0u / uint32_t(args.group_size) + 1), stride_((args.n + 7) / 8 * 16) {}

  AK_DEVICE uint32_t of(uint32_t column) const { return ak::multiply_high(column, reciprocal_); }

  // The offset in bytes of a group's row, in wscales and in wzeros.
  AK_DEVICE uint32_t row_of(uint32_t column) const {
    return of(column) * stride_;
  }

 private:
  uint32_t reciprocal_, stride_;
};

AK_DEVICE ak::Int4Format format_of(const Args& args) { return ak::Int4Format(args.signed_codes); }

// Channels past the last repeat it.
AK_DEVICE const void* codes_of(const Args& args, int channel) {
  return args.qweight + int64_t(ak::min(channel, args.n - 1)) * (args.k / 2);
}

// A channel's bias, or zero. It is converted only when used, so that nothing waits for the load.
class Bias {
 public:
  AK_DEVICE void load(const Args& args, int channel) {
    const int index = ak::min(channel, args.n - 1);
    if (!args.bias) return;
    if (args.bias_dtype == ak::Dtype::float32) {
      bits_ = static_cast<const uint32_t*>(args.bias)[index];
    } else {
      bits_ = static_cast<const uint16_t*>(args.bias)[index];
    }
  }

  AK_DEVICE float value(const Args& args) const {
    if (args.bias_dtype == ak::Dtype::float32) return ak::bit_cast<float>(bits_);
    return args.bias_dtype == ak::Dtype::float16 ? ak::widen<ak::Dtype::float16>(bits_, 0)
                                                 : ak::widen<ak::Dtype::bfloat16>(bits_, 0);
  }

 private:
  uint32_t bits_ = 0;
};

AK_DEVICE void* out_at(const Args& args, int token, int channel) {
  return ak::advance(args.out, 2 * (int64_t(token) * args.n + channel));
}

// For one thread of each block: its channel's bias, and the block's share of the first tokens.
AK_DEVICE void prefetch_small_operands(const Args& args, int channel, int tokens) {
  const int bias_bytes = args.bias_dtype == ak::Dtype::float32 ? 4 : 2;
  if (args.bias && channel < args.n) ak::prefetch(ak::advance(args.bias, channel * bias_bytes));
  if (ak::block_x() < ak::min(tokens, args.m)) {
    ak::prefetch_bytes(ak::advance(args.x, 2 * ak::block_x() * args.x_stride), 2 * args.k);
  }
}

}  // namespace kernels::w4a16_gemm
