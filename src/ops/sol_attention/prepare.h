// One pass over a block of Q, K or V: RMSNorm and RoPE, pooling, and quantizing, each if asked.
#pragma once

#include "common.h"
#include "ops/int8_attention/quantize_rows.h"

namespace kernels::sol_prepare {

using namespace ak::sol;

template <int Width>
struct BlockRows {
  float rows[kBlock][Width + 4];  // the padding spreads a wave's rows over the banks

  AK_DEVICE void write(const RowGroup<Width>& group) {
    group.for_each_run([&](int row, int run) {
      ak::store(place(row, run), ak::pack<ak::Dtype::float32>(group.values[row][run]));
    });
  }
  AK_DEVICE void read(RowGroup<Width>& group) {
    group.for_each_run([&](int row, int run) {
      ak::unpack<ak::Dtype::float32>(ak::load<ak::PackedRun<ak::Dtype::float32>>(place(row, run)),
                                     group.values[row][run]);
    });
  }

  // Lanes take a token's pairs, so that its matrices are read in whole lines.
  AK_DEVICE void apply_rope(const Args& args, int first_token, int live) {
    const int pairs = args.rope_width / 2, first = ak::wave_index() * kGroup;
    const auto* matrices =
        reinterpret_cast<const Floats4*>(args.rope) + int64_t(first_token) * pairs;
    AK_NO_UNROLL for (int pair = ak::lane_index(); pair < pairs; pair += ak::kWave) {
      const int low = args.split_half ? pair : 2 * pair, high = low + (args.split_half ? pairs : 1);
      Floats4 f[kGroup];
      AK_UNROLL for (int i = 0; i < kGroup; ++i)
        f[i] = matrices[ak::min(first + i, live - 1) * pairs + pair];
      AK_UNROLL for (int i = 0; i < kGroup; ++i) {
        float* row = rows[first + i];
        const float a = row[low], b = row[high];
        row[low] = ak::fma(f[i].value[0], a, f[i].value[1] * b);
        row[high] = ak::fma(f[i].value[2], a, f[i].value[3] * b);
      }
    }
  }

  AK_DEVICE void pool(const Args& args, int64_t block, int live) const {
    const int channel = ak::thread_x();
    if (channel >= Width) return;
    float sum = 0, largest = 0;
    AK_UNROLL for (const auto& row : rows) {
      sum += row[channel];
      largest = ak::max_magnitude(largest, ak::abs(row[channel]));
    }
    args.means[block * Width + channel] = sum / float(live);
    if (args.maxima) args.maxima[block * Width + channel] = largest;
  }

 private:
  AK_DEVICE float* place(int row, int run) {
    return rows[ak::wave_index() * kGroup + RowGroup<Width>::token(row)] +
           RowGroup<Width>::channel(run);
  }
};

template <int Width>
AK_DEVICE void normalize(RowGroup<Width>& group, const Args& args, int live) {
  float factors[2] = {};
  group.for_each_run([&](int row, int run) {
    AK_UNROLL for (const float value : group.values[row][run])
      factors[row] = ak::fma(value, value, factors[row]);
  });
  AK_UNROLL for (int row = 0; row < 2; ++row) {
    const float mean_square = ak::fma(ak::sum_lanes<4>(factors[row]), 1.0f / Width, args.norm_eps);
    factors[row] = group.token(row) < live ? ak::rsqrt(mean_square) : 0.0f;
  }
  group.for_each_run([&](int row, int run) {
    AK_UNROLL for (float& value : group.values[row][run])
      value *= factors[row];
  });
  typename RowGroup<Width>::Terms weight(nullptr);
  ak::with_dtype(args.norm_dtype,
                 [&](auto type) { weight.template read<type.value>(args.norm_weight); });
  group.multiply(weight);
}

template <class Config>
AK_DEVICE void prepare(const Args& args) {
  constexpr int kWidth = Config::head_dim;
  auto& shared = ak::shared_memory<BlockRows<kWidth>, Config>();
  // Heads vary fastest: they are neighbours in memory, and share their RoPE matrices.
  const uint32_t all_heads = args.batch * args.heads, head = ak::block_x() % all_heads;
  const int own_block = ak::block_x() / all_heads, block = args.first_block + own_block;
  const int64_t stored_block = int64_t(head) * args.head_blocks + block;
  const HeadRows rows(args.x, head, args.heads, args.batch_stride, args.head_stride,
                      args.token_stride, kWidth);
  ak::await_previous_kernel();

  const int live = live_tokens(args.block_len, block, args.first_block * kBlock + args.tokens);
  const int first = ak::wave_index() * kGroup;
  RowGroup<kWidth> group;
  group.template load_rows<true>(rows, args.dtype, own_block * kBlock + first,
                                 own_block * kBlock + live);
  if constexpr (Config::roped) {
    normalize(group, args, live - first);
    shared.write(group);
    ak::sync_wave();
    shared.apply_rope(args, block * kBlock, live);
    ak::sync_wave();
    shared.read(group);
  } else if (args.means) {
    shared.write(group);
  }
  if (args.means) {
    ak::sync_block();
    shared.pool(args, stored_block, live);
  }
  if (!args.codes) return;

  const int64_t stored_group = stored_block * kBlockGroups + ak::wave_index();
  if (args.centre)
    group.subtract(typename RowGroup<kWidth>::Terms(args.centre + int64_t(head) * kWidth),
                   live - first);
  group.rotate();
  if (args.centre) {
    group.store_keys(args.codes, args.scales, stored_group);
  } else {
    group.store_queries(args.codes, args.scales, stored_group, args.scale);
  }
}

}  // namespace kernels::sol_prepare
