// Smooths and quantizes 32 rows of x to int4, and multiplies the same tiles by lora_down.
//
// Each wave stages one group of the 32 rows at a time, and each of its lanes quantizes one row of
// that. The waves then share the staged groups and the chunks of 32 ranks among them, and add up
// their partial sums in a fixed order at the end. A block takes up to BlockRanks ranks.
#pragma once

#include "device/float_mma.h"
#include "device/prefetch.h"
#include "quantizer_steps.h"

namespace kernels::svdquant_quantize {

constexpr int kRows = 32, kRanks = 32;

template <class Config, bool Quantizes, int BlockRanks>
class Quantizer {
  static constexpr ak::Dtype T = Config::dtype;
  using Mma = ak::FloatMma<T>;
  using Tile = ak::SwizzledTile<128>;
  static constexpr int kBytes = ak::kBytesOf<T>, kWaves = Config::waves;
  static constexpr int kTiles = kGroup * kBytes / 128;  // that a group of 32 rows fills
  static constexpr int kPerPiece = 16 / kBytes;
  static constexpr int kSumRows = kRows / Mma::kTokens, kSumColumns = kRanks / Mma::kChannels;

  union Slot {
    ak::Bytes16 pieces[kTiles][kRows * 8];
    float multipliers[kGroup];
    float partial[kRows][kRanks];
  };
  struct Shared {
    Slot x[kWaves], down[kWaves];
  };
  struct Staged {
    ak::Bytes16 pieces[kTiles][8];
  };

 public:
  AK_DEVICE Quantizer(const Args& args, int row_tile, int rank_tile)
      : args_(args), first_row_(row_tile * kRows), first_rank_(rank_tile * BlockRanks) {}

  AK_DEVICE void run() {
    const int ranks = ak::min(args_.rank - first_rank_, BlockRanks);
    int chunks = 1;
    while (BlockRanks > kRanks && chunks * kRanks < ranks) chunks *= 2;
    const int own_rank = first_rank_ + wave_ % chunks * kRanks,
              first_slot = wave_ / chunks * chunks;
    const bool quantizes = Quantizes && args_.codes && first_rank_ == 0;
    const void* lora_x = args_.lora_x ? args_.lora_x : args_.x;
    const int64_t lora_x_stride = args_.lora_x ? args_.lora_x_stride : args_.x_stride;

    // Config::ahead is how much of the next turn the registers can hold: 1 x, 2 lora_down as well.
    Staged rows, down;
    uint32_t next_factors[2] = {};
    const auto read_ahead = [&](int first_group) {
      if (Config::ahead >= 1) rows = read_rows(lora_x, lora_x_stride, first_group + wave_);
      if (Config::ahead >= 2) down = read_down(first_group + first_slot, own_rank);
      const int channel = ak::min(first_group + wave_, groups_ - 1) * kGroup + lane_;
      AK_UNROLL for (int half = 0; Quantizes && half < 2; ++half) {
        next_factors[half] = ak::load_bits<T>(args_.smooth, channel + 32 * half);
      }
    };
    ak::await_previous_kernel();
    read_ahead(0);
    AK_NO_UNROLL for (int first_group = 0; first_group < groups_; first_group += kWaves) {
      const int group = first_group + wave_;
      const float factors[2] = {ak::from_bits<T>(next_factors[0]),
                                ak::from_bits<T>(next_factors[1])};
      stage_rows(Config::ahead >= 1 ? rows : read_rows(lora_x, lora_x_stride, group));
      if (chunks > 1) ak::sync_block();
      AK_NO_UNROLL for (int i = 0; i < chunks; ++i) {
        if (Config::ahead < 2 || i > 0) down = read_down(first_group + first_slot + i, own_rank);
        stage_transposed(down);
        // RDNA's loop has to stay straight, and so reads ahead even in the last turn.
        const bool ends = Config::ahead >= 2 && first_group + kWaves >= groups_;
        if (i == chunks - 1 && !ends) read_ahead(first_group + kWaves);
        if (own_rank < args_.rank && first_group + first_slot + i < groups_)
          multiply(first_slot + i);
      }
      if (chunks > 1) ak::sync_block();
      if (quantizes && group < groups_) {
        if (args_.lora_x) stage_rows(read_rows(args_.x, args_.x_stride, group));
        quantize_staged(group, factors);
      }
    }
    write_low_rank(chunks);
  }

 private:
  AK_DEVICE Tile tile(const Slot& slot, int index) const {
    return {ak::shared_address(slot.pieces[index])};
  }

  // Eight lanes read each row's 128 bytes. Rows and groups past the end repeat the last.
  AK_DEVICE Staged read_rows(const void* x, int64_t stride, int group) const {
    Staged staged;
    const int row = ak::min(first_row_ + lane_ / 8, args_.rows - 1);
    const int64_t element = row * stride + ak::min(group, groups_ - 1) * kGroup;
    const void* address = ak::advance(x, element * kBytes + lane_ % 8 * 16);
    AK_UNROLL for (int i = 0; i < 8; ++i) {
      ak::compute_now(address);  // or a repeated row becomes a copy, which waits for the load
      AK_UNROLL for (int t = 0; t < kTiles; ++t)
        staged.pieces[t][i] = ak::load<ak::Bytes16>(ak::advance(address, 128 * t));
      if (4 * (i + 1) < args_.rows - row) address = ak::advance(address, 4 * stride * kBytes);
    }
    return staged;
  }

  AK_DEVICE void stage_rows(const Staged& staged) const {
    ak::sync_wave();
    AK_UNROLL for (int t = 0; t < kTiles; ++t) {
      AK_UNROLL for (int i = 0; i < 8; ++i) {
        const Tile rows = tile(shared_.x[wave_], t).from_row(i / 2 * 8);
        ak::store_shared(rows.at(i % 2 * 4 + lane_ / 8, lane_ % 8), staged.pieces[t][i]);
      }
    }
    ak::sync_wave();
  }

  AK_DEVICE void quantize_staged(int group, const float (&factors)[2]) const {
    float* multipliers = shared_.down[wave_].multipliers;
    ak::sync_wave();
    AK_UNROLL for (int half = 0; half < 2; ++half) {
      multipliers[32 * half + lane_] = svdquant::smoothing_multiplier(factors[half]);
    }
    ak::sync_wave();

    quantize_group<T, 1, kTiles == 1>(args_, first_row_ + lane_, group, multipliers, [&](int run) {
      const int piece = run * kTiles;
      return ak::load_pieces<kTiles>(tile(shared_.x[wave_], piece / 8), lane_, piece % 8);
    });
  }

  // lora_down has ranks innermost. A lane takes one piece's worth of channels by eight ranks.
  AK_DEVICE Staged read_down(int group, int first_rank) const {
    Staged staged = {};
    const int rank = first_rank + lane_ % 4 * ak::kRun;
    if (group >= groups_ || rank >= args_.rank) return staged;
    const int width = args_.down_is_padded ? svdquant::whole_runs(args_.rank) : args_.rank;
    const int64_t stride = int64_t(width) * kBytes;
    const void* first = ak::advance(
        args_.lora_down, (group * kGroup + lane_ / 4 * kPerPiece) * stride + rank * kBytes);
    const auto read_all = [&](auto read) {
      AK_UNROLL for (int t = 0; t < kTiles; ++t) {
        AK_UNROLL for (int k = 0; k < kPerPiece; ++k) {
          const ak::PackedRun<T> run = read(ak::advance(first, (8 * kPerPiece * t + k) * stride));
          AK_UNROLL for (int w = 0; w < 4 * kTiles; ++w)
            staged.pieces[t][k * kTiles + w / 4].word[w % 4] = run.word[w];
        }
      }
    };
    if (width % ak::kRun == 0) {
      read_all([](const void* address) { return ak::load<ak::PackedRun<T>>(address); });
    } else {
      read_all(
          [&](const void* address) { return ak::load_ragged<kBytes>(address, args_.rank - rank); });
    }
    return staged;
  }

  AK_DEVICE void stage_transposed(const Staged& staged) const {
    const Slot& slot = shared_.down[wave_];
    ak::sync_wave();
    AK_UNROLL for (int t = 0; t < kTiles; ++t) {
      AK_UNROLL for (int r = 0; r < ak::kRun; ++r) {
        const auto& from = staged.pieces[t];
        ak::Bytes16 piece;
        AK_UNROLL for (int w = 0; w < 4; ++w) {
          if constexpr (kBytes == 4) {
            piece.word[w] = from[2 * w + r / 4].word[r % 4];
          } else {
            const uint32_t even = from[2 * w].word[r / 2], odd = from[2 * w + 1].word[r / 2];
            piece.word[w] =
                r % 2 ? ak::pick_bytes<0x7632>(even, odd) : ak::pick_bytes<0x5410>(even, odd);
          }
        }
        const uint32_t rank = lane_ % 4 * ak::kRun + r, within = rank % Mma::kChannels;
        ak::store_shared(tile(slot, t).at(rank - within + Mma::row_of_channel(within), lane_ / 4),
                         piece);
      }
    }
    ak::sync_wave();
  }

  AK_DEVICE void multiply(int slot) {
    // Unrolled, all steps' fragments are read at once, for which only small ones leave room.
    constexpr int kSteps = 8 * kTiles / Mma::kPieces,
                  kUnroll = sizeof(typename Mma::Channels) * kSumColumns <= 32 ? kSteps : 1;
#pragma unroll kUnroll
    for (int step = 0; step < kSteps; ++step) {
      const int t = step * Mma::kPieces / 8, piece = step * Mma::kPieces % 8;
      AK_UNROLL for (int column = 0; column < kSumColumns; ++column) {
        const auto ranks = Mma::load_channels(
            tile(shared_.down[wave_], t).from_row(column * Mma::kChannels), piece);
        AK_UNROLL for (int row = 0; row < kSumRows; ++row) {
          const auto tokens =
              Mma::load_tokens(tile(shared_.x[slot], t).from_row(row * Mma::kTokens), piece);
          Mma::multiply(sums_[row][column], tokens, ranks);
        }
      }
    }
  }

  AK_DEVICE void write_low_rank(int chunks) const {
    ak::sync_wave();
    AK_UNROLL for (int i = 0; i < kSumRows * kSumColumns * Mma::kRuns; ++i) {
      const int run = i % Mma::kRuns, column = i / Mma::kRuns % kSumColumns,
                row = i / Mma::kRuns / kSumColumns;
      float* partial = shared_.down[wave_].partial[row * Mma::kTokens + Mma::token(run)];
      ak::store(partial + column * Mma::kChannels + Mma::first_channel(),
                ak::pack<ak::Dtype::float32>(sums_[row][column][run]));
    }
    ak::sync_block();

    constexpr int kRuns = kRanks / ak::kRun;
    AK_NO_UNROLL for (int i = ak::thread_x(); i < chunks * kRows * kRuns; i += Config::threads) {
      const int chunk = i / (kRows * kRuns), token = i / kRuns % kRows,
                within = i % kRuns * ak::kRun;
      const int rank = first_rank_ + chunk * kRanks + within;
      write_low_rank_run(args_, first_row_ + token, rank, [&](float* total) {
        AK_NO_UNROLL for (int wave = chunk; wave < kWaves; wave += chunks) {
          AK_UNROLL for (int r = 0; r < ak::kRun; ++r)
            total[r] += shared_.down[wave].partial[token][within + r];
        }
      });
    }
  }

  const Args& args_;
  Shared& shared_ = ak::shared_memory<Shared, Config>();
  const int wave_ = ak::wave_index(), lane_ = ak::lane_index(), groups_ = args_.k / kGroup;
  const int first_row_, first_rank_;
  float sums_[kSumRows][kSumColumns][Mma::kRuns][ak::kRun] = {};
};

template <class Config>
AK_DEVICE void quantize(const Args& args) {
  Quantizer<Config, true, Config::ranks>(args, ak::block_x(), ak::block_y()).run();
}

}  // namespace kernels::svdquant_quantize
