// A thread's share of a finished wgmma tile: in two rows, eight apart, a run every 32 channels.
#pragma once

#include "device/gemm_output.h"

namespace ak {

template <Dtype T, int Columns>
class Sm90Results {
  using Run = PackedRun<T>;

 public:
  AK_DEVICE void place(const GemmOutput& out, int token, int channel, int first_stored) {
    AK_UNROLL for (int r = 0; r < 2; ++r) {
      out_[r] = out.out_at<T>(token + 8 * r, channel);
      residual_[r] = out.residual_at<T>(token + 8 * r, channel);
      channels_[r] = first_stored <= token + 8 * r && token + 8 * r < out.m ? out.n - channel : 0;
    }
  }

  AK_DEVICE void take(int column, auto value_of) {
    AK_UNROLL for (int r = 0; r < 2; ++r) {
      float values[kRun];
      AK_UNROLL for (int i = 0; i < kRun; ++i)
        values[i] = value_of(r, i);
      runs_[column][r] = pack<T>(values);
    }
  }

  // A column's residual. `column` may be a run-time value, and may lie past the last.
  struct Addends {
    Run runs[2];
  };
  AK_DEVICE Addends read_residual(const GemmOutput& out, int column) const {
    Addends addends = {};
    AK_UNROLL for (int r = 0; r < 2; ++r) {
      if (out.residual && column < Columns && inside(column, r)) {
        addends.runs[r] = load<Run>(advance(residual_[r], kColumnBytes * column));
      }
    }
    return addends;
  }

  AK_DEVICE void store(const GemmOutput& out, int column, const Addends& addends) {
    if (out.residual) {
      AK_UNROLL for (int r = 0; r < 2; ++r)
        add_to<T>(runs_[column][r], addends.runs[r]);
    }
    AK_UNROLL for (int r = 0; r < 2; ++r) {
      if (inside(column, r)) ak::store(advance(out_[r], kColumnBytes * column), runs_[column][r]);
    }
  }

  AK_DEVICE void store(const GemmOutput& out, int column) {
    store(out, column, read_residual(out, column));
  }

  // With every load ahead of the first store, which the compiler could not move them past.
  AK_DEVICE void store_all(const GemmOutput& out) {
    Addends addends[Columns];
    AK_UNROLL for (int column = 0; column < Columns; ++column)
      addends[column] = read_residual(out, column);
    AK_UNROLL for (int column = 0; column < Columns; ++column)
      store(out, column, addends[column]);
  }

 private:
  static constexpr int kColumnBytes = 32 * kBytesOf<T>;

  AK_DEVICE bool inside(int column, int r) const { return 32 * column < channels_[r]; }

  Run runs_[Columns][2];
  void* out_[2];
  const void* residual_[2];
  int channels_[2] = {};  // how many lie inside the output, from the thread's first on
};

}  // namespace ak
