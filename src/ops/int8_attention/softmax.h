// The online softmax of one query, as one of its lanes sees it.
//
// Each tile's weights are rounded to uint8 against that tile's own largest logit, so that no sink
// elsewhere can round them away. The sums so far are then carried into the new tile's unit:
// sum = sum * carry + tile. That is one multiply-add, with no separate rescaling and no branch.
//
// V's codes are unsigned, so a tile's product is an integer from 0 to 2^24. Its bits are also those
// of that many times the least subnormal float. The sums keep that scale, and need no conversion.
#pragma once

#include "blocks.h"

namespace ak::attention {

// Logits are in base 2, or with `Natural` in base e, where a mask's lowest float cannot overflow.
template <bool Natural>
struct Softmax {
  static constexpr float kToBase2 = Natural ? kLog2e : 1.0f, kFromBaseE = Natural ? 1.0f : kLog2e;
  static constexpr float kLog2Of255 = 7.99435343f;

  float peak = -kLargestFloat;  // the largest logit so far
  float unit = -kLargestFloat;  // the logit whose weight is 255
  float total = 0;              // this lane's share of the weights
  float carry;

  // Scores have `Offset` added, and a group's logits are its scores times its step. As floats with
  // kRounder added, they need no conversion: one multiply-add gives each exponent.
  template <int Offset, int Groups>
  AK_DEVICE void weigh(const int (&scores)[Groups][kGroup], const float (&steps)[Groups],
                       Bytes16 (&weights)[Groups]) {
    const auto biased = [](int score) {
      return bit_cast<float>(score + int(kRounderBits - Offset));
    };
    float best[Groups], tops[Groups], top;
    AK_UNROLL for (int g = 0; g < Groups; ++g) {
      int score = scores[g][0];
      AK_UNROLL for (int i = 1; i < kGroup; ++i)
        score = max(score, scores[g][i]);
      best[g] = biased(score + 1);
      tops[g] = (best[g] - (kRounder + 1)) * steps[g];
      top = g ? max_or_nan(top, tops[g]) : tops[g];
    }
    move_unit(top);
    AK_UNROLL for (int g = 0; g < Groups; ++g) {
      // The addend is rounded by up to one slope, which the 1 in `best` allows for. The cap keeps
      // that small, and acts only where a score's own rounding is worth many times more.
      const float slope = min_number(steps[g] * kToBase2, 0.25f);
      const float addend = fma(-best[g], slope, exponent(tops[g]));
      weights[g] = round_group([&](int i) { return fma(biased(scores[g][i]), slope, addend); });
    }
    count(weights);
  }

  // For masks and edges. A key that takes no part has a logit of minus infinity.
  template <int Groups>
  AK_DEVICE void weigh(const float (&logits)[Groups][kGroup], Bytes16 (&weights)[Groups]) {
    // A NaN scale reaches every live logit of its group, and the first is live if any is.
    float top = -kInfinity;
    AK_UNROLL for (int g = 0; g < Groups; ++g) {
      float rest = logits[g][1];
      AK_UNROLL for (int i = 2; i < kGroup; ++i)
        rest = max_number(rest, logits[g][i]);
      top = max_or_nan(top, max_or_nan(rest, logits[g][0]));
    }
    move_unit(top);
    AK_UNROLL for (int g = 0; g < Groups; ++g)
      weights[g] = round_group([&](int i) { return exponent(logits[g][i]); });
    count(weights);
  }

  AK_DEVICE float whole_total() const {
    return WeightMma::reduce_token(total, [](float a, float b) { return a + b; });
  }

 private:
  AK_DEVICE void move_unit(float top) {
    // Staying this near the peak keeps the sums finite. What lies further down has no weight.
    constexpr float kReach = 48 / kToBase2;
    top = WeightMma::reduce_token(top, [](float a, float b) { return max_or_nan(a, b); });
    peak = max_number(peak, top);
    const float next = max_or_nan(top, peak - kReach);
    carry = exp2((unit - next) * kToBase2);
    unit = next;
  }

  AK_DEVICE float exponent(float logit) const { return fma(logit - unit, kToBase2, kLog2Of255); }

  static AK_DEVICE Bytes16 round_group(auto exponent_of) {
    Bytes16 weights;
    AK_UNROLL for (int word = 0; word < 4; ++word) {
      const auto weight = [&](int i) { return exp2(exponent_of(4 * word + i)); };
      weights.word[word] = round_to_bytes<false>(weight(0), weight(1), weight(2), weight(3));
    }
    return weights;
  }

  // The total is that of the rounded weights, so a constant V comes out exactly.
  template <int Groups>
  AK_DEVICE void count(const Bytes16 (&weights)[Groups]) {
    int tile_total = 0;
    AK_UNROLL for (int i = 0; i < 4 * Groups; ++i)
      tile_total = dot4_unsigned(weights[i / 4].word[i % 4], 0x01010101, tile_total);
    total = fma(total, carry, float(tile_total));
  }
};

// A lane's share of a wave's queries: the state that both main loops update.
template <int Width, int WaveQueries, int Blocks, bool Natural>
struct QueryState {
  static constexpr int kTiles = WaveQueries / Int8Mma::kTokens, kRows = kTiles * Int8Mma::kRuns;
  static constexpr int kGroups = Blocks * WeightMma::kGroups, kRuns = Width / Int8Mma::kChannels;
  using Scores = int[kRows][kGroups][kGroup];
  using Weights = Bytes16[kRows][kGroups];
  using KeyScales = float[kGroups];

  Softmax<Natural> softmax[kRows];
  float scales[kRows];
  float sums[kRows][kRuns][kRun] = {};

  // Positions within the wave's queries, the tile's keys and the head's channels.
  static AK_DEVICE int query(int row) {
    return row / Int8Mma::kRuns * Int8Mma::kTokens + Int8Mma::token(row % Int8Mma::kRuns);
  }
  static AK_DEVICE int first_key(int group) { return (group * kLanes + lane_of_query()) * kGroup; }
  static AK_DEVICE int channel(int run) {
    return run * Int8Mma::kChannels + Int8Mma::first_channel();
  }

  AK_DEVICE void load_scales(const float* wave_scales) {
    AK_UNROLL for (int row = 0; row < kRows; ++row)
      scales[row] = wave_scales[query(row)] * Softmax<Natural>::kFromBaseE;
  }

  template <int Offset, int Groups>
  AK_DEVICE void weigh_all(const int (&scores)[kRows][Groups][kGroup],
                           const float (&key_scales)[Groups], Bytes16 (&weights)[kRows][Groups]) {
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      float steps[Groups];
      AK_UNROLL for (int g = 0; g < Groups; ++g)
        steps[g] = scales[row] * key_scales[g];
      softmax[row].template weigh<Offset>(scores[row], steps, weights[row]);
    }
  }

  // `adjust(row, group, logits)` applies masks to a group's logits.
  template <int Offset, int Groups>
  AK_DEVICE void weigh_some(const int (&scores)[kRows][Groups][kGroup],
                            const float (&key_scales)[Groups], Bytes16 (&weights)[kRows][Groups],
                            auto adjust) {
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      float logits[Groups][kGroup];
      AK_UNROLL for (int g = 0; g < Groups; ++g) {
        find_logits<Offset>(row, scores[row][g], key_scales[g], logits[g]);
        adjust(row, g, logits[g]);
      }
      softmax[row].weigh(logits, weights[row]);
    }
  }

  template <int Offset>
  AK_DEVICE void find_logits(int row, const int (&scores)[kGroup], float key_scale,
                             float (&logits)[kGroup]) const {
    const float step = scales[row] * key_scale;
    AK_UNROLL for (int i = 0; i < kGroup; ++i)
      logits[i] = (Offset ? bit_cast<float>(scores[i]) - kRounder : float(scores[i])) * step;
  }

  AK_DEVICE void add(int row, int run, int i, int product) {
    float& sum = sums[row][run][i];
    sum = fma_with_subnormals(sum, softmax[row].carry, bit_cast<float>(product));
  }

  // The sum that stands for weights of this `total`, whose product with signed codes is `product`.
  static AK_DEVICE float sum_of(float product, float total) {
    return fma_with_subnormals(fma(total, kValueZero, product), 0x1p-149f, 0.0f);
  }

  // Calls `write(row, run, values)` with the finished means.
  AK_DEVICE void finish(const float* value_scales, auto write) const {
    // No float is as large as 2^149, so the scale is undone in two parts.
    constexpr float kRaise = 0x1p127f, kRaised = 0x1p-22f;
    float offsets[kRows], normalizers[kRows];
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      const float total = softmax[row].whole_total() * kRaised;
      offsets[row] = total * -kValueZero;
      normalizers[row] = total == 0 ? 0.0f : reciprocal(total);  // a query with no key gets zeros
    }
    AK_UNROLL for (int run = 0; run < kRuns; ++run) {
      float steps[kRun];
      unpack<Dtype::float32>(load<PackedRun<Dtype::float32>>(value_scales + channel(run)), steps);
      // A channel of zeros stays exactly zero, though its sums are rounded apart from the total.
      AK_UNROLL for (float& step : steps)
        step -= kLeastStep;
      AK_UNROLL for (int row = 0; row < kRows; ++row) {
        float values[kRun];
        AK_UNROLL for (int i = 0; i < kRun; ++i) {
          const float sum = fma_with_subnormals(sums[row][run][i], kRaise, offsets[row]);
          values[i] = sum * normalizers[row] * steps[i];
        }
        write(row, run, values);
      }
    }
  }
};

AK_DEVICE void drop_keys_from(int live, float (&logits)[kGroup]) {
  AK_UNROLL for (int i = 0; i < kGroup; ++i)
    logits[i] = i < live ? logits[i] : -kInfinity;
}

AK_DEVICE Bytes16 pack_halves(const float (&values)[kRun], Dtype dtype) {
  return dtype == Dtype::float16 ? pack<Dtype::float16>(values) : pack<Dtype::bfloat16>(values);
}

}  // namespace ak::attention
