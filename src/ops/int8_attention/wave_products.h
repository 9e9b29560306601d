// One tile of keys on mma.sync, WMMA or dot4: a thread block stages it, and each wave multiplies.
//
// K and V take turns. V arrives while the scores are computed, and the next K while V is used.
#pragma once

#include "query_state.h"

namespace ak::attention {

// Config gives width, query_blocks, key_blocks (in a tile) and wave_queries. `Parts` waves find the
// same weights, and share out the values' channels.
template <class Config, bool Natural, int Parts = 1>
class WaveProducts {
  static constexpr int kWidth = Config::width, kBlocks = Config::key_blocks;
  static constexpr int kBytes = kBlock * kWidth, kBlockWaves = kBlock / Config::wave_queries;
  using Mma = Int8Mma;
  using Loader = FlatLoader<kBytes, Config::threads>;

 public:
  using State = QueryState<kWidth / Parts, Config::wave_queries, Natural>;
  using Tile = TileSteps<kBlocks>;
  using Scores = int[State::kRows][Tile::kGroups][kGroup];
  using Weights = Bytes16[State::kRows][Tile::kGroups];
  static constexpr int kOffset = kRounderBits;
  struct Shared {
    int8_t keys[kBlocks][kBytes], values[kBlocks][kBytes], queries[Config::query_blocks][kBytes];
  };

  AK_DEVICE explicit WaveProducts(Shared& shared) : first_(first_shared_address(&shared)) {}

  // Which of the thread block's query blocks this wave serves, and where in it.
  const int member = wave_index() / Parts / kBlockWaves;
  const int first_query = wave_index() / Parts % kBlockWaves * Config::wave_queries;
  const int first_channel = wave_index() % Parts * (kWidth / Parts);

  // `codes(i)` is the address of query block i.
  AK_DEVICE void copy_queries(auto codes) {
    AK_UNROLL for (int i = 0; i < Config::query_blocks; ++i) {
      loaders_[0].fetch(query_tile(i), codes(i));
      loaders_[0].land(query_tile(i));
    }
  }

  // `block(b)` points to a tile's KeyBlock b.
  AK_DEVICE void begin(auto block) {
    fetch_keys(key_tile_, block);
  }

  // All waves take part in the copies, and those that are `active` in the products.
  // `weigh(scores, steps, weights)` is the softmax.
  AK_DEVICE void attend(State& state, auto block, auto next_block, bool active, auto weigh) {
    land(key_tile_);
    const Tile steps(block);
    fetch_values(block);
    Weights weights;
    if (active) {
      Scores scores;
      score<false>(scores);
      weigh(scores, steps, weights);
      state.template count<1>(weights);
    }
    land(value_tile());
    fetch_keys(key_tile_, next_block);
    if (active) accumulate(state, weights);
  }

  // From within the softmax, by all waves: scores = 256 scores + those of the keys' `low(b)` bytes.
  AK_DEVICE void refine(Scores& scores, auto low) {
    sync_block();
    AK_UNROLL for (int b = 0; b < kBlocks; ++b) {
      Loader loader;
      loader.fetch(key_tile_ + b * kBytes, low(b));
      loader.land(key_tile_ + b * kBytes);
    }
    end_fetch_group();
    await_fetch_groups<0>();
    sync_block();
    score<true>(scores);
  }

  // For a pass without values, in place of attend(). Calls `use(scores, steps)`.
  AK_DEVICE void only_score(auto block, auto next_block, auto use) {
    land(key_tile_);
    const Tile steps(block);
    // The two tiles swap roles, so that the next keys can arrive meanwhile.
    fetch_keys(key_tile_ + spare_, next_block);
    Scores scores;
    score<false>(scores);
    use(scores, steps);
    key_tile_ += spare_;
    spare_ = -spare_;
  }

  // Before the block ends or its shared memory is reused.
  AK_DEVICE void end() {
    await_fetch_groups<0>();
  }

 private:
  AK_DEVICE SharedAddress value_tile() const { return first_ + kBlocks * kBytes; }
  AK_DEVICE SharedAddress query_tile(int i) const { return first_ + (2 * kBlocks + i) * kBytes; }

  AK_DEVICE void fetch(SharedAddress tile, auto codes) {
    AK_UNROLL for (int b = 0; b < kBlocks; ++b)
      loaders_[b].fetch(tile + b * kBytes, codes(b));
    end_fetch_group();
  }
  AK_DEVICE void fetch_keys(SharedAddress tile, auto block) {
    fetch(tile, [&](int b) { return block(b)->keys; });
  }
  AK_DEVICE void fetch_values(auto block) {
    fetch(value_tile(), [&](int b) { return block(b)->values; });
  }

  AK_DEVICE void land(SharedAddress tile) {
    await_fetch_groups<0>();
    AK_UNROLL for (int b = 0; b < kBlocks; ++b)
      loaders_[b].land(tile + b * kBytes);
    sync_block();
  }

  template <bool Refining>
  AK_DEVICE void score(Scores& scores) {
    constexpr int kColumns = 2 * Tile::kGroups, kBlockColumns = kColumns / kBlocks;
    int sums[kColumns][State::kTiles][Mma::kRuns][kRun];
    const auto for_each_score = [&](auto body) {
      for_each_sum([&](int row, int i) {
        AK_UNROLL for (int column = 0; column < kColumns; ++column) {
          body(scores[row][column / 2][column % 2 * kRun + i],
               sums[column][row / Mma::kRuns][row % Mma::kRuns][i]);
        }
      });
    };
    for_each_score([](int& score, int& sum) {
      sum = Refining ? uint32_t(score - kOffset) * 256 + kOffset : kOffset;
    });
    const auto queries = PieceTile<kBlock>{query_tile(member)}.from_row(first_query);
    // Unrolled, many operands would be loaded long before their products, and spill.
    constexpr int kUnrolled = sizeof(Mma::Channels) > 32   ? 1
                              : Mma::kPieces == 1          ? 2
                              : kAsyncCopy && kWidth > 128 ? 4
                                                           : kWidth;
    _Pragma("unroll kUnrolled") for (int piece = 0; piece < kWidth / 16; piece += Mma::kPieces) {
      Mma::Tokens tokens[State::kTiles];
      AK_UNROLL for (int tile = 0; tile < State::kTiles; ++tile)
        tokens[tile] = Mma::load_tokens(queries.from_row(tile * Mma::kTokens), piece);
      AK_UNROLL for (int column = 0; column < kColumns; ++column) {
        const PieceTile<kBlock> keys{key_tile_ + column / kBlockColumns * kBytes};
        const auto operand =
            Mma::load_channels(keys.from_row(column % kBlockColumns * Mma::kChannels), piece);
        AK_UNROLL for (int tile = 0; tile < State::kTiles; ++tile)
          Mma::multiply(sums[column][tile], tokens[tile], operand);
      }
      keep_order();
    }
    for_each_score([](int& score, int& sum) { score = sum; });
  }

  AK_DEVICE void accumulate(State& state, const Weights& weights) {
    constexpr int kBlockSteps = 4 / Mma::kPieces, kSteps = kBlocks * kBlockSteps;
    Bytes16 operands[kSteps][State::kTiles];
    AK_UNROLL for (int step = 0; step < kSteps; ++step) {
      AK_UNROLL for (int tile = 0; tile < State::kTiles; ++tile) {
        const auto group = [&](int run, int index) {
          return weights[tile * Mma::kRuns + run][step / kBlockSteps * WeightMma::kGroups + index];
        };
        operands[step][tile] = WeightMma::operand(group, step % kBlockSteps * Mma::kPieces);
      }
    }

    // The blocks of a tile follow each other, and so do their pieces.
    const PieceTile<kWidth> values{value_tile() + 16 * first_channel};
    AK_UNROLL for (int run = 0; run < State::kRuns; ++run) {
      WeightMma::Sums sums[State::kTiles] = {};
      AK_UNROLL for (int step = 0; step < kSteps; ++step) {
        const auto operand =
            Mma::load_channels(values.from_row(run * Mma::kChannels), step * Mma::kPieces);
        AK_UNROLL for (int tile = 0; tile < State::kTiles; ++tile)
          WeightMma::multiply(sums[tile], operands[step][tile], operand);
        if (sizeof(operand) > 32) keep_order();
      }
      for_each_sum([&](int row, int i) {
        state.add(row, run, i, sums[row / Mma::kRuns][row % Mma::kRuns][i]);
      });
      finish_sums(state.sums, run, 1);
    }
  }

  static AK_DEVICE void for_each_sum(auto body) {
    AK_UNROLL for (int i = 0; i < State::kRows * kRun; ++i)
      body(i / kRun, i % kRun);
  }

  const SharedAddress first_;
  SharedAddress key_tile_ = first_;
  int spare_ = kBlocks * kBytes;
  Loader loaders_[kBlocks];
};

}  // namespace ak::attention
