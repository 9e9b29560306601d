// One tile of keys on wgmma. A producer fills a ring of stages by TMA, and each further warpgroup
// attends with one block of queries.
//
// A warpgroup works in sequence: scores, softmax, values. The scores and the values' product then
// share their registers, which leaves room for three warpgroups, and it is they that
// overlap: while one is on the tensor cores, the others take exponentials.
#pragma once

#include "device/sm90_piece_wgmma.h"
#include "device/sm90_tma.h"
#include "query_state.h"

namespace ak::attention {

// Warpgroups that take turns at the values' product cannot fall into step, and so all wait for the
// same unit. Each must meet every tile. With no members there is no order.
template <int Members>
struct Turns {
  int member = 0;

  AK_DEVICE void begin() const {
    if (member == Members - 1) pass();
  }
  AK_DEVICE void take() const {
    if constexpr (Members > 0) sync_threads<2 * kWarpgroup>(1 + member);
  }
  AK_DEVICE void pass() const {
    if constexpr (Members > 0) signal_threads<2 * kWarpgroup>(1 + (member + 1) % Members);
  }
};

// Config gives width, query_blocks, key_blocks (in a tile) and stages. The copies take turns at
// `Fills` barriers.
template <class Config, bool Natural, int Fills = Config::stages>
struct WarpgroupProducts {
  static constexpr int kWidth = Config::width, kBlocks = Config::key_blocks;
  static constexpr int kBytes = kBlock * kWidth, kConsumers = Config::query_blocks;
  static constexpr int kOffset = 0;
  using State = QueryState<kWidth, 16, Natural>;
  using Ring = ak::Ring<Config::stages>;
  using Block = KeyBlock<kWidth>;
  using Queries = PieceDescriptor<kBlock>;
  using Stage = Block[kBlocks];

  // `Header` is what a task needs besides keys and values. Two take turns.
  template <class Header>
  struct Shared {
    struct alignas(128) Task : Header {
      Barrier filled, drained;
    } tasks[2];
    alignas(128) Stage tiles[Config::stages];
    Barrier filled[Fills], drained[Config::stages];

    AK_DEVICE void init() {
      const uint32_t i = thread_x();
      if (i < Fills) filled[i].init(1);
      if (i < Config::stages) drained[i].init(kWarpgroup * kConsumers);
      if (i < 2) tasks[i].filled.init(1), tasks[i].drained.init(kWarpgroup * kConsumers);
    }

    AK_DEVICE void await_free(Ring ring) { drained[ring.stage].wait(ring.parity ^ 1); }

    AK_DEVICE void fill(uint32_t stage, uint32_t barrier, const Block* blocks) {
      filled[barrier].expect(sizeof(Stage));
      copy_bytes(shared_address(tiles[stage]), blocks, sizeof(Stage), filled[barrier]);
    }

    // Every thread reads the steps, so every thread arrives: racecheck follows no other order.
    AK_DEVICE void release(uint32_t stage) {
      drained[stage].arrive();
    }
  };

  // The waves of the first warpgroup produce, and hand most of their registers to the others.
  // They await the previous kernel themselves.
  static AK_DEVICE void run(auto& shared, auto produce, auto consume) {
    shared.init();
    publish_barriers<1>();
    // With one consumer, two thread blocks share a processor.
    constexpr int kLaunched = kConsumers == 1 ? 128 : 512 / (kConsumers + 1) / 8 * 8;
    constexpr int kKept = kConsumers == 1 ? 56 : kConsumers == 2 ? 24 : 32;
    constexpr int kClaimed = (kLaunched * (kConsumers + 1) - kKept) / kConsumers / 8 * 8;
    const uint32_t wave = wave_index();
    if (wave < 4) {
      release_registers<kKept>();
      produce(wave);
    } else {
      claim_registers<kClaimed>();
      await_previous_kernel();
      consume(wave / 4 - 1, wave % 4 * 16);
    }
  }

  // A tile is one filled stage, or two. `weigh(scores, steps, weights)` is the softmax.
  template <int Count, class Order = Turns<0>>
  static AK_DEVICE void attend(State& state, Queries queries, auto& shared,
                              const uint32_t (&stages)[Count], auto weigh, Order turns = {}) {
    constexpr int kTileBlocks = Count * kBlocks;
    const TileSteps<kTileBlocks> steps(
        [&](int b) { return &shared.tiles[stages[b / kBlocks]][b % kBlocks]; });
    int scores[2][kTileBlocks][kGroup];
    score<false>(scores, queries, shared.tiles, stages);
    Bytes16 weights[2][kTileBlocks];
    weigh(scores, steps, weights);
    accumulate(state, weights, shared.tiles, stages, turns, [&] {
      turns.pass();
      AK_UNROLL for (uint32_t stage : stages)
        shared.release(stage);
    });
  }

  // When `Refining`, the stages hold the keys' low bytes, and scores = 256 scores + their product.
  template <bool Refining, int Blocks>
  static AK_DEVICE void score(int (&scores)[2][Blocks][kGroup], Queries queries, const Stage* tiles,
                             const uint32_t* stages) {
    int sums[Blocks][32];
    const auto for_each_score = [&](int block, auto body) {
      AK_UNROLL for (int i = 0; i < 2 * kGroup; ++i) {
        const int row = i / kGroup, key = i % kGroup;
        body(scores[row][block][key], sums[block][wgmma_sum_index(row, key / kRun, key % kRun)]);
      }
    };
    AK_UNROLL for (int block = 0; block < Blocks * Refining; ++block) {
      for_each_score(block, [](int& score, int& sum) { sum = score * 256; });
      settle(sums[block]);
    }
    wgmma_begin();
    AK_UNROLL for (int piece = 0; piece < kWidth / 16; piece += 2) {
      AK_UNROLL for (int block = 0; block < Blocks; ++block) {
        const PieceDescriptor<kBlock> b(tiles, stages[block / kBlocks]);
        wgmma_scores(sums[block], queries.at(0, piece),
                     b.at(0, piece, block % kBlocks * sizeof(Block)), piece == 0 && !Refining);
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    AK_UNROLL for (int block = 0; block < Blocks; ++block) {
      settle(sums[block]);
      for_each_score(block, [](int& score, int& sum) { score = sum; });
    }
  }

 private:
  // 64 channels at a time. Where registers allow, one part is added while the next is multiplied.
  template <int Blocks>
  static AK_DEVICE void accumulate(State& state, const Bytes16 (&weights)[2][Blocks],
                                  const Stage* tiles, const uint32_t* stages, auto turns,
                                  auto release) {
    constexpr int kParts = kWidth / 64, kInFlight = kParts == 2 ? 2 : 1;
    constexpr int kValueSteps = Blocks / kBlocks;
    Bytes16 operands[2 * Blocks];
    AK_UNROLL for (int step = 0; step < 2 * Blocks; ++step) {
      const auto group = [&](int row, int) { return weights[row][step / 2]; };
      operands[step] = WeightMma::operand(group, step % 2 * 2);
      settle(operands[step].word);
    }
    int sums[kParts][32];
    turns.take();
    const auto issue = [&](int part) {
      wgmma_begin();
      AK_UNROLL for (int step = 0; step < 2 * Blocks; ++step) {
        const PieceDescriptor<kWidth> b(tiles, stages[step / 2 / kBlocks]);
        const uint32_t values = step / 2 % kBlocks * sizeof(Block) + kBytes;
        wgmma_weights(sums[part], operands[step], b.at(64 * part, step % 2 * 2, values), step == 0);
      }
      wgmma_commit();
    };
    if constexpr (kInFlight == 2) issue(0);
    AK_UNROLL for (int part = 0; part < kParts; ++part) {
      if (part + kInFlight <= kParts) {
        issue(part + kInFlight - 1);
        if (kInFlight == 1 && part == 0) state.template count<kValueSteps>(weights);
        wgmma_wait<kInFlight - 1>();
      } else {
        wgmma_wait<0>();
      }
      settle(sums[part]);
      // From a zero that only the product gives, or ptxas would stall the other with shuffles.
      if (kInFlight == 2 && part == 0) state.template count<kValueSteps>(weights, sums[0][0] >> 24);
      if (part == kParts - 1) release();
      AK_UNROLL for (int i = 0; i < 32; ++i) {
        const int row = i / 16, run = i / kRun % 2;
        state.add(row, 2 * part + run, i % kRun, sums[part][wgmma_sum_index(row, run, i % kRun)]);
      }
      if (kInFlight == 1 && part < kParts - 1) finish_sums(state.sums, 2 * part, 2);
    }
  }
};

}  // namespace ak::attention
