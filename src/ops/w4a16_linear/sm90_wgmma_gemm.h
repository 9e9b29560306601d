// The wgmma kernel. One wave feeds a ring of stages by TMA. Each warpgroup dequantizes its
// channels into registers, as the instruction's rows, and the tokens are the columns.
//
// A thread's two rows are neighbouring channels, so one word holds both their scales, and one
// word both their results.
#pragma once

#include "device/int4_group.h"
#include "device/sm90_tma.h"
#include "device/sm90_wgmma_registers.h"
#include "device/tile_order.h"
#include "sm90_results.h"

namespace kernels::w4a16_gemm {

template <class Config>
class WgmmaGemm {
  static constexpr ak::Dtype T = Config::dtype;
  static constexpr int kTokens = Config::tile_m, kChannels = Config::tile_n;
  static constexpr int kDepth = Config::tile_k, kStages = Config::stages;
  static constexpr int kTeams = Config::teams, kTeamWaves = kChannels / kWaveChannels;
  static constexpr int kWaves = kTeams * kTeamWaves;
  // With only 32 channels, a warpgroup holds two teams. The instruction then multiplies both by
  // the tokens of both, and each keeps its own half of the sums.
  static constexpr int kSharing = kTeamWaves < 4 ? 4 / kTeamWaves : 1;
  static constexpr int kPiece = 32, kPieces = kDepth / kPiece, kRowBytes = kDepth / 2;
  static constexpr int kOwnPieces = kPieces / kTeams;
  static constexpr int kBox = 64;     // the tokens' 128-byte rows
  static constexpr int kAhead = 512;  // the columns to prefetch
  static constexpr bool kSplits = Config::max_split > 1;
  static constexpr bool kTradesRegisters = kTokens == 256;
  using Results = ResultsFor<Config, kSplits>;

  struct Stage {
    uint16_t tokens[kDepth / kBox][kTokens * kBox];
    uint8_t codes[kChannels * kRowBytes];
  };
  struct Terms {
    uint16_t scales[kPieces][kChannels], zeros[kPieces][kChannels];
  };
  struct Shared {
    Stage stages[kStages];
    typename Results::Buffer results;
    Terms terms[kStages];
    ak::Barrier filled[kStages], drained[kStages], received[kTeamWaves];
  };
  static_assert(kSharing == 1 || kOwnPieces * kPiece == kBox,
                "teams that share have adjacent boxes");
  static_assert(sizeof(Stage) % 1024 == 0, "swizzles follow the address");

  // What a thread reads of one piece.
  struct Packed {
    ak::Bytes16 codes[2];
    uint32_t scales, zeros;
  };

 public:
  AK_DEVICE explicit WgmmaGemm(const Args& args) : args_(args), groups_(args) {
    const uint32_t steps = ak::ceil_div(args.k, kDepth), rank = ak::block_x() % split_;
    first_column_ = steps * rank / split_ * kDepth;
    end_column_ = steps * (rank + 1) / split_ * kDepth;
  }

  AK_DEVICE void run(const auto& maps) {
    const uint32_t wave = ak::wave_index();
    if (wave == kWaves && ak::elect_one()) {
      AK_UNROLL for (int stage = 0; stage < kStages; ++stage) {
        shared_.filled[stage].init(1);
        shared_.drained[stage].init(kWaves);
      }
      AK_UNROLL for (auto& barrier : shared_.received)
        barrier.init(1 + (kTeams - 1) * ak::kWave);
    }
    ak::publish_barriers<Config::max_split>();

    if (wave >= kWaves) {
      if constexpr (kTradesRegisters) ak::release_registers<40>();
      if (wave == kWaves && ak::elect_one()) produce(maps);
    } else {
      if constexpr (kTradesRegisters) ak::claim_registers<232>();
      consume(maps, wave % kTeamWaves, kTeams > 1 ? wave / kTeamWaves : 0);
    }
  }

 private:
  // A cluster that splits K has one tile. Otherwise blocks are persistent.
  AK_DEVICE void for_each_tile(auto body) const {
    const int rows = ak::ceil_div(args_.m, kTokens), columns = ak::ceil_div(args_.n, kChannels);
    uint32_t index = ak::block_x() / split_;
    AK_NO_UNROLL do {
      const auto tile = ak::tile_in_band_order<2048 / kTokens>(index, rows, columns);
      // TMA fills rows past the end slowly, so the last tile moves up. The rows that it shares with
      // the one before are written twice, with the same bits.
      body(ak::min(tile.row * kTokens, ak::max(args_.m - kTokens, 0)), tile.column * kChannels);
    } while (!kSplits && (index += ak::grid_size(0)) < rows * columns);
  }

  AK_DEVICE void produce(const auto& maps) {
    const uint32_t term_bytes = (groups_.of(kDepth - 1) + 1) * kChannels * (args_.wzeros ? 4 : 2);
    const uint32_t bytes =
        ak::min(args_.m, kTokens) * kDepth * 2 + sizeof(Stage::codes) + term_bytes;
    ak::Ring<kStages> ring;
    bool first = true;
    for_each_tile([&](int token, int channel) {
      if (first) {
        prefetch(maps, channel);
        ak::await_previous_kernel();
        first = false;
      }
      AK_NO_UNROLL for (int column = first_column_; column < end_column_; column += kDepth) {
        Stage& stage = shared_.stages[ring.stage];
        Terms& terms = shared_.terms[ring.stage];
        ak::Barrier& filled = shared_.filled[ring.stage];
        const int group = groups_.of(column);
        shared_.drained[ring.stage].wait(ring.parity ^ 1);
        filled.expect(bytes);
        ak::copy_box(ak::shared_address(stage.codes), maps.codes, {column / 2, channel}, filled);
        ak::copy_box(ak::shared_address(terms.scales), maps.scales, {channel, group}, filled);
        if (args_.wzeros) {
          ak::copy_box(ak::shared_address(terms.zeros), maps.zeros, {channel, group}, filled);
        }
        AK_UNROLL for (int box = 0; box < kDepth / kBox; ++box) {
          ak::copy_box(ak::shared_address(stage.tokens[box]), maps.tokens,
                       {column + box * kBox, token}, filled);
        }
        ring.next();
      }
    });
  }

  // The previous kernel may still be writing any input, so they come no nearer than L2.
  AK_DEVICE void prefetch(const auto& maps, int channel) const {
    ak::prefetch_map(maps.tokens);
    prefetch_small_operands(args_, channel, kSplits ? kTokens : 0);
    const int end = ak::min(end_column_, first_column_ + kAhead);
    AK_NO_UNROLL for (int column = first_column_; column < end; column += kDepth) {
      const int group = groups_.of(column);
      ak::prefetch_plane(maps.codes, {column / 2, channel});
      ak::prefetch_plane(maps.scales, {channel, group});
      if (args_.wzeros) ak::prefetch_plane(maps.zeros, {channel, group});
    }
  }

  AK_DEVICE void consume(const auto& maps, uint32_t wave, uint32_t team) {
    const int own = wave * kWaveChannels + ak::lane_index() / 4 * 2;
    ak::Ring<kStages> ring;
    Sums<Config> sums;
    ak::await_previous_kernel();
    for_each_tile([&](int token, int channel) {
      Results results(args_, token, channel + own);
      multiply(sums, ring, own, team);
      if constexpr (kSplits) {
        results.store(sums, shared_.results, shared_.received[wave], wave, team);
      } else {
        results.store(sums, shared_.results, maps.out, wave);
      }
    });
    if constexpr (!kSplits) ak::await_sent_boxes();
  }

  AK_DEVICE void multiply(Sums<Config>& own_sums, ak::Ring<kStages>& ring, int own, uint32_t team) {
    constexpr int kBatch = Config::batch;
    const uint32_t first_piece = team * kOwnPieces,
                   first_box = team / kSharing * kSharing * kOwnPieces / 2;
    uint32_t sums[kSharing * kTokens / 2], held = 0;
    AK_NO_UNROLL for (int column = first_column_; column < end_column_; column += kDepth) {
      const bool begun = column > first_column_;
      const Stage& stage = shared_.stages[ring.stage];
      const uint64_t tokens = ak::matrix_descriptor(ak::shared_address(stage.tokens[first_box]));
      shared_.filled[ring.stage].wait(ring.parity);
      Packed packed[kBatch];
      AK_UNROLL for (int i = 0; i < kBatch; ++i)
        packed[i] = read(ring.stage, own, first_piece + i);

      // Each batch of pieces is dequantized while the one before it is multiplied, which is
      // still reading its registers. So the last batch of a stage must not also be the first.
      static_assert(kOwnPieces % (2 * kBatch) == 0);
      AK_UNROLL for (int piece = 0; piece < kOwnPieces; piece += kBatch) {
        uint32_t rows[kBatch][2][4];
        AK_UNROLL for (int i = 0; i < kBatch; ++i) {
          dequantize(rows[i], packed[i]);
          if (piece + kBatch < kOwnPieces)
            packed[i] = read(ring.stage, own, first_piece + piece + kBatch + i);
        }
        ak::wgmma_begin();
        AK_UNROLL for (int i = 0; i < 2 * kBatch; ++i) {
          const int step = 2 * piece + i,
                    offset = step / 4 * sizeof(stage.tokens[0]) + step % 4 * 32;
          ak::wgmma_from_registers<T>(sums, rows[i / 2][i % 2], tokens + offset / 16,
                                      begun || step > 0);
        }
        ak::wgmma_commit();
        ak::wgmma_wait<1>();
        if (piece == 0 && begun) release(held);
      }
      held = ring.stage;
      ring.next();
    }
    ak::wgmma_wait<0>();
    ak::settle(sums);
    release(held);
    AK_UNROLL for (int i = 0; i < kTokens / 2; ++i)
      own_sums[i] = team % kSharing ? sums[(kSharing - 1) * kTokens / 2 + i] : sums[i];
  }

  AK_DEVICE Packed read(uint32_t stage, uint32_t own, uint32_t piece) const {
    const Terms& terms = shared_.terms[stage];
    const uint32_t group = groups_.of(piece * kPiece);
    Packed packed;
    AK_UNROLL for (int r = 0; r < 2; ++r) {
      const uint32_t row = own + r, swizzle = row / (128 / kRowBytes) % kPieces;
      packed.codes[r] = ak::load<ak::Bytes16>(shared_.stages[stage].codes + row * kRowBytes +
                                              16 * (piece ^ swizzle));
    }
    packed.scales = ak::load<uint32_t>(&terms.scales[group][own]);
    packed.zeros = args_.wzeros ? ak::load<uint32_t>(&terms.zeros[group][own]) : 0;
    return packed;
  }

  // The four threads of a row read the same words, and each takes one byte of them.
  AK_DEVICE void dequantize(uint32_t (&rows)[2][4], const Packed& packed) const {
    AK_UNROLL for (int r = 0; r < 2; ++r) {
      const ak::Int4Group<T> group(format_of(args_), packed.scales, packed.zeros, r);
      AK_UNROLL for (int word = 0; word < 4; ++word) {
        rows[word / 2][word % 2 * 2 + r] =
            group.pair(packed.codes[r].word[word], ak::lane_index() % 4);
      }
    }
    ak::settle(rows[0]);
    ak::settle(rows[1]);
  }

  AK_DEVICE void release(uint32_t stage) {
    if (ak::lane_index() == 0) shared_.drained[stage].arrive();
  }

  const Args& args_;
  const Groups groups_;
  Shared& shared_ = ak::shared_memory<Shared, Config>();
  const uint32_t split_ = kSplits ? ak::cluster_blocks() : 1;
  int first_column_, end_column_;
};

template <class Config>
AK_DEVICE void wgmma_gemm(const Args& args, const auto& maps) {
  WgmmaGemm<Config>(args).run(maps);
}

}  // namespace kernels::w4a16_gemm
