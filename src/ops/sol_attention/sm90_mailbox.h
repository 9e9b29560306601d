// Tells one member of a wgmma thread block which of the staged key blocks are its tiles.
//
// A tile of two blocks costs a quarter less than two of one, so neighbours in a word of the route
// go together if they are near enough for both to be in the ring. A wave writes all of a word's
// letters at once, with a lane for each block.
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
  static_assert(Stages <= 16 && Stages + kWave <= kFills);
  uint32_t stage = 0, count = 0;

  AK_DEVICE Place plus(uint32_t blocks) const {
    return {(stage + blocks) % Stages, count + blocks};
  }
  AK_DEVICE uint32_t fill() const { return count % kFills; }
  AK_DEVICE uint32_t parity() const { return count / kFills % 2; }
  AK_DEVICE uint32_t stamp() const { return stage << 7 | count % (2 * kFills); }
};

// Two bits of kind, one that ends a batch, a place, and then a second place or the careful block.
struct Letter {
  enum Kind : uint32_t { kTwo, kOne, kCareful, kLast };
  static constexpr uint32_t kEndsBatch = 4, kFirst = 3, kSecond = 14;
  uint32_t bits;

  AK_DEVICE Kind kind() const { return Kind(bits % 4); }
  AK_DEVICE int careful_block() const { return bits >> kSecond; }
  template <int Stages>
  AK_DEVICE Place<Stages> place(int first_bit) const {
    return {bits >> first_bit + 7 & 15, bits >> first_bit};
  }
};

// Every unread letter holds a stage, ends one of three tasks, or is of the newest word.
template <int Stages>
class Mailbox {
  static constexpr uint32_t kLetters = 64, kBatches = 16;
  static_assert(Stages + 3 + kWave <= kLetters && Stages + 4 <= kBatches);

 public:
  struct Cursor {
    uint32_t letters = 0, batches = 0;
  };

  AK_DEVICE void init() {
    if (lane_index() < kBatches) posted_[lane_index()].init(kWave);
  }

  // The masks are of a word's blocks: the member's, all that are staged from `first` on, and those
  // that need the careful softmax.
  AK_DEVICE void post(Cursor& sent, uint32_t own, uint32_t staged, uint32_t careful,
                      int first_block, Place<Stages> first) {
    const uint32_t lane = lane_index(), self = 1u << lane, below = self - 1;
    const uint32_t plain = own & ~careful, previous = highest_bit(own & below | 1);
    const bool linked = plain & self && (plain & below) >> previous && lane - previous <= kReach;
    const uint32_t chain_start = highest_bit(own & ~ballot(linked) & (below | self) | 1);
    const uint32_t seconds = ballot(linked && count_bits((own & below) >> chain_start) % 2);

    const uint32_t firsts = own & ~seconds, above = own & ~below & ~self, next = above & -above;
    const auto stamp = [&](uint32_t bit) {
      return first.plus(count_bits(staged & bit - 1)).stamp();
    };
    uint32_t bits = careful & self   ? Letter::kCareful | first_block + lane << Letter::kSecond
                    : seconds & next ? Letter::kTwo | stamp(next) << Letter::kSecond
                                     : Letter::kOne;
    bits |= stamp(self) << Letter::kFirst | (firsts >> lane == 1 ? Letter::kEndsBatch : 0);
    send(sent, firsts, bits);
  }

  AK_DEVICE void post_last(Cursor& sent) { send(sent, 1, Letter::kLast | Letter::kEndsBatch); }

  // `before` is the letter that the last call gave.
  AK_DEVICE Letter next(Cursor& read, Letter before = {Letter::kEndsBatch}) {
    if (before.bits & Letter::kEndsBatch) {
      posted_[read.batches % kBatches].wait(read.batches / kBatches % 2);
      ++read.batches;
    }
    return {uniform(letters_[read.letters++ % kLetters])};
  }

 private:
  AK_DEVICE void send(Cursor& sent, uint32_t writers, uint32_t bits) {
    const uint32_t self = 1u << lane_index();
    if (writers & self) letters_[(sent.letters + count_bits(writers & self - 1)) % kLetters] = bits;
    sent.letters += count_bits(writers);
    posted_[sent.batches++ % kBatches].arrive();
  }

  Barrier posted_[kBatches];
  uint32_t letters_[kLetters];
};

}  // namespace ak::sol
