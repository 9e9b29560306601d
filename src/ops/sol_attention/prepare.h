// One pass over a block of Q, K or V: RMSNorm and RoPE, pooling, and quantizing, each if asked.
#pragma once

#include "common.h"
#include "ops/int8_attention/quantizers.h"

namespace kernels::sol_prepare {

using namespace ak::sol;

template <int Width>
struct BlockRows {
  float rows[kBlock][Width + 4];  // the padding spreads rows over the banks, and holds the counts

  AK_DEVICE void write(const RowGroup<Width>& group) {
    AK_UNROLL for (int run = 0; run < group.kRuns; ++run)
      own()[group.place(run)] = ak::pack<ak::Dtype::float32>(group.values[run]);
    const int count = group.live_count(), wave = ak::wave_index();
    if (ak::lane_index() == 0) rows[wave][Width] = count;
  }
  AK_DEVICE void read(RowGroup<Width>& group) {
    AK_UNROLL for (int run = 0; run < group.kRuns; ++run)
      ak::unpack<ak::Dtype::float32>(own()[group.place(run)], group.values[run]);
  }

  // Lanes take a token's pairs, so that its matrices are read in whole lines.
  AK_DEVICE void apply_rope(const Args& args, int first_token, int present) {
    const int pairs = args.rope_width / 2, first = ak::wave_index() * kGroup;
    const auto* matrices =
        reinterpret_cast<const Floats4*>(args.rope) + int64_t(first_token) * pairs;
    AK_NO_UNROLL for (int pair = ak::lane_index(); pair < pairs; pair += ak::kWave) {
      const int low = args.split_half ? pair : 2 * pair, high = low + (args.split_half ? pairs : 1);
      Floats4 f[kGroup];
      AK_UNROLL for (int i = 0; i < kGroup; ++i)
        f[i] = matrices[ak::min(first + i, present - 1) * pairs + pair];
      AK_UNROLL for (int i = 0; i < kGroup; ++i) {
        float* row = rows[first + i];
        const float a = row[low], b = row[high];
        row[low] = ak::fma(f[i].value[0], a, f[i].value[1] * b);
        row[high] = ak::fma(f[i].value[2], a, f[i].value[3] * b);
      }
    }
  }

  AK_DEVICE void pool(const Args& args, int64_t block) const {
    const int channel = ak::thread_x();
    if (channel >= Width) return;
    float sum = 0, largest = 0;
    AK_UNROLL for (const auto& row : rows) {
      sum += row[channel];
      largest = ak::max_magnitude(largest, ak::abs(row[channel]));
    }
    // One query's NaN must not reach its neighbours through their route and tail.
    if (args.role == Role::query_rows && !(largest < ak::kInfinity)) {
      sum = 0;
      AK_NO_UNROLL for (const auto& row : rows)
        sum += ak::abs(row[channel]) < ak::kInfinity ? row[channel] : 0;
    }
    const float count = rows[0][Width] + rows[1][Width] + rows[2][Width] + rows[3][Width];
    args.means[block * Width + channel] = sum / ak::max_number(count, 1);
    if (args.maxima) args.maxima[block * Width + channel] = largest;
    if (args.counts && channel == 0) args.counts[block] = count;
  }

 private:
  AK_DEVICE auto* own() {
    float* row = rows[ak::thread_x() / 2] + RowGroup<Width>::channel();
    return reinterpret_cast<ak::PackedRun<ak::Dtype::float32>*>(row);
  }
};

template <int Width>
AK_DEVICE void normalize(RowGroup<Width>& group, const Args& args) {
  float squares = 0;
  AK_UNROLL for (int i = 0; i < group.kCount; ++i)
    squares = ak::fma(group.at(i), group.at(i), squares);
  const float mean_square = ak::fma(ak::sum_lanes<2>(squares), 1.0f / Width, args.norm_eps);
  const float factor = group.live ? ak::rsqrt(mean_square) : 0.0f;
  ak::with_dtype(args.norm_dtype, [&](auto type) {
    group.template apply<type.value>([&](float x, float weight) { return x * factor * weight; },
                                     args.norm_weight);
  });
}

// Shrinks the channels whose scales stand far above the geometric mean, so that they do not set
// the step of the others. `undoing` gets the inverse factors, if it is given.
template <int Width>
AK_DEVICE void level_channels(RowGroup<Width>& group, const float* scales, float* factors,
                              float* undoing) {
  constexpr float kUnused = 2e-8f;
  float logs = 0, count = 0;
  AK_UNROLL for (int first = 0; first < Width; first += ak::kWave) {
    const float scale = scales[first + ak::lane_index()];
    if (scale > kUnused && scale < ak::kInfinity) logs += ak::log2(scale), ++count;
  }
  const float share =
      ak::exp2(-ak::sum_lanes<ak::kWave>(logs) * ak::reciprocal(ak::sum_lanes<ak::kWave>(count)));
  if (const uint32_t channel = ak::thread_x(); channel < Width) {
    const float ratio = scales[channel] * share;
    const float excess = ratio > 2.5f && ratio < ak::kInfinity ? ratio * (1 / 1.5f) : 1.0f;
    factors[channel] = ak::reciprocal(excess);
    if (undoing) undoing[channel] = excess;
  }
  ak::sync_block();
  group.multiply(factors);
}

template <class Config>
AK_DEVICE void prepare(const Args& args) {
  constexpr int kWidth = Config::head_dim;
  struct Shared {
    union {
      BlockRows<kWidth> floats;
      ValueQuantizer<kWidth, 1> values;
    };
    float factors[kWidth];
  };
  auto& shared = ak::shared_memory<Shared, Config>();
  // Heads vary fastest: they are neighbours in memory, and share their RoPE matrices.
  const uint32_t all_heads = args.batch * args.heads, head = ak::block_x() % all_heads;
  const uint32_t batch = head / args.heads;
  const int own_block = ak::block_x() / all_heads, block = args.first_block + own_block;
  const int64_t stored = int64_t(head) * args.head_blocks + block;
  const HeadRows rows(args.x, {args.batch_stride, args.head_stride, args.token_stride}, batch,
                      head % args.heads, own_block * kBlock, kWidth, args.dtype);
  ak::await_previous_kernel();

  const int present = ak::min(kBlock - args.skipped, args.tokens - own_block * kBlock);
  const int live = args.block_len ? ak::min(present, ak::max(1, args.block_len[block])) : present;
  const float* bias = args.key_bias + batch * args.key_bias_stride + block * kBlock;
  const int first = ak::wave_index() * kGroup;
  typename RowGroup<kWidth>::Fetch fetch;
  fetch.start(rows, first, [&](int token) {
    return token < live && !(args.key_bias && bias[token] == -ak::kInfinity);
  });
  RowGroup<kWidth> group(rows, first, fetch);
  if constexpr (Config::roped) {
    normalize(group, args);
    shared.floats.write(group);
    ak::sync_wave();
    shared.floats.apply_rope(args, block * kBlock, live);
    ak::sync_wave();
    shared.floats.read(group);
  } else if (args.means) {
    shared.floats.write(group);
  }
  if (args.means) {
    ak::sync_block();
    shared.floats.pool(args, stored);
  }
  if (!args.codes) return;

  auto* blocks = static_cast<KeyBlock<kWidth>*>(args.codes) + stored;
  const int64_t channels = int64_t(head) * kWidth;
  if (args.role == Role::query_rows) {
    quantize_queries(group, static_cast<int8_t*>(args.codes) + stored * (kBlock * kWidth),
                     args.scales + stored * kBlock, first, args.scale);
  } else if (args.role == Role::key_rows) {
    group.apply([](float x, float centre) { return x - centre; }, args.centre + channels);
    quantize_keys(group, *blocks, first, {true, nullptr});
  } else if constexpr (!Config::roped) {
    level_channels(group, args.v_scales + channels, shared.factors,
                   block ? nullptr : args.v_factors + channels);
    shared.values.quantize(group, blocks, Sight::all);
  }
}

}  // namespace kernels::sol_prepare
