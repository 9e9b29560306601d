// Widens int4 codes to e4m3 for wgmma, which has no int4, and lays their scales out for it.
//
// The e4m3 numbers whose bits are 0 to 15 are that many times 2^-9, so a code's magnitude is its
// own encoding. Both operands leave K in the same shuffled order, which a sum does not mind.
#pragma once

#include "args/svdquant_expand.h"
#include "common.h"
#include "device/mma_layout.h"

namespace kernels::svdquant_expand {

// Takes the low nibble of each byte.
AK_DEVICE uint32_t to_e4m3(uint32_t bytes, uint32_t sign_bits) {
  const uint32_t signs = bytes & sign_bits, ones = signs >> 3;
  return ((bytes & 0x0f0f0f0fu) ^ ones * 15) + ones + signs * 16;
}

// 16-bit scales become a matrix operand, [groups / 8, rows, 8] with zeros past the last group. Each
// 32 rows are in the order in which a wave's accumulators hold channels.
AK_DEVICE void copy_scale_run(const Args& args, uint32_t index) {
  const uint32_t run = index / args.rows, row = index % args.rows;
  const int groups = args.k / svdquant::kGroup - int(run) * ak::kRun;
  if (groups <= 0) return;
  const auto* first = static_cast<const uint16_t*>(args.scales) + run * ak::kRun * args.rows + row;
  ak::Bytes16 scales = {};
  AK_UNROLL for (int g = 0; g < ak::kRun; ++g) {
    if (g < groups) scales.word[g / 2] |= uint32_t(first[g * args.rows]) << g % 2 * 16;
  }
  const int64_t place = int64_t(run) * ((args.rows + 31) / 32 * 32) + row / 32 * 32 +
                        ak::MmaSyncLayout::row_of_channel(row % 32);
  ak::store(ak::advance(args.wide_scales, 16 * place), scales);
}

// A thread takes one scale or run of them, and a group's worth of codes in four parts that its
// block reads in step.
template <class Config>
AK_DEVICE void expand(const Args& args) {
  const ak::ChainLink link(args.independent);
  const uint32_t count = args.rows * uint32_t(args.k / svdquant::kGroup);
  const uint32_t first = ak::block_x() * Config::threads, index = first + ak::thread_x();
  const uint32_t sign_bits = args.is_unsigned ? 0 : 0x08080808u;
  const auto part = [&](int i) {
    return 4 * int64_t(first) + i * Config::threads + ak::thread_x();
  };

  ak::Words<2> codes[4];
  AK_UNROLL for (int i = 0; i < 4; ++i) {
    if (part(i) < 4 * int64_t(count)) codes[i] = ak::load<ak::Words<2>>(args.codes + 8 * part(i));
  }
  if (args.dtype != ak::Dtype::float32) {
    copy_scale_run(args, index);
  } else if (index < count) {
    const int64_t padded_rows = (args.rows + 3) / 4 * 4;
    args.wide_scales[index / args.rows * padded_rows + index % args.rows] =
        512.0f * ak::load_float<ak::Dtype::float32>(args.scales, index);
  }
  AK_UNROLL for (int i = 0; i < 4; ++i) {
    if (part(i) >= 4 * int64_t(count)) break;
    ak::Bytes16 wide;
    AK_UNROLL for (int w = 0; w < 4; ++w)
      wide.word[w] = to_e4m3(codes[i].word[w / 2] >> w % 2 * 4, sign_bits);
    ak::store(args.wide_codes + 16 * part(i), wide);
  }
}

}  // namespace kernels::svdquant_expand
