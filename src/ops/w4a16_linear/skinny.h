// A few tokens against weights that are streamed once, straight into registers.
//
// A block takes a few channels. Its waves split K, and their sums are added in a fixed order.
#pragma once

#include "device/streamed_mma.h"
#include "operands.h"

namespace kernels::w4a16_gemm {

template <class Config>
class Skinny {
  static constexpr ak::Dtype T = Config::dtype;
  static constexpr int kTokens = Config::tile_m, kChannels = Config::tile_n;
  using Mma = ak::StreamedMma<T, kTokens>;
  // One instruction takes a row of tokens and a strip of channels. Columns are those of K.
  static constexpr int kRows = kTokens / Mma::kTokens, kStrips = kChannels / Mma::kChannels;
  static constexpr int kStep = Mma::kSlots * ak::kPiece, kSteps = Config::tile_k / kStep;
  // The columns to prefetch. More would hold up the previous kernel's own loads.
  static constexpr int kAhead = 1024;
  static_assert(kTokens % Mma::kTokens == 0 && kChannels % Mma::kChannels == 0);
  static_assert(Config::tile_k % kStep == 0);

  // A lane's piece of its tokens and channels.
  struct Step {
    ak::Bytes16 tokens[kRows][Mma::kTokenRuns], codes[kStrips][Mma::kOwn];
    uint32_t scales[kStrips], zeros[kStrips];
  };
  using Sums = typename Mma::Sums[kStrips][kRows];
  using Partials = float[Config::max_waves][kTokens][kChannels + 1];

 public:
  AK_DEVICE explicit Skinny(const Args& args) : args_(args), groups_(args) {
    const uint32_t token_tiles = Config::any_m ? ak::ceil_div(args.m, kTokens) : 1;
    first_token_ = ak::block_x() % token_tiles * kTokens;
    first_channel_ = ak::block_x() / token_tiles * kChannels;
    AK_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      const int channel = first_channel_ + strip * Mma::kChannels + Mma::channel();
      AK_UNROLL for (int own = 0; own < Mma::kOwn; ++own) {
        codes_[strip][own] = ak::advance(codes_of(args, channel + own), start_ / 2);
        ak::compute_now(codes_[strip][own]);
      }
      term_offsets_[strip] = ak::min<uint32_t>(channel, args.n - 1) / Mma::kOwn * Mma::kOwn * 2;
    }
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      const int token = ak::min(first_token_ + row * Mma::kTokens + Mma::token(), args.m - 1);
      tokens_[row] =
          ak::advance(args.x, 2 * (token * args.x_stride + start_) + 16 * Mma::first_run());
      ak::compute_now(tokens_[row]);
    }
  }

  AK_DEVICE void run() {
    // The next kernel's blocks go wherever there is room. If ours crowd the processors, an early
    // start would heap them on the few that have some.
    const bool crowded = ak::grid_size(0) > 2 * ak::unit_count();
    if constexpr (ak::kStartsEarly) prefetch(crowded ? kAhead / 2 : kAhead);
    ak::await_inputs();
    if (!crowded) ak::start_next_kernel();
    Sums sums = {};
    Bias bias;
    accumulate(sums, [&] { bias.load(args_, first_channel_ + ak::thread_x() % kChannels); });
    if (crowded) ak::start_next_kernel();

    auto& partials = ak::shared_memory<Partials, Config>();
    AK_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      AK_UNROLL for (int row = 0; row < kRows; ++row) {
        Mma::finish(sums[strip][row], [&](int token, int channel, float sum) {
          partials[wave_][row * Mma::kTokens + token][strip * Mma::kChannels + channel] = sum;
        });
      }
    }
    ak::sync_block();

    static_assert(ak::kWave % kChannels == 0, "a thread keeps to the channel of its bias");
    const int channel = ak::thread_x() % kChannels;
    if (first_channel_ + channel >= args_.n) return;
    AK_NO_UNROLL for (int token = ak::thread_x() / kChannels;
                    token < ak::min(kTokens, args_.m - first_token_);
                    token += ak::block_width() / kChannels) {
      float sum = bias.value(args_);
      AK_UNROLL for (int other = 0; other < Config::max_waves; ++other) {
        if (other < waves_) sum += partials[other][token][channel];
      }
      ak::store_float<T>(out_at(args_, first_token_ + token, first_channel_ + channel), 0, sum);
    }
  }

 private:
  // The previous kernel may still be writing any input, so they come no nearer than L2.
  AK_DEVICE void prefetch(int columns) const {
    if (ak::thread_x() == 0) prefetch_small_operands(args_, first_channel_, kTokens);
    AK_NO_UNROLL for (int start = wave_ * kStep + Mma::slot() * ak::kPiece;
                    start < ak::min(args_.k, columns); start += waves_ * kStep) {
      AK_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        AK_UNROLL for (int own = 0; own < Mma::kOwn; ++own)
          ak::prefetch(ak::advance(codes_[strip][own], (start - int(start_)) >> 1));
        const uint32_t terms = groups_.row_of(start) + term_offsets_[strip];
        ak::prefetch(ak::advance(args_.wscales, terms));
        if (args_.wzeros) ak::prefetch(ak::advance(args_.wzeros, terms));
      }
    }
  }

  // The waves take turns at tile_k columns. A step's registers are refilled as soon as it is done.
  AK_DEVICE void accumulate(Sums& sums, auto near_the_end) {
    const uint32_t stride = waves_ * Config::tile_k;
    Step steps[kSteps] = {};
    AK_UNROLL for (int i = 0; i < kSteps; ++i)
      load(steps[i], i * kStep);
    AK_NO_UNROLL for (uint32_t next = wave_ * Config::tile_k + stride; next < args_.k;
                    next += stride) {
      advance(stride);
      AK_UNROLL for (int i = 0; i < kSteps; ++i) {
        multiply(sums, steps[i]);
        load(steps[i], i * kStep);
      }
    }
    near_the_end();
    AK_UNROLL for (int i = 0; i < kSteps; ++i)
      multiply(sums, steps[i]);
  }

  AK_DEVICE void advance(uint32_t columns) {
    start_ += columns;
    AK_UNROLL for (auto& token : tokens_)
      token = ak::advance(token, 2 * columns);
    AK_UNROLL for (int i = 0; i < kStrips * Mma::kOwn; ++i) {
      const void*& codes = codes_[i / Mma::kOwn][i % Mma::kOwn];
      codes = ak::advance(codes, columns / 2);
    }
  }

  // Past the end of K the scales and zeros are zero, so the rest may stay as it is.
  AK_DEVICE void load(Step& step, int offset) const {
    AK_UNROLL for (int strip = 0; strip < kStrips; ++strip)
      step.scales[strip] = step.zeros[strip] = 0;
    if (start_ + offset >= args_.k) return;
    AK_UNROLL for (int row = 0; row < kRows; ++row) {
      AK_UNROLL for (int run = 0; run < Mma::kTokenRuns; ++run) {
        step.tokens[row][run] =
            ak::load<ak::Bytes16>(ak::advance(tokens_[row], 2 * offset + 16 * run));
      }
    }
    AK_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      const uint32_t terms = groups_.row_of(start_ + offset) + term_offsets_[strip];
      const auto own_terms = [&](const void* all) -> uint32_t {
        const void* address = ak::advance(all, terms);
        return Mma::kOwn == 2 ? ak::load<uint32_t>(address) : ak::load<uint16_t>(address);
      };
      step.scales[strip] = own_terms(args_.wscales);
      if (args_.wzeros) step.zeros[strip] = own_terms(args_.wzeros);
      AK_UNROLL for (int own = 0; own < Mma::kOwn; ++own) {
        step.codes[strip][own] =
            ak::load_once<ak::Bytes16>(ak::advance(codes_[strip][own], offset / 2));
      }
    }
  }

  AK_DEVICE void multiply(Sums& sums, const Step& step) const {
    AK_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      Mma::multiply(sums[strip], step.tokens, step.codes[strip], format_of(args_),
                    step.scales[strip], step.zeros[strip]);
    }
  }

  const Args& args_;
  const Groups groups_;
  const int waves_ = ak::block_width() / ak::kWave, wave_ = ak::wave_index();
  int first_token_, first_channel_;
  // The lane's next column, which the codes and the tokens point at.
  uint32_t start_ = wave_ * Config::tile_k + Mma::slot() * ak::kPiece;
  const void* codes_[kStrips][Mma::kOwn];
  const void* tokens_[kRows];
  uint32_t term_offsets_[kStrips];
};

template <class Config>
AK_DEVICE void skinny(const Args& args) {
  Skinny<Config>(args).run();
}

}  // namespace kernels::w4a16_gemm
