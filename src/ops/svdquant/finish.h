// Adds LoRA-up and the bias to the w4a16 route's product. A block takes 32 tokens, and 32 ranks at
// a time. It is small enough to fit beside the product's blocks, and waits for them only at the
// end.
#pragma once

#include "args/svdquant_finish.h"
#include "common.h"
#include "device/float_mma.h"

namespace kernels::svdquant_finish {

template <class Config>
class Finisher {
  static constexpr ak::Dtype T = Config::dtype;
  using Mma = ak::FloatMma<T>;
  using Tile = ak::SwizzledTile<64>;
  // Four threads stage each row of an operand, so the block stages kTokens rows in a pass.
  static constexpr int kRanks = 32, kTokens = Config::threads / 4;
  static constexpr int kPasses = Config::tile_n / kTokens;
  static constexpr int kWaveChannels = Config::tile_n / (Config::threads / ak::kWave);
  static constexpr int kRows = kTokens / Mma::kTokens, kColumns = kWaveChannels / Mma::kChannels;

  struct Shared {
    ak::Bytes16 operands[(kTokens + Config::tile_n) * 4];
    svdquant::TileBias<Config::tile_n> bias;
    float token_scales[kTokens];
  };

 public:
  AK_DEVICE explicit Finisher(const Args& args) : args_(args) {}

  AK_DEVICE void run() {
    shared_.bias.template fill<Config::threads>(args_, first_channel_, ak::thread_x());
    AK_NO_UNROLL for (int first = 0; first < args_.rank; first += kRanks) {
      if (first > 0) ak::sync_block();
      stage(first + piece_ * ak::kRun);
      ak::sync_block();
      multiply();
    }
    if (args_.rank == 0) ak::sync_block();

    ak::await_previous_kernel();
    ak::Bytes16 products[kRows][kColumns][Mma::kRuns];
    float row_scales[kRows][Mma::kRuns];
    for_each_run([&](int row, int column, int run, int token, void* out) {
      products[row][column][run] = ak::load<ak::Bytes16>(out);
      row_scales[row][run] = T == ak::Dtype::float16 ? args_.row_scales[token] : 1.0f;
    });
    for_each_run([&](int row, int column, int run, int, void* out) {
      const float* bias = shared_.bias.runs[channel(column) / ak::kRun].values;
      float values[ak::kRun];
      ak::unpack<T>(products[row][column][run], values);
      AK_UNROLL for (int i = 0; i < ak::kRun; ++i)
        values[i] = ak::fma(values[i], row_scales[row][run], sums_[row][column][run][i] + bias[i]);
      ak::store(out, ak::pack<T>(values));
    });
  }

 private:
  AK_DEVICE Tile tokens() const { return {ak::shared_address(shared_.operands)}; }
  AK_DEVICE Tile channels() const { return tokens().from_row(kTokens); }
  AK_DEVICE int channel(int column) const {
    return wave_channel_ + column * Mma::kChannels + Mma::first_channel();
  }

  // The thread's run of ranks, of one token and of a channel in each pass.
  AK_DEVICE void stage(int rank) const {
    const int count = args_.rank - rank;
    ak::Bytes16 up[kPasses];
    float sums[ak::kRun] = {};
    const auto read = [&](auto read_up, auto read_part) {
      AK_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        const uint32_t within = row_ % Mma::kChannels;
        const int64_t channel = ak::min<int>(
            first_channel_ + pass * kTokens + row_ - within + Mma::channel_of_row(within),
            args_.n - 1);
        up[pass] = read_up(ak::advance(args_.lora_up, 2 * (channel * args_.rank + rank)));
      }
      if (first_token_ + row_ >= args_.m) return;
      const float* part = args_.lora_parts + int64_t(first_token_ + row_) * args_.rank + rank;
      read_part(part, int64_t(args_.m) * args_.rank);
    };
    const auto add = [&](const ak::Words<ak::kRun>& run) {
      AK_UNROLL for (int i = 0; i < ak::kRun; ++i)
        sums[i] += ak::bit_cast<float>(run.word[i]);
    };
    if (args_.rank % ak::kRun == 0 && count > 0 && ak::is_aligned(args_.lora_up, 16)) {
      read([](const void* address) { return ak::load<ak::Bytes16>(address); },
           [&](const float* part, int64_t stride) {
             _Pragma("unroll 4") for (int i = 0; i < args_.parts; ++i)
                 add(ak::load<ak::Words<ak::kRun>>(part + i * stride));
           });
    } else {
      read([&](const void* address) { return ak::load_ragged<2>(address, count); },
           [&](const float* part, int64_t stride) {
             AK_NO_UNROLL for (int i = 0; i < args_.parts; ++i)
               add(ak::load_ragged<4>(part + i * stride, count));
           });
    }

    if constexpr (T == ak::Dtype::float16) {
      const auto larger = [](float a, float b) { return ak::max_magnitude(a, b); };
      float peak = 0.0f;
      AK_UNROLL for (float sum : sums)
        peak = larger(peak, ak::abs(sum));
      const auto scale = svdquant::excess_of<14, 14>(ak::reduce_lanes<4>(peak, larger));
      AK_UNROLL for (float& sum : sums)
        sum *= scale.inverse;
      if (piece_ == 0) shared_.token_scales[row_] = scale.value;
    }
    ak::store_shared(tokens().at(row_, piece_), ak::pack<T>(sums));
    AK_UNROLL for (int pass = 0; pass < kPasses; ++pass)
      ak::store_shared(channels().from_row(pass * kTokens).at(row_, piece_), up[pass]);
  }

  AK_DEVICE void multiply() {
    constexpr int kSteps = 4 / Mma::kPieces, kUnroll = kSteps > 2 ? 1 : kSteps;
    AK_UNROLL for (int i = 0; i < kRows * kColumns; ++i) {
      const int row = i / kColumns, column = i % kColumns;
      const Tile own_tokens = tokens().from_row(row * Mma::kTokens),
                 own_channels = channels().from_row(wave_channel_ + column * Mma::kChannels);
      float chunk[Mma::kRuns][ak::kRun] = {};
#pragma unroll kUnroll
      for (int step = 0; step < kSteps; ++step) {
        Mma::multiply(chunk, Mma::load_tokens(own_tokens, step * Mma::kPieces),
                      Mma::load_channels(own_channels, step * Mma::kPieces));
      }
      AK_UNROLL for (int run = 0; run < Mma::kRuns; ++run) {
        const int token = row * Mma::kTokens + Mma::token(run);
        const float scale = T == ak::Dtype::float16 ? shared_.token_scales[token] : 1.0f;
        float (&sums)[ak::kRun] = sums_[row][column][run];
        AK_UNROLL for (int r = 0; r < ak::kRun; ++r)
          sums[r] = ak::fma(chunk[run][r], scale, sums[r]);
      }
    }
  }

  // Those of the thread's runs that lie inside the output.
  AK_DEVICE void for_each_run(auto body) const {
    AK_UNROLL for (int i = 0; i < kRows * kColumns * Mma::kRuns; ++i) {
      const int column = i % kColumns, run = i / kColumns % Mma::kRuns,
                row = i / kColumns / Mma::kRuns;
      const int token = first_token_ + row * Mma::kTokens + Mma::token(run),
                first = first_channel_ + channel(column);
      if (token < args_.m && first < args_.n)
        body(row, column, run, token,
             ak::advance(args_.out, 2 * (int64_t(token) * args_.n + first)));
    }
  }

  const Args& args_;
  Shared& shared_ = ak::shared_memory<Shared, Config>();
  const uint32_t token_tiles_ = ak::ceil_div(args_.m, kTokens);
  const int first_token_ = ak::block_x() % token_tiles_ * kTokens,
            first_channel_ = ak::block_x() / token_tiles_ * Config::tile_n;
  const int row_ = ak::thread_x() / 4, piece_ = ak::thread_x() % 4;
  const int wave_channel_ = ak::wave_index() * kWaveChannels;
  float sums_[kRows][kColumns][Mma::kRuns][ak::kRun] = {};
};

template <class Config>
AK_DEVICE void finish(const Args& args) {
  Finisher<Config>(args).run();
}

}  // namespace kernels::svdquant_finish
