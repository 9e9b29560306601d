// The steps that the quantizers share.
#pragma once

#include "args/svdquant_quantize.h"
#include "common.h"
#include "device/swizzled_tile.h"
#include "device/wave.h"

namespace kernels::svdquant_quantize {

using svdquant::kGroup;

// `Lanes` neighbouring lanes share a row's group. `read(run)` gives a lane's packed elements, and
// `multipliers` are those of its part. All lanes of the wave take part. With `Keeps` the values
// stay in registers between finding the scale and rounding; otherwise they are read twice.
template <ak::Dtype T, int Lanes, bool Keeps>
AK_DEVICE void quantize_group(const Args& args, int row, int group, const float* multipliers,
                              auto read) {
  struct Values {
    float of[ak::kRun];
  };
  const auto smoothed = [&](int run) {
    Values values;
    ak::unpack<T>(read(run), values.of);
    AK_UNROLL for (int i = 0; i < ak::kRun; ++i) {
      values.of[i] = (values.of[i] + args.shift) * multipliers[run * ak::kRun + i];
    }
    return values;
  };
  constexpr int kRuns = kGroup / ak::kRun / Lanes, kUnroll = Keeps ? kRuns : 1;
  Values kept[kUnroll];
  float peak = 0.0f;
#pragma unroll kUnroll
  for (int run = 0; run < kRuns; ++run) {
    kept[run % kUnroll] = smoothed(run);
    AK_UNROLL for (float value : kept[run % kUnroll].of)
      peak = ak::max_magnitude(peak, ak::abs(value));
  }
  peak = ak::reduce_lanes<Lanes>(peak, [](float a, float b) { return ak::max_magnitude(a, b); });

  if (row >= args.padded_rows) return;
  const uint32_t part = ak::lane_index() % Lanes;
  peak = row < args.rows ? ak::max_magnitude(peak, 1e-10f) : 0.0f;
  float scale = args.act_unsigned ? ak::divide_by<15>(peak) : ak::divide_by<7>(peak);
  ak::with_dtype(args.scales_dtype, [&](auto type) {
    constexpr ak::Dtype S = decltype(type)::value;
    scale = ak::rounded<S>(scale);
    if (part == 0) ak::store_float<S>(args.scales, int64_t(group) * args.padded_rows + row, scale);
  });

  // Codes are summed as offset binary, since their float bits differ from it by a constant.
  const float multiplier = scale > 0.0f ? ak::reciprocal(scale) : 0.0f;
  const float zero = ak::kRounder + (args.act_unsigned ? 0.0f : 8.0f);
  const float lowest = ak::kRounder + (args.act_unsigned ? 0.0f : 1.0f),
              highest = ak::kRounder + 15.0f;
  ak::Words<kRuns> packed;
  AK_UNROLL for (int run = 0; run < kRuns; ++run) {
    const Values values = Keeps ? kept[run % kUnroll] : smoothed(run);
    uint32_t word = ak::kRounderBits * -0x11111111u;
    AK_UNROLL for (int i = 0; i < ak::kRun; ++i) {
      const float code = ak::clamp(ak::fma(values.of[i], multiplier, zero), lowest, highest);
      word += ak::bit_cast<uint32_t>(code) << 4 * i;
    }
    packed.word[run] = row < args.rows ? word ^ (args.act_unsigned ? 0 : 0x88888888u) : 0;
  }
  const int64_t index = int64_t(row) * (args.k / kGroup) + group;
  ak::store(args.codes + index * (kGroup / 2) + part * sizeof(packed), packed);
}

// Two lanes quantize the 16-bit row at a `place` of a staged group. `factors` is the lane's two of
// the smoothing vector, and `multipliers` is the wave's own room for 64 floats.
template <ak::Dtype T, bool Keeps>
AK_DEVICE void quantize_staged_row(const Args& args, ak::SwizzledTile<128> x, uint32_t place,
                                   int row, int group, uint32_t factors, float* multipliers) {
  const uint32_t lane = ak::lane_index(), first_run = lane % 2 * 4;
  ak::sync_wave();
  AK_UNROLL for (int half = 0; half < 2; ++half)
    multipliers[2 * lane + half] = svdquant::smoothing_multiplier(ak::widen<T>(factors, half));
  ak::sync_wave();
  quantize_group<T, 2, Keeps>(args, row, group, multipliers + first_run * ak::kRun, [&](int run) {
    return ak::load_shared(x.at(place, first_run + run));
  });
  ak::sync_wave();
}

// Steps through what a block stages. A group is multiplied and quantized from one stage, or with
// lora_x from two. The blocks of a row's rank tiles take turns at quantizing.
class GroupWalk {
 public:
  int group, own;  // `own` is the next group to quantize
  bool multiplies;

  AK_DEVICE GroupWalk(const Args& args, int first, int end)
      : group(first),
        own(args.codes ? first + ak::block_y() : end),
        multiplies(args.rank > 0),
        args_(args),
        end_(end) {}

  AK_DEVICE bool done() const { return group >= end_; }
  AK_DEVICE bool quantizes() const { return group == own && !(multiplies && args_.lora_x); }

  AK_DEVICE void next() {
    const bool stays = group == own && !quantizes();
    own += quantizes() ? ak::grid_size(1) : 0;
    multiplies = args_.rank > 0 && !stays;
    group += !stays;
  }

 private:
  const Args& args_;
  const int end_;
};

// `add_up(total)` adds the parts of a row's eight ranks, in a fixed order. Padding rows are zeros.
AK_DEVICE void write_low_rank_run(const Args& args, int row, int rank, auto add_up) {
  if (row >= args.padded_rows || rank >= args.rank) return;
  float total[ak::kRun] = {};
  if (row < args.rows) add_up(total);
  if (args.terms) {
    svdquant::store_low_rank_run(args.lora_act, svdquant::Side::tokens, args.terms, args.rank, row,
                                 rank, total);
  } else {
    void* out = ak::advance(args.lora_act, 4 * (int64_t(row) * args.rank + rank));
    ak::store_run(out, ak::pack<ak::Dtype::float32>(total), args.rank - rank);
  }
}

}  // namespace kernels::svdquant_quantize
