// Tells one member of a wgmma thread block which of the staged key blocks are its tiles.
//
// A tile of two blocks costs a quarter less than two of one, so neighbours in a word of the route
// go together if they are near enough for both to be in the ring, and their values have like steps.
// A wave writes all of a word's letters at once, with a lane for each block.
#pragma once

#include "common.h"
#include "device/sm90_barrier.h"

namespace ak::sol {

// The same for every schedule, since the tiles decide the rounding.
constexpr int kReach = 6;

// A letter may name a block that is a whole word ahead of the ring. So that its parity cannot be
// taken for an earlier lap's, there are more barriers for the copies than there are stages.
constexpr int kFills = 64;

// A block's place in the ring of stages, and in the ring of barriers.
template <int Stages>
struct Place {
  static_assert(Stages + kWave <= kFills);
  uint32_t stage = 0, count = 0;

  AK_DEVICE Place plus(uint32_t blocks) const {
    return {(stage + blocks) % Stages, count + blocks};
  }
  AK_DEVICE uint32_t fill_offset() const { return count % kFills * sizeof(Barrier); }
  AK_DEVICE uint32_t parity() const { return count / kFills % 2; }
};

// The poster works out all that it can, since a member's instructions cost a tile's time.
struct alignas(16) Letter {
  enum Kind : uint32_t { kTwo, kOne, kCareful, kLast };
  static constexpr uint32_t kEndsBatch = 4;
  struct alignas(16) Head {
    uint32_t bits, stages[2];
    int block;

    AK_DEVICE Kind kind() const { return Kind(bits % 4); }
  } head;
  struct alignas(16) Waits {
    uint32_t offsets[2], parities[2];
  } waits;
  struct alignas(16) Values {
    ValueStep of[2];
  } values;
};

// Every unread letter holds a stage, ends one of three tasks, or is of the newest word.
template <int Stages>
class Mailbox {
  static constexpr uint32_t kLetters = 64, kBatches = 16;
  static_assert(Stages + 4 + kWave <= kLetters && Stages + 4 <= kBatches);

 public:
  struct Cursor {
    uint32_t letters = 0, batches = 0;
  };

  AK_DEVICE void init() {
    if (lane_index() < kBatches) posted_[lane_index()].init(kWave);
  }

  // The masks are of a word's blocks: the member's, and all that are staged from `first` on. A
  // lane's `step` is that of its block's values, or zero if the block needs the careful softmax.
  AK_DEVICE void post(Cursor& sent, uint32_t own, uint32_t staged, float step, int first_block,
                      Place<Stages> first) {
    const uint32_t lane = lane_index(), self = 1u << lane, below = self - 1;
    const uint32_t previous = highest_bit(own & below | 1);
    const float before = read_lane(step, previous);
    const bool linked = own & self && own & below && lane - previous <= kReach &&
                        step < 2 * before && before < 2 * step;
    const uint32_t chain_start = highest_bit(own & ~ballot(linked) & (below | self) | 1);
    const uint32_t seconds = ballot(linked && count_bits((own & below) >> chain_start) % 2);

    const uint32_t firsts = own & ~seconds, above = own & ~below & ~self, next = above & -above;
    const auto place = [&](uint32_t bit) { return first.plus(count_bits(staged & bit - 1)); };
    const Place<Stages> one = place(self), two = place(next);
    const float after = read_lane(step, lowest_bit(next));
    const uint32_t kind = step == 0        ? Letter::kCareful
                          : seconds & next ? Letter::kTwo
                                           : Letter::kOne;
    send(sent, firsts,
         {{kind | (firsts >> lane == 1 ? Letter::kEndsBatch : 0),
           {one.stage, two.stage},
           int(first_block + lane)},
          {{one.fill_offset(), two.fill_offset()}, {one.parity(), two.parity()}},
          {{{log2(step), reciprocal(step)}, {log2(after), reciprocal(after)}}}});
  }

  AK_DEVICE void post_last(Cursor& sent) { send(sent, 1, {{Letter::kLast | Letter::kEndsBatch}}); }

  // `before` is the bits of the letter that the last call gave.
  AK_DEVICE const Letter& next(Cursor& read, uint32_t before = Letter::kEndsBatch) {
    if (before & Letter::kEndsBatch) {
      posted_[read.batches % kBatches].wait(read.batches / kBatches % 2);
      ++read.batches;
    }
    return letters_[read.letters++ % kLetters];
  }

 private:
  AK_DEVICE void send(Cursor& sent, uint32_t writers, const Letter& letter) {
    const uint32_t self = 1u << lane_index();
    if (writers & self)
      letters_[(sent.letters + count_bits(writers & self - 1)) % kLetters] = letter;
    sent.letters += count_bits(writers);
    posted_[sent.batches++ % kBatches].arrive();
  }

  Barrier posted_[kBatches];
  Letter letters_[kLetters];
};

}  // namespace ak::sol
