// One tile of keys on wgmma. A producer fills a ring of stages by TMA, and each further warpgroup
// attends with one block of queries.
//
// A warpgroup works in sequence: scores, softmax, values. The scores and the values' product then
// share their registers, which leaves room for three warpgroups, and it is they that
// overlap: while one is on the tensor cores, the others take exponentials.
#pragma once

#include "device/sm90_piece_wgmma.h"
#include "device/sm90_tma.h"
#include "softmax.h"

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
  using State = QueryState<kWidth, 16, kBlocks, Natural>;
  using Ring = ak::Ring<Config::stages>;

  // What a task needs besides keys and values. Its scales come by TMA too, so no consumer waits
  // for global memory.
  struct alignas(128) Queries {
    int8_t codes[kConsumers][kBytes];
    float scales[kConsumers][kBlock], value_scales[kWidth];
    Barrier filled, drained;

    AK_DEVICE void fill(const auto& args, int64_t block, int count, int64_t kv_head) {
      filled.expect(count * (kBytes + sizeof(scales[0])) + sizeof(value_scales));
      copy_bytes(shared_address(codes), args.q_codes + block * kBytes, count * kBytes, filled);
      copy_bytes(shared_address(scales), args.q_scales + block * kBlock, count * sizeof(scales[0]),
                 filled);
      copy_bytes(shared_address(value_scales), args.v_scales + kv_head * kWidth,
                 sizeof(value_scales), filled);
    }
  };
  struct Stage {
    int8_t keys[kBlocks][kBytes], values[kBlocks][kBytes];
  };
  struct Shared {
    Queries queries[2];
    Stage tiles[Config::stages];
    alignas(16) float key_scales[Config::stages][kBlocks * kBlockGroups];
    Barrier filled[Fills], drained[Config::stages];

    AK_DEVICE void init() {
      const uint32_t i = thread_x();
      if (i < Fills) filled[i].init(1);
      if (i < Config::stages) drained[i].init(kWarpgroup * kConsumers);
      if (i < 2) queries[i].filled.init(1), queries[i].drained.init(kWarpgroup * kConsumers);
    }

    AK_DEVICE void await_free(Ring ring) { drained[ring.stage].wait(ring.parity ^ 1); }

    // Copies `count` consecutive blocks. What a short tile leaves of an earlier one is masked.
    AK_DEVICE void fill(uint32_t stage, uint32_t barrier, const KeyBlock& block, int count) {
      Barrier& done = filled[barrier];
      constexpr int kScaleBytes = sizeof(float) * kBlockGroups;
      done.expect(count * (2 * kBytes + kScaleBytes));
      copy_bytes(shared_address(tiles[stage].keys), block.keys, count * kBytes, done);
      copy_bytes(shared_address(key_scales[stage]), block.scales, count * kScaleBytes, done);
      copy_bytes(shared_address(tiles[stage].values), block.values, count * kBytes, done);
    }

    // Every thread reads the scales, so every thread arrives: racecheck follows no other order.
    AK_DEVICE void release(uint32_t stage) {
      drained[stage].arrive();
    }
  };

  // The waves of the first warpgroup produce, and hand most of their registers to the others.
  static AK_DEVICE void run(Shared& shared, auto produce, auto consume) {
    shared.init();
    publish_barriers<1>();
    await_previous_kernel();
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
      consume(wave / 4 - 1, wave % 4 * 16);
    }
  }

  // A tile is one filled stage, or several. `weigh(scores, key_scales, weights)` is the softmax.
  template <int Count, class Order = Turns<0>>
  static AK_DEVICE void attend(State& state, SharedAddress queries, Shared& shared,
                              const uint32_t (&stages)[Count], auto weigh, Order turns = {}) {
    constexpr int kTileBlocks = Count * kBlocks;
    float key_scales[kTileBlocks];
    AK_UNROLL for (int b = 0; b < kTileBlocks; ++b) {
      const uint32_t stage = stages[b / kBlocks];
      key_scales[b] = shared.key_scales[stage][State::first_key(b % kBlocks) / kGroup];
    }
    int scores[2][kTileBlocks][kGroup];
    score(scores, queries, shared.tiles, stages);
    Bytes16 weights[2][kTileBlocks];
    weigh(scores, key_scales, weights);
    accumulate(state, weights, shared.tiles, stages, turns, [&] {
      turns.pass();
      AK_UNROLL for (uint32_t stage : stages)
        shared.release(stage);
    });
  }

 private:
  template <int Blocks>
  static AK_DEVICE void score(int (&scores)[2][Blocks][kGroup], SharedAddress queries,
                             const Stage* tiles, const uint32_t* stages) {
    const PieceDescriptor<kBlock> a(queries);
    int sums[Blocks][32];
    wgmma_begin();
    AK_UNROLL for (int piece = 0; piece < kWidth / 16; piece += 2) {
      AK_UNROLL for (int block = 0; block < Blocks; ++block) {
        const PieceDescriptor<kBlock> b(tiles, stages[block / kBlocks]);
        wgmma_scores(sums[block], a.at(0, piece), b.at(0, block % kBlocks * kWidth / 16 + piece),
                     piece == 0);
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    AK_UNROLL for (int block = 0; block < Blocks; ++block) {
      settle(sums[block]);
      AK_UNROLL for (int i = 0; i < 2 * kGroup; ++i) {
        const int row = i / kGroup, key = i % kGroup;
        scores[row][block][key] = sums[block][wgmma_sum_index(row, key / kRun, key % kRun)];
      }
    }
  }

  // 64 channels at a time. Where registers allow, one part is added while the next is multiplied.
  template <int Blocks>
  static AK_DEVICE void accumulate(State& state, const Bytes16 (&weights)[2][Blocks],
                                  const Stage* tiles, const uint32_t* stages, auto turns,
                                  auto release) {
    constexpr int kParts = kWidth / 64, kInFlight = kParts == 2 ? 2 : 1;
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
        // A stage's values follow its keys, which take as many bytes as four pieces a block.
        const PieceDescriptor<kWidth> b(tiles, stages[step / 2 / kBlocks]);
        wgmma_weights(sums[part], operands[step],
                      b.at(64 * part, 4 * kBlocks + 2 * step % (4 * kBlocks)), step == 0);
      }
      wgmma_commit();
    };
    if constexpr (kInFlight == 2) issue(0);
    AK_UNROLL for (int part = 0; part < kParts; ++part) {
      if (part + kInFlight <= kParts) {
        issue(part + kInFlight - 1);
        wgmma_wait<kInFlight - 1>();
      } else {
        wgmma_wait<0>();
      }
      settle(sums[part]);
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
