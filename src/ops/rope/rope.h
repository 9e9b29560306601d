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

  // The other half of the pair that element i of the two runs is in.
  AK_DEVICE float partner(const float (&values)[2 * Run], int i) const {
    const float apart = values[i ^ Run], beside = values[i ^ 1];
    return across ? apart : beside;
  }
};

template <ak::Dtype T, int Run>
AK_DEVICE void widen(const ak::Stored<T, Run> (&runs)[2], float (&values)[2 * Run]) {
  AK_UNROLL for (int i = 0; i < 2 * Run; ++i)
    values[i] = runs[i / Run][i % Run];
}

// What each of a lane's results takes from its own element and from its partner.
template <int Run>
struct Factors {
  float own[2 * Run], other[2 * Run];

  AK_DEVICE void read(const Args& args, const Slot<Run>& slot, int64_t offset, const void* scale) {
    float matrices[4 * Run];
    AK_UNROLL for (int i = 0; i < 4 * Run; ++i)
      matrices[i] = i % 4 % 3 == 0;
    if (slot.turns) {
      ak::with_dtype(args.freqs_dtype, [&](auto type) {
        constexpr int kCount = Run == 1 ? 1 : 16 / ak::kBytesOf<type.value>;
        AK_UNROLL for (int i = 0; i < 4 * Run; i += kCount) {
          ak::Stored<type.value, kCount> entries;
          entries.read(args.freqs, offset + 4 * slot.matrix(i / 4) + i % 4);
          AK_UNROLL for (int j = 0; j < kCount; ++j)
            matrices[i + j] = entries[j];
        }
      });
    }
    AK_UNROLL for (int i = 0; i < 2 * Run; ++i) {
      const float *apart = matrices + i % Run * 4 + i / Run * 2, *beside = matrices + 2 * i;
      const float own_apart = apart[i / Run], other_apart = apart[1 - i / Run];
      const float own_beside = beside[i % 2], other_beside = beside[1 - i % 2];
      own[i] = slot.across ? own_apart : own_beside;
      other[i] = slot.across ? other_apart : other_beside;
    }
    if (!scale) return;
    float weights[2 * Run];
    ak::with_dtype(args.scale_dtype, [&](auto type) {
      ak::Stored<type.value, Run> runs[2];
      slot.read(runs, scale, 0);
      widen(runs, weights);
    });
    AK_UNROLL for (int i = 0; i < 2 * Run; ++i) {
      own[i] *= weights[i];
      other[i] *= slot.partner(weights, i);
    }
  }
};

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
  const int steps = Config::resident ? 1 : ak::ceil_div(args.head_dim, 2 * kRun * lanes);
  const int last_sum = args.q_scale ? steps - 1 : -1, first_turn = args.q_scale ? steps - 1 : 0;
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
    Factors<kRun> factors;
    if (writes) factors.read(args, slot, position.offset(args.freqs_strides), scale);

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
      float values[2 * kRun], turned[2 * kRun];
      widen(runs[head], values);
      AK_UNROLL for (int i = 0; i < 2 * kRun; ++i) {
        const float crossed = factors.other[i] * slot.partner(values, i);
        turned[i] = ak::fma(factors.own[i], values[i], crossed) * norms[head];
      }
      Run::write(out, out_row + head * out_step + slot.starts[0], turned);
      Run::write(out, out_row + head * out_step + slot.starts[1], turned + kRun);
    }
  }
}

}  // namespace kernels::rope
