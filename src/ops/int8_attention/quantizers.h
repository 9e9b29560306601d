// From a wave's 16 tokens to their codes and steps. `first` is their place in the block.
#pragma once

#include "row_group.h"

namespace ak::attention {

// A query's scale takes in the softmax scale and both rotations' norms. Its codes take the sign,
// so that a larger score is always a larger logit.
template <int Width>
AK_DEVICE void quantize_queries(RowGroup<Width>& group, int8_t* codes, float* scales, int first,
                                float scale) {
  group.rotate();
  const float step = step_for(group.magnitude());
  const float factor = scale < 0 ? -reciprocal(step) : reciprocal(step);
  const int query = first + group.token();
  group.store_row(codes, query, factor);
  if (lane_index() % 2 == 0) scales[query] = step * abs(scale / kRotated<Width>);
}

struct KeyRule {
  bool marks_absent;           // or else the kernel knows where the keys end
  int8_t* low_bytes;           // a block for what rounding leaves, if wanted
  float coarsest = kInfinity;  // a step above this needs the low bytes
};

template <int Width>
AK_DEVICE void quantize_keys(RowGroup<Width>& group, KeyBlock<Width>& block, int first,
                             const KeyRule& rule) {
  constexpr float kWidestRange = 4;
  group.rotate();
  const float magnitude = group.magnitude();
  const auto [least, largest] = group.range(magnitude);
  const bool refined = rule.low_bytes && step_for(largest) > rule.coarsest;
  const bool apart = refined || !(largest <= kWidestRange * least) ||
                     (rule.marks_absent && group.live_count() < kGroup);
  const uint32_t key = first + group.token();
  const float step = step_for(apart ? magnitude : largest);
  const float factor = group.live ? reciprocal(step) : 0;
  group.store_row(block.keys, row_of_key(key), factor, rule.low_bytes);
  // A group beside a NaN may hold anything.
  const uint32_t flag = refined || (rule.low_bytes && largest != largest) ? kRefined : 0;
  const uint32_t bits = (bit_cast<uint32_t>(step) & ~kRefined) | flag;
  const float own = marked(group.live ? bit_cast<float>(bits) : 0.0f);
  if (lane_index() % 2 == 0) block.steps.keys[key] = apart ? own : step;
}

// Which of a tile's tokens a query may see.
enum class Sight { all, first_few, any };

// The values of `Blocks` neighbouring blocks share a step, and are transposed in shared memory.
// The thread block has four waves for each.
template <int Width, int Blocks>
class ValueQuantizer {
  using Group = RowGroup<Width>;
  static constexpr int kWaves = Blocks * kBlockGroups;

 public:
  AK_DEVICE void quantize(Group& group, KeyBlock<Width>* blocks, Sight sight) {
    const float magnitude = group.magnitude();
    const float shared_step = find_shared_step(group, magnitude, sight);
    const uint32_t wave = wave_index(), token = wave % kBlockGroups * kGroup + group.token();
    KeyBlock<Width>& block = blocks[wave / kBlockGroups];
    auto& rows = codes_[wave / kBlockGroups];
    const float step = shared_step ? shared_step : step_for(magnitude);
    const auto code = [factor = reciprocal(step)](float x) { return x * factor; };
    AK_UNROLL for (int run = 0; run < group.kRuns; ++run) {
      store(&rows[token][(group.channel() + kRun * group.place(run)) / 4],
            Words<2>{group.codes(run * kRun, code) ^ kValueZero * 0x01010101u,
                     group.codes(run * kRun + 4, code) ^ kValueZero * 0x01010101u});
    }
    if (lane_index() % 2 == 0) block.steps.values[token] = shared_step ? step : marked(step);
    sync_block();
    for (uint32_t i = thread_x() % (kBlockGroups * kWave); i < Width; i += kBlockGroups * kWave)
      transpose(rows, block.values, i / (Width / 4), i % (Width / 4));
  }

 private:
  using Rows = uint32_t[kBlock][Width / 4 + 2];  // the padding spreads tokens over the banks
  struct alignas(16) Summary {
    float least, largest, sum, count;
  };

  // Zero if a shared step would be too coarse for some token that a query could depend on.
  AK_DEVICE float find_shared_step(const Group& group, float magnitude, Sight sight) {
    const auto [least, largest] = group.range(magnitude);
    const float sum = Group::over_tokens(magnitude, [](float a, float b) { return a + b; });
    const int count = group.live_count();
    Summary& own = summaries_[wave_index()];
    if (lane_index() == 0) own = {least, largest, sum, float(count)};
    if (thread_x() == 0) first_magnitude_ = magnitude;
    sync_block();
    Summary all = summaries_[0];
    AK_UNROLL for (int wave = 1; wave < kWaves; ++wave) {
      const Summary& more = summaries_[wave];
      all = {min_number(all.least, more.least), max_magnitude(all.largest, more.largest),
             all.sum + more.sum, all.count + more.count};
    }
    const float step = step_for(all.largest);
    const float small = sight == Sight::any         ? all.least
                        : sight == Sight::first_few ? first_magnitude_
                                                    : all.largest;
    // The bounds on the step keep the softmax's sums within range from tile to tile.
    const bool alike = all.largest <= 10 * all.least && all.largest <= 4 * small &&
                       all.largest * all.count <= 3 * all.sum && step > 0x1p-24f && step < 0x1p16f;
    return alike ? step : 0;
  }

  // Four channels of the 16 tokens that make one piece.
  static AK_DEVICE void transpose(const Rows& rows, int8_t* codes, uint32_t piece, uint32_t quad) {
    Bytes16 channels[4];
    AK_UNROLL for (int word = 0; word < 4; ++word) {
      const auto token = [&](int i) { return rows[token_in_piece(piece, 4 * word + i)][quad]; };
      const uint32_t a = token(0), b = token(1), c = token(2), d = token(3);
      const uint32_t pairs[2][2] = {{pick_bytes<0x5140>(a, b), pick_bytes<0x5140>(c, d)},
                                    {pick_bytes<0x7362>(a, b), pick_bytes<0x7362>(c, d)}};
      AK_UNROLL for (int i = 0; i < 2; ++i) {
        channels[2 * i].word[word] = pick_bytes<0x5410>(pairs[i][0], pairs[i][1]);
        channels[2 * i + 1].word[word] = pick_bytes<0x7632>(pairs[i][0], pairs[i][1]);
      }
    }
    AK_UNROLL for (int i = 0; i < 4; ++i)
      store(codes + PieceTile<Width>::offset(row_of_value_channel(4 * quad + i), piece),
            channels[i]);
  }

  alignas(16) Rows codes_[Blocks];
  Summary summaries_[kWaves];
  float first_magnitude_;
};

}  // namespace ak::attention
