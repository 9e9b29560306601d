// Finds how a KV head is conditioned, from 32 of its tokens. No choice here changes the exact
// result. Every thread block of the head finds the same, which is sooner than a launch for it.
//
// The sample may hold tokens that some query does not see, and they must not spoil its result.
// So the factors are then bounded, and where the centre is poor the keys get their low bytes.
#pragma once

#include "device/counting.h"
#include "recipe.h"

namespace ak::attention {

constexpr int kSamples = 32;

// Tokens at equal distances, from the first to near the last.
struct Sample {
  int spacing;
  uint32_t used;  // a bit for each

  AK_DEVICE explicit Sample(int tokens)
      : spacing(max(1, (tokens - 1) / (kSamples - 1))), used(ballot(int(lane_index()) < tokens)) {}
};

// Of one channel, without its two extremes, which may be a sink's. The energy is the square of the
// mean distance from the centre, and the share is of the samples that counted.
struct Measure {
  float centre, energy, share;

  // Every four samples come from the next of `heads` heads. `meanwhile()` follows their loads.
  static AK_DEVICE Measure of(const HeadRows& rows, const Sample& sample, int channel, bool centred,
                             int heads, int64_t head_bytes, auto meanwhile) {
    constexpr float kAbsent = kInfinity, kLargest = 1e15f;
    const uint32_t used = channel < rows.head_dim ? sample.used : 0;
    uint32_t bits[kSamples];
    with_dtype(rows.dtype, [&](auto type) {
      const void* next = advance(rows.first, channel * kBytesOf<type.value>);
      int head = 0;
      AK_UNROLL for (int s = 0; s < kSamples; ++s) {
        constexpr uint32_t kNan = type.value == Dtype::float32 ? ~0u : 0xffff;
        bits[s] = used >> s & 1 ? load_bits<type.value>(next, 0) : kNan;
        next = advance(next, sample.spacing * rows.token_bytes);
        if (s % 4 < 3) continue;
        const int turn = ++head == heads ? 1 - heads : 1;
        head = head == heads ? 0 : head;
        next = advance(next, turn * head_bytes);
      }
    });
    meanwhile();
    float x[kSamples];
    AK_UNROLL for (int s = 0; s < kSamples; ++s) {
      const float wide = bit_cast<float>(bits[s] << 32 - 8 * rows.element_bytes());
      x[s] = rows.dtype == Dtype::float16 ? from_bits<Dtype::float16>(bits[s]) : wide;
    }
    float sum = 0, count = 0, least = kAbsent, largest = -kAbsent;
    AK_UNROLL for (int s = 0; s < kSamples; ++s) {
      if (abs(x[s]) < kLargest) {
        sum += x[s], ++count;
        least = min_number(least, x[s]), largest = max_number(largest, x[s]);
      }
    }
    const bool trimmed = count >= 8;
    const float weight = reciprocal(trimmed ? count - 2 : max_number(count, 1));
    const float centre = centred ? (trimmed ? sum - (least + largest) : sum) * weight : 0;
    float distance = 0;
    AK_UNROLL for (int s = 0; s < kSamples; ++s) {
      if (abs(x[s]) < kLargest) distance += abs(x[s] - centre);
    }
    if (trimmed) distance -= abs(least - centre) + abs(largest - centre);
    return {centre, distance * weight * (distance * weight), count * (1.0f / kSamples)};
  }

  // How far the channel stands out. Few samples may do so by chance.
  AK_DEVICE float excess(float usual) const {
    return usual > 1e-30f ? max_number(energy * reciprocal(usual) * share, 1) : 1;
  }
};

// A head's codes are those of value * factor + offset. Thread c works out channel c's.
template <int Width>
struct alignas(16) Conditioning {
  float factors[Width], offsets[Width];
  Measure measures[2][Width];  // of K or V, and of Q

  // Q and K share each outlier. Returns the queries' factor.
  AK_DEVICE float balance(int head_dim) {
    const auto excess = [&](const Measure* of) {
      return of[thread_x()].excess(total([&](int c) { return of[c].energy; }) *
                                   reciprocal(head_dim));
    };
    const float root = rsqrt(excess(measures[0]) * reciprocal(excess(measures[1])));
    const float own = rsqrt(root), factor = factors[thread_x()] = own * root;
    offsets[thread_x()] = -measures[0][thread_x()].centre * factor;
    return own;
  }

  // For calls that hide some keys, by the whole block after `balance`. Returns the coarsest step
  // that a key may have without its low byte.
  AK_DEVICE float guard(const HeadRows& keys, bool any_keys, bool masked, bool sight_varies,
                        float scale) {
    // A logit's error goes with a key's step times a query's length.
    const float query_square =
        total([&](int c) { return measures[1][c].energy * reciprocal(factors[c] * factors[c]); });
    const float coarsest = (masked ? 0.018f : 0.024f) * reciprocal(abs(scale)) *
                           rsqrt(query_square * (1.0f / (12 * kRotated<Width>)));
    // A centre that two bytes could not make up for gives way to one that every query shares.
    const float centre_square = total([&](int c) { return offsets[c] * offsets[c]; });
    const bool risky = sight_varies && centre_square > 6e6f * coarsest * coarsest;
    sync_block();
    if (const int c = thread_x(); c < keys.head_dim) {
      if (masked && (risky || measures[0][c].share < 0.125f)) {
        offsets[c] = 0;
      } else if (risky && any_keys) {
        offsets[c] = -load_float(keys.first, c, keys.dtype) * factors[c];
      }
    }
    sync_block();
    return coarsest;
  }

  // Against the average channel, factors cost tokens of any other kind at most 1.5 times their
  // error. Where all queries see the same tokens, the geometric mean lets them go further.
  // Returns the result's factor.
  AK_DEVICE float level(int head_dim, bool sight_varies) {
    const auto energy = [&](int c) { return measures[0][c].energy; };
    const auto counts = [&](int c) { return energy(c) > 1e-30f; };
    const float usual = sight_varies
                            ? total(energy) * reciprocal(head_dim)
                            : exp2(total([&](int c) { return counts(c) ? log2(energy(c)) : 0; }) *
                                   reciprocal(total(counts)));
    return reciprocal(factors[thread_x()] = rsqrt(measures[0][thread_x()].excess(0.75f * usual)));
  }

 private:
  static AK_DEVICE float total(auto term) {
    float sum = 0;
    AK_UNROLL for (int first = 0; first < Width; first += kWave)
      sum += term(first + lane_index());
    return sum_lanes<kWave>(sum);
  }
};

}  // namespace ak::attention
