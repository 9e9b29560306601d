// The online softmax of the one or two queries that a lane has in a tile of Int8Mma.
//
// Each tile's weights are rounded to uint8 against that tile's own largest, so that no sink
// elsewhere can round them away. The sums so far are then carried into the new tile's unit:
// sum = sum * carry + tile. That is one multiply-add, with no separate rescaling and no branch.
//
// V's codes are unsigned, so a tile's product is an integer from 0 to 2^24. Its bits are also those
// of that many times the least subnormal float. The sums keep that scale, and need no conversion.
#pragma once

#include "blocks.h"

namespace ak::attention {

// The step of a tile's values.
struct ValueStep {
  float log2, inverse;
};

// Logits are in base 2, or with `Natural` in base e, where a mask's lowest float cannot overflow.
template <bool Natural>
struct Softmax {
  static constexpr float kToBase2 = Natural ? kLog2e : 1.0f, kFromBaseE = Natural ? 1.0f : kLog2e;
  static constexpr float kLog2Of255 = 7.99435343f;
  static constexpr int kRows = Int8Mma::kRuns;

  // Of the query that this lane owns.
  float peak = -kLargestFloat;  // the largest logit so far
  float level = 0;              // log2 of what one in the sums is worth, against the peak's weight
  float mass = 0;               // the sum of a channel of ones, at its true size
  float zero = 0;               // the sum of a channel of zeros

  // Of the tile in hand.
  float carries[kRows];
  float shares[2];  // the mass of one in the weights of each value step, if they give it

  // Scores have `Offset` added, and a group's logits are its scores times its step. As floats with
  // kRounder added, they need no conversion: one multiply-add gives each exponent.
  // With two value steps, the second group's weights take in their ratio.
  template <int Offset, int Groups, int ValueSteps>
  AK_DEVICE void weigh(const int (*scores)[Groups][kGroup], const float (&steps)[kRows][Groups],
                       const ValueStep (&values)[ValueSteps], Bytes16 (*weights)[Groups]) {
    static_assert(ValueSteps == 1 || (Groups == 2 && !Natural));
    const float log2_ratio = values[ValueSteps - 1].log2 - values[0].log2;
    const auto biased = [](int score) {
      return bit_cast<float>(score + int(kRounderBits - Offset));
    };
    float best[kRows][Groups], tops[kRows][Groups], top[kRows] = {};
    for_each<Groups>([&](int row, int g) {
      int score = scores[row][g][0];
      AK_UNROLL for (int i = 1; i < kGroup; ++i)
        score = max(score, scores[row][g][i]);
      best[row][g] = biased(score + 1);
      const float exact = best[row][g] - (kRounder + 1), step = steps[row][g];
      tops[row][g] = ValueSteps > 1 && g ? fma(exact, step, log2_ratio) : exact * step;
      top[row] = g ? max_or_nan(top[row], tops[row][g]) : tops[row][g];
    });
    const Units units = move_peak(top);
    move_level(units, values);
    for_each<Groups>([&](int row, int g) {
      // The addend is rounded by up to one slope, which the 1 in `best` allows for. The cap keeps
      // that small, and acts only where a score's own rounding is worth many times more.
      const float slope = min_number(steps[row][g] * kToBase2, 0.25f);
      const float addend = fma(-best[row][g], slope, units.exponent(row, tops[row][g]));
      weights[row][g] =
          round_group([&](int i) { return exp2(fma(biased(scores[row][g][i]), slope, addend)); });
    });
  }

  // For masks and edges. A key that takes no part has a logit of minus infinity.
  template <int Groups>
  AK_DEVICE void weigh(const float (&logits)[kRows][Groups][kGroup], const ValueStep (&values)[1],
                       Bytes16 (*weights)[Groups]) {
    const Units units = move_peak(logits);
    move_level(units, values);
    for_each<Groups>([&](int row, int g) {
      weights[row][g] =
          round_group([&](int i) { return exp2(units.exponent(row, logits[row][g][i])); });
    });
  }

  // Where each token's value has a step of its own, that goes into its weight before the rounding.
  // So a sink with a small value takes few of the 255 levels, and its mass is counted apart.
  template <int Groups>
  AK_DEVICE void weigh_apart(float (&logits)[kRows][Groups][kGroup], auto value_steps,
                             Bytes16 (*weights)[Groups]) {
    const Units units = move_peak(logits);
    float masses[kRows] = {}, heaviest[kRows] = {};
    AK_UNROLL for (int first = 0; first < Groups * kGroup; first += 4) {
      const Floats4 steps = value_steps(first / kGroup, first % kGroup);
      for_each<4>([&](int row, int i) {
        float& logit = logits[row][first / kGroup][first % kGroup + i];
        const float weight = exp2((logit - units.of[row]) * kToBase2);
        // A NaN step makes the mass negative, but only where its token has some weight.
        masses[row] = fma(weight, steps.value[i] == steps.value[i] ? 1 : -0x1p120f, masses[row]);
        logit = weight * max_number(abs(steps.value[i]), 0);
        heaviest[row] = max_number(heaviest[row], logit);
      });
      keep_order();
    }
    const float more = WeightMma::reduce_to_owner(masses, [](float a, float b) { return a + b; });
    // These floors keep the sums and the mass within range.
    const float so_far = max_number(fma_with_subnormals(zero, 0x1p94f, 0), mass * 0x1p-110f);
    const float least = fma(so_far, exp2(level - units.depth), fma(more, 0x1p-100f, kLeastStep));
    const auto larger = [](float a, float b) { return max_number(a, b); };
    const float step = larger(WeightMma::reduce_to_owner(heaviest, larger), least);
    const float inverse = 255 * reciprocal(step);
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      const float factor = WeightMma::from_owner(inverse, row);
      AK_UNROLL for (int g = 0; g < Groups; ++g)
        weights[row][g] = round_group([&](int i) { return logits[row][g][i] * factor; });
    }
    move_level(units, {ValueStep{log2(step), 0}});
    mass = more < 0 ? more * kInfinity * 0 : fma(more, inverse, mass);
  }

  // Follows each weighing, and can wait until the values' product is under way. The mass is that
  // of the rounded weights, so a constant V comes out exactly. `zero` is rounded just as the sums
  // are, so a channel of zeros does too. `start` is zero.
  template <int ValueSteps, int Groups>
  AK_DEVICE void count(const Bytes16 (*weights)[Groups], int start) {
    // With two steps, each group has half of the word.
    int sums[kRows] = {start};
    for_each<Groups>([&](int row, int g) {
      if (ValueSteps > 1) sums[row] <<= 16;
      AK_UNROLL for (const uint32_t word : weights[row][g].word)
        sums[row] = dot4_unsigned(word, 0x01010101u, sums[row]);
    });
    const int both = WeightMma::reduce_to_owner(sums, [](int a, int b) { return a + b; });
    const int first = ValueSteps > 1 ? both >> 16 : 0, last = ValueSteps > 1 ? both & 0xffff : both;
    zero = fma_with_subnormals(zero, WeightMma::owned(carries),
                               bit_cast<float>((first + last) * kValueZero));
    if constexpr (ValueSteps > 1) mass = fma(float(first), shares[0], mass);
    mass = fma(float(last), shares[ValueSteps - 1], mass);
  }

  // As a multiple of the peak's weight.
  AK_DEVICE float true_mass() const {
    return exp2(level + log2(mass * (1.0f / 255)));
  }

 private:
  // The logits whose weight is 255 in this tile, and log2 of the owned one's true weight.
  struct Units {
    float of[kRows], depth;

    AK_DEVICE float exponent(int row, float logit) const {
      return Natural ? fma(logit - of[row], kToBase2, kLog2Of255) : logit - of[row] + kLog2Of255;
    }
  };

  template <int Count>
  static AK_DEVICE void for_each(auto body) {
    AK_UNROLL for (int i = 0; i < kRows * Count; ++i)
      body(i / Count, i % Count);
  }

  // A query's NaN reaches every live logit, and the first of a group stands for them.
  template <int Groups>
  AK_DEVICE Units move_peak(const float (&logits)[kRows][Groups][kGroup]) {
    float top[kRows] = {};
    for_each<Groups>([&](int row, int g) {
      float rest = logits[row][g][1];
      AK_UNROLL for (int i = 2; i < kGroup; ++i)
        rest = max_number(rest, logits[row][g][i]);
      rest = max_or_nan(rest, logits[row][g][0]);
      top[row] = g ? max_or_nan(top[row], rest) : rest;
    });
    return move_peak(top);
  }

  AK_DEVICE Units move_peak(const float (&tops)[kRows]) {
    // Staying this near the peak keeps the sums finite. What lies further down has no weight.
    constexpr float kReach = 48 / kToBase2;
    const float before = peak;
    const float top =
        WeightMma::reduce_to_owner(tops, [](float a, float b) { return max_or_nan(a, b); });
    peak = max_number(peak, top);
    level = fma(before - peak, kToBase2, level);
    const float unit = max_or_nan(top, peak - kReach);
    Units units = {{}, (unit - peak) * kToBase2};
    AK_UNROLL for (int row = 0; row < kRows; ++row)
      units.of[row] = WeightMma::from_owner(unit, row);
    return units;
  }

  template <int ValueSteps>
  AK_DEVICE void move_level(const Units& units, const ValueStep (&values)[ValueSteps]) {
    const float next = units.depth + values[0].log2, carry = exp2(level - next);
    level = next;
    mass *= carry;
    AK_UNROLL for (int i = 0; i < ValueSteps; ++i)
      shares[i] = values[i].inverse;
    AK_UNROLL for (int row = 0; row < kRows; ++row)
      carries[row] = WeightMma::from_owner(carry, row);
  }

  static AK_DEVICE Bytes16 round_group(auto weight) {
    Bytes16 weights;
    AK_UNROLL for (int i = 0; i < kGroup; i += 4) {
      weights.word[i / 4] =
          round_to_bytes<false>(weight(i), weight(i + 1), weight(i + 2), weight(i + 3));
    }
    return weights;
  }
};

}  // namespace ak::attention
