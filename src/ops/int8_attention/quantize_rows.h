// Q and K: subtract the keys' centre, scale the channels, rotate each row, and round to int8.
//
// A wave takes 16 tokens. A lane holds a quarter of two of them, as every fourth run. The rotation
// leaves the channels in an order of its own, which is harmless since Q and K share it.
#pragma once

#include "blocks.h"

namespace ak::attention {

template <int Width>
struct RowGroup {
  static constexpr int kRows = 2, kRuns = Width / 4 / kRun, kCount = kRuns * kRun;
  float values[kRows][kRuns][kRun];

  static AK_DEVICE int token(int row) { return lane_index() / 4 + 8 * row; }
  static AK_DEVICE int channel(int run) { return (4 * run + lane_index() % 4) * kRun; }

  template <bool Aligned>
  AK_DEVICE void load_rows(const HeadRows& rows, Dtype dtype, int first_token, int tokens) {
    Bytes16 packed[kRows][kRuns];
    for_each_run([&](int row, int run) {
      const int at = first_token + token(row);
      packed[row][run] = rows.run<Aligned>(at, channel(run), at < tokens);
    });
    with_half_dtype(dtype, [&](auto type) {
      for_each_run(
          [&](int row, int run) { unpack<type.value>(packed[row][run], values[row][run]); });
    });
  }

  // This lane's part of a vector over the channels.
  struct Terms {
    float runs[kRuns][kRun];

    AK_DEVICE explicit Terms(const float* vector, float absent = 0) {
      AK_UNROLL for (int i = 0; i < kCount; ++i)
        runs[i / kRun][i % kRun] = absent;
      if (vector) read<Dtype::float32>(vector);
    }

    template <Dtype T>
    AK_DEVICE void read(const void* vector) {
      const auto* all = static_cast<const PackedRun<T>*>(vector);
      AK_UNROLL for (int run = 0; run < kRuns; ++run)
        unpack<T>(load<PackedRun<T>>(all + channel(run) / kRun), runs[run]);
    }
  };

  // Tokens from `live` on stay zero, or they would coarsen their group's scale.
  AK_DEVICE void subtract(const Terms& centre, int live) {
    for_each_run([&](int row, int run) {
      const float factor = token(row) < live ? -1.0f : 0.0f;
      AK_UNROLL for (int i = 0; i < kRun; ++i)
        values[row][run][i] = fma(centre.runs[run][i], factor, values[row][run][i]);
    });
  }

  AK_DEVICE void multiply(const Terms& factors) {
    for_each_run([&](int row, int run) {
      AK_UNROLL for (int i = 0; i < kRun; ++i)
        values[row][run][i] *= factors.runs[run][i];
    });
  }

  // Sylvester's Hadamard matrix, not normalized, spreads an outlier over all channels. The signs
  // before it keep a constant row from becoming an outlier itself.
  AK_DEVICE void rotate() {
    constexpr uint64_t kSigns = 0x6a09e667f3bc7888;
    const float sign_1 = lane_index() & 1 ? -1.0f : 1.0f, sign_2 = lane_index() & 2 ? -1.0f : 1.0f;
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      AK_UNROLL for (int i = 0; i < kCount; ++i) {
        if (kSigns >> i & 1) at(row, i) = -at(row, i);
      }
      AK_UNROLL for (int stride = 1; stride < kCount; stride *= 2) {
        AK_UNROLL for (int i = 0; i < kCount; ++i) {
          if (i & stride) continue;
          const float a = at(row, i), b = at(row, i + stride);
          at(row, i) = a + b;
          at(row, i + stride) = a - b;
        }
      }
      AK_UNROLL for (int i = 0; i < kCount; ++i) {
        const float half = fma(at(row, i), sign_1, swap_lanes<1>(at(row, i)));
        at(row, i) = fma(half, sign_2, swap_lanes<2>(half));
      }
    }
  }

  // `group` counts through all heads. A query's scale takes in the softmax scale and both
  // rotations' norms; its codes take the sign, so that a larger score is always a larger logit.
  AK_DEVICE void store_queries(int8_t* codes, float* scales, int64_t group, float scale) {
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      const float step = step_for(largest_of<4>(largest(row)));
      store_row(codes, group, row, group % kBlockGroups * kGroup + token(row),
                scale < 0 ? -reciprocal(step) : reciprocal(step));
      if (lane_index() % 4 == 0) scales[group * kGroup + token(row)] = step * abs(scale / Width);
    }
  }

  AK_DEVICE void store_keys(int8_t* codes, float* scales, int64_t group) {
    const float step = step_for(largest_of<kWave>(max_magnitude(largest(0), largest(1))));
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      const uint32_t key = group % kBlockGroups * kGroup + token(row);
      store_row(codes, group, row, row_of_key(key), reciprocal(step));
    }
    if (lane_index() == 0) scales[group] = step;
  }

  static AK_DEVICE void for_each_run(auto body) {
    AK_UNROLL for (int i = 0; i < kRows * kRuns; ++i)
      body(i / kRuns, i % kRuns);
  }

 private:
  AK_DEVICE float& at(int row, int i) { return values[row][i / kRun][i % kRun]; }

  AK_DEVICE float largest(int row) {
    // After the rotation a NaN is in every channel, so only the last step has to keep it.
    float result = 0;
    AK_UNROLL for (int i = 1; i < kCount; ++i)
      result = max_number(result, abs(at(row, i)));
    return max_magnitude(result, abs(at(row, 0)));
  }

  template <int Lanes>
  static AK_DEVICE float largest_of(float value) {
    return reduce_lanes<Lanes>(value, [](float a, float b) { return max_magnitude(a, b); });
  }

  AK_DEVICE void store_row(int8_t* codes, int64_t group, int row, uint32_t tile_row, float factor) {
    int8_t* block = codes + group / kBlockGroups * (kBlock * Width);
    AK_UNROLL for (int piece = 0; piece < kCount / 16; ++piece) {
      Bytes16 bytes;
      AK_UNROLL for (int word = 0; word < 4; ++word) {
        const auto code = [&](int i) { return at(row, 16 * piece + 4 * word + i) * factor; };
        bytes.word[word] = round_to_bytes<true>(code(0), code(1), code(2), code(3));
      }
      store(block + PieceTile<kBlock>::offset(tile_row, 4 * piece + lane_index() % 4), bytes);
    }
  }
};

template <class Config>
AK_DEVICE void quantize_rows(const auto& args) {
  const uint32_t head_groups = blocks_of(args.tokens) * kBlockGroups;
  const uint32_t group = block_x() * Config::waves + wave_index(), head = group / head_groups;
  const int first_token = group % head_groups * kGroup;
  const HeadRows rows(args.x, head, args.heads, args.batch_stride, args.head_stride,
                      args.token_stride, args.head_dim);
  const bool present = head < args.batch * args.heads;
  if (present) rows.prefetch_rows<Config::width>(first_token, args.tokens);
  const ChainLink link(args.independent);
  if (!present) return;

  using Group = RowGroup<Config::width>;
  const auto terms = [&](const float* vectors, float absent) {
    return
        typename Group::Terms(vectors ? vectors + int64_t(head) * Config::width : nullptr, absent);
  };
  // Where registers allow, the factors load beside the rows and not after them.
  constexpr bool kEarly = Config::width <= 128;
  const auto early_factors = terms(kEarly ? args.factors : nullptr, 1);
  Group tokens;
  tokens.template load_rows<Config::aligned>(rows, args.dtype, first_token, args.tokens);
  if (args.centre) tokens.subtract(terms(args.centre, 0), args.tokens - first_token);
  tokens.multiply(kEarly ? early_factors : terms(args.factors, 1));
  tokens.rotate();
  if (args.role == decltype(args.role)::key_rows) {
    tokens.store_keys(args.codes, args.scales, group);
  } else {
    tokens.store_queries(args.codes, args.scales, group, args.scale);
  }
}

}  // namespace ak::attention
