// A team of lanes turns a few heads of q, or of k, at one position. Each lane has two runs of
// Config::run channels, and keeps their matrices in registers for all those heads.
#pragma once

#include "args/rope.h"
#include "device/math.h"
#include "device/row_axes.h"

namespace kernels::rope {

// A lane's channels. Its pair i is element i of both runs if they are `across`, and otherwise
// elements 2i and 2i + 1 of the runs laid end to end.
template <int Run>
struct Slot {
  int starts[2];
  bool exists, turns, across;

  AK_DEVICE Slot(const Args& args, int index) {
    const int first = index * Run, pairs = args.rot_dim / 2;
    exists = first < args.head_dim / 2;
    turns = first < pairs;
    across = args.split_half;
    // Runs half a head apart keep a team's accesses contiguous, interleaved or not.
    starts[0] = turns ? first : first + pairs;
    starts[1] = first + (turns ? pairs : args.head_dim / 2);
    if (Run == 1 && !across) {
      starts[0] = 2 * first;
      starts[1] = 2 * first + 1;
    }
  }

  // The index in freqs of the lane's pair i.
  AK_DEVICE int matrix(int i) const {
    return across ? starts[0] + i : (starts[2 * i / Run] + 2 * i % Run) / 2;
  }

  template <ak::Dtype T>
  AK_DEVICE void read(ak::Stored<T, Run> (&runs)[2], const void* base, int64_t row) const {
    runs[0].read(base, row + starts[0]);
    runs[1].read(base, row + starts[1]);
  }

  template <ak::Dtype T>
  AK_DEVICE float element(const ak::Stored<T, Run> (&runs)[2], int pair, int side) const {
    const int flat = 2 * pair + side;
    const float apart = runs[side][pair], together = runs[flat / Run][flat % Run];
    return across ? apart : together;
  }
};

// The lane's 2 x 2 matrices, with the norm's weights multiplied into their columns.
template <int Run>
AK_DEVICE void read_matrices(float (&matrices)[Run][4], const Args& args, const Slot<Run>& slot,
                             int64_t offset, const void* scale) {
  AK_UNROLL for (int i = 0; i < 4 * Run; ++i)
    matrices[i / 4][i % 4] = i % 4 % 3 == 0;
  if (slot.turns) {
    ak::with_dtype(args.freqs_dtype, [&](auto type) {
      constexpr int kCount = Run == 1 ? 1 : 16 / ak::kBytesOf<type.value>;
      AK_UNROLL for (int i = 0; i < 4 * Run; i += kCount) {
        ak::Stored<type.value, kCount> entries;
        entries.read(args.freqs, offset + 4 * slot.matrix(i / 4) + i % 4);
        AK_UNROLL for (int j = 0; j < kCount; ++j)
          matrices[(i + j) / 4][(i + j) % 4] = entries[j];
      }
    });
  }
  if (!scale) return;
  ak::Stored<ak::Dtype::float32, Run> weights[2];
  ak::with_dtype(args.scale_dtype, [&](auto type) {
    ak::Stored<type.value, Run> stored[2];
    slot.read(stored, scale, 0);
    AK_UNROLL for (int i = 0; i < 2 * Run; ++i)
      weights[i / Run].bits.word[i % Run] = ak::bit_cast<uint32_t>(stored[i / Run][i % Run]);
  });
  AK_UNROLL for (int i = 0; i < 4 * Run; ++i)
    matrices[i / 4][i % 4] *= slot.element(weights, i / 4, i % 2);
}

template <class Config>
AK_DEVICE void rope(const Args& args) {
  constexpr int kRun = Config::run, kHeads = Config::heads;
  using Run = ak::Stored<Config::dtype, kRun>;
  const uint32_t lanes = ak::block_width();
  const uint32_t q_groups = (args.q_heads + kHeads - 1u) / kHeads;
  const uint32_t groups = q_groups + (args.k_heads + kHeads - 1u) / kHeads;
  const uint32_t team = ak::block_x() * ak::block_height() + ak::thread_y(), group = team % groups;
  const ak::RowIndex position(team / groups, args.sizes);
  const bool is_k = group >= q_groups;
  const int first_head = (is_k ? group - q_groups : group) * kHeads;
  // Spare teams stay for the lane exchanges, but have no heads.
  const int heads = position.exists() ? (is_k ? args.k_heads : args.q_heads) - first_head : 0;

  const void *x = args.q, *scale = args.q_scale;
  void* out = args.q_out;
  int64_t x_step = args.q_head_stride, out_step = args.q_out_head_stride, x_row, out_row;
  if (is_k) {
    x = args.k, out = args.k_out, scale = args.k_scale;
    x_step = args.k_head_stride, out_step = args.k_out_head_stride;
    x_row = position.offset(args.k_strides), out_row = position.offset(args.k_out_strides);
  } else {
    x_row = position.offset(args.q_strides), out_row = position.offset(args.q_out_strides);
  }
  x_row += first_head * x_step, out_row += first_head * out_step;
  ak::await_previous_kernel();

  // A head that is longer than its team takes several steps. To normalize it, the steps are first
  // taken for the sum of squares alone.
  const int steps = ak::ceil_div(args.head_dim, 2 * kRun * lanes);
  const int last_sum = args.q_scale ? steps - 1 : -1, first_turn = ak::max(last_sum, 0);
  float norms[kHeads];
  AK_UNROLL for (int head = 0; head < kHeads; ++head)
    norms[head] = args.q_scale ? 0.0f : 1.0f;

  AK_NO_UNROLL for (int step = 0; step < first_turn + steps; ++step) {
    const Slot<kRun> slot(args, (step < steps ? step : step - steps) * lanes + ak::thread_x());
    const int count = slot.exists ? heads : 0;
    Run runs[kHeads][2];
    AK_UNROLL for (int head = 0; head < kHeads; ++head) {
      if (head < count) slot.read(runs[head], x, x_row + head * x_step);
    }
    const bool writes = step >= first_turn && count > 0;
    float matrices[kRun][4];
    if (writes) read_matrices(matrices, args, slot, position.offset(args.freqs_strides), scale);

    if (step <= last_sum) {
      AK_UNROLL for (int i = 0; i < kHeads * 2 * kRun; ++i) {
        const float value = runs[i / (2 * kRun)][i / kRun % 2][i % kRun];
        norms[i / (2 * kRun)] = ak::fma(value, value, norms[i / (2 * kRun)]);
      }
    }
    if (step == last_sum) {
      ak::sum_team(norms, lanes);
      const float share = ak::reciprocal(float(args.head_dim));
      AK_UNROLL for (int head = 0; head < kHeads; ++head)
        norms[head] = ak::rsqrt(ak::fma(norms[head], share, args.epsilon));
    }

    AK_UNROLL for (int head = 0; head < kHeads; ++head) {
      if (!writes || head >= count) break;
      float turned[2 * kRun], placed[2 * kRun];
      AK_UNROLL for (int i = 0; i < 2 * kRun; ++i) {
        const float* row = matrices[i / 2] + i % 2 * 2;
        const float a = slot.element(runs[head], i / 2, 0), b = slot.element(runs[head], i / 2, 1);
        turned[i] = ak::fma(row[0], a, row[1] * b) * norms[head];
      }
      AK_UNROLL for (int i = 0; i < 2 * kRun; ++i) {
        const float apart = turned[i % kRun * 2 + i / kRun], together = turned[i];
        placed[i] = slot.across ? apart : together;
      }
      Run::write(out, out_row + head * out_step + slot.starts[0], placed);
      Run::write(out, out_row + head * out_step + slot.starts[1], placed + kRun);
    }
  }
}

}  // namespace kernels::rope
