// How a wave holds a product of tokens and channels, both with K innermost.
//
// On every target a lane ends with runs of eight neighbouring channels of one token, so one
// epilogue serves all. Where the hardware spreads channels otherwise, the tile's rows are
// permuted to undo it: row r of each group of kChannels holds channel channel_of_row(r).
//
// A step covers kPieces 16-byte pieces of K. Both operands take K in the same order, which is all
// that a sum needs, so the layouts do not depend on the element type.
#pragma once

#include "device/floats.h"
#include "device/swizzled_tile.h"
#include "device/wave.h"

namespace ak {

// No matrix unit: each lane takes the dot products of its own token and run.
template <int Pieces>
struct DotLayout {
  static constexpr int kTokens = 8, kChannels = 32, kPieces = Pieces, kRuns = 1;
  using Tokens = Words<4 * Pieces>;
  struct Channels {
    Tokens row[kRun];
  };

  static AK_DEVICE uint32_t channel_of_row(uint32_t row) { return row % 4 * 8 + row / 4; }
  static AK_DEVICE uint32_t row_of_channel(uint32_t c) { return c % 8 * 4 + c / 8; }
  static AK_DEVICE uint32_t token(int) { return lane_index() / 4; }
  static AK_DEVICE uint32_t first_channel() { return lane_index() % 4 * 8; }

  static AK_DEVICE Tokens load_tokens(auto tile, int piece) {
    return load_pieces<Pieces>(tile, token(0), piece);
  }
  static AK_DEVICE Channels load_channels(auto tile, int piece) {
    Channels channels;
    AK_UNROLL for (int i = 0; i < kRun; ++i) {
      const uint32_t row = i % 2 * 4 + lane_index() % 4;
      channels.row[i] = load_pieces<Pieces>(tile.from_row(i / 2 * 8), row, piece);
    }
    return channels;
  }
};

#if AK_HAS_MMA_SYNC
#define AK_DEFINE_LOAD_MATRICES(NAME, OPTION)                                                 \
  AK_DEVICE Bytes16 NAME(SharedAddress row) {                                                 \
    Bytes16 m;                                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" OPTION ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(m.word[0]), "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3])         \
                 : "r"(row)                                                                   \
                 : "memory");                                                                 \
    return m;                                                                                 \
  }
AK_DEFINE_LOAD_MATRICES(load_matrices, "")
AK_DEFINE_LOAD_MATRICES(load_transposed_matrices, ".trans")
#undef AK_DEFINE_LOAD_MATRICES

// Four m16n8 side by side. Each gives a lane two columns of rows lane / 4 and lane / 4 + 8.
struct MmaSyncLayout {
  static constexpr int kTokens = 16, kChannels = 32, kPieces = 2, kRuns = 2;
  using Tokens = Bytes16;
  struct Channels {
    Bytes16 half[2];
  };

  static AK_DEVICE uint32_t channel_of_row(uint32_t row) {
    return row % 8 / 2 * 8 + row / 8 * 2 + row % 2;
  }
  static AK_DEVICE uint32_t row_of_channel(uint32_t channel) { return channel_of_row(channel); }
  static AK_DEVICE uint32_t token(int run) { return lane_index() / 4 + 8 * run; }
  static AK_DEVICE uint32_t first_channel() { return lane_index() % 4 * 8; }

  static AK_DEVICE Tokens load_tokens(auto tile, int piece) {
    return load_matrices(tile.at(lane_index() % 16, piece + lane_index() / 16));
  }
  static AK_DEVICE Channels load_channels(auto tile, int piece) {
    const uint32_t lane = lane_index(), row = lane % 8 + lane / 16 * 8;
    return {load_matrices(tile.at(row, piece + lane / 8 % 2)),
            load_matrices(tile.from_row(16).at(row, piece + lane / 8 % 2))};
  }

  // From 16 rows of 16-bit elements with the channels innermost. These are not permuted, so sum i
  // is that of channel 8 (i / 2) + 2 (lane % 4) + i % 2.
  static AK_DEVICE Channels load_transposed(auto tile, int piece) {
    const uint32_t row = lane_index() % 16, own = piece + lane_index() / 16;
    return {load_transposed_matrices(tile.at(row, own)),
            load_transposed_matrices(tile.at(row, own + 2))};
  }
};

// sums += a * b for one MmaSyncLayout step. SUM is the asm constraint of an accumulator.
#define AK_MMA_SYNC(SHAPE, TYPES, SUM, sums, a, b)                                   \
  AK_UNROLL for (int i = 0; i < kRun; i += 2) {                                      \
    asm("mma.sync.aligned." SHAPE ".row.col." TYPES                                  \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
        : SUM(sums[0][i]), SUM(sums[0][i + 1]), SUM(sums[1][i]), SUM(sums[1][i + 1]) \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]),            \
          "r"(b.half[i / 4].word[i % 4]), "r"(b.half[i / 4].word[i % 4 + 1]));       \
  }

#elif AK_HAS_WMMA11 || AK_HAS_WMMA12
template <class T, int Count>
using Vector = T __attribute__((ext_vector_type(Count)));
template <int Count>
using IntVector = Vector<int, Count>;

// Channels are the instruction's rows, of which a lane holds eight. RDNA3 gives a half-wave the
// even or the odd ones and wants the same operands in both halves; RDNA4 splits K between them.
template <int Pieces>
struct WmmaLayout {
#if AK_HAS_WMMA12
  static constexpr int kHalves = 2;
  static AK_DEVICE uint32_t channel_of_row(uint32_t row) { return row; }
  static AK_DEVICE uint32_t row_of_channel(uint32_t channel) { return channel; }
#else
  static constexpr int kHalves = 1;
  static AK_DEVICE uint32_t channel_of_row(uint32_t row) { return row % 2 * 8 + row / 2; }
  static AK_DEVICE uint32_t row_of_channel(uint32_t c) { return c % 8 * 2 + c / 8; }
#endif
  static constexpr int kTokens = 16, kChannels = 16, kPieces = Pieces, kRuns = 1;
  using Tokens = Words<4 * Pieces / kHalves>;
  using Channels = Tokens;

  static AK_DEVICE uint32_t token(int) { return lane_index() % 16; }
  static AK_DEVICE uint32_t first_channel() { return lane_index() / 16 * 8; }

  static AK_DEVICE Tokens load_tokens(auto tile, int piece) {
    return load_pieces<Pieces / kHalves>(tile, token(0), piece + lane_index() / 16 % kHalves);
  }
  static AK_DEVICE Channels load_channels(auto tile, int piece) { return load_tokens(tile, piece); }

  // Applies sums = instruction(channels, tokens, sums) to each Operand-sized part of a step.
  template <class Operand, class Sum>
  static AK_DEVICE void apply(Sum (&sums)[kRuns][kRun], const Tokens& tokens,
                             const Channels& channels, auto instruction) {
    struct Parts {
      Operand part[sizeof(Tokens) / sizeof(Operand)];
    };
    const auto a = bit_cast<Parts>(channels), b = bit_cast<Parts>(tokens);
    auto c = bit_cast<Vector<Sum, kRun> >(sums[0]);
    AK_UNROLL for (uint32_t i = 0; i < sizeof(Tokens) / sizeof(Operand); ++i) {
      c = instruction(a.part[i], b.part[i], c);
    }
    AK_UNROLL for (int i = 0; i < kRun; ++i)
      sums[0][i] = c[i];
  }
};
#endif

}  // namespace ak
