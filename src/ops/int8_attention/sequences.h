// Where a batch's sequences lie: each in a row of its own, or packed one after another.
#pragma once

#include "device/floats.h"
#include "device/wave.h"

namespace ak::attention {

// Work and codes are laid out in slots of some tokens. A sequence has whole slots, at least one.
struct Sequence {
  int index, first_token, tokens;
  uint32_t first_slot, slots;
};

template <int SlotTokens>
struct Sequences {
  const int32_t* starts;  // count + 1 of them, if packed
  int count, tokens;      // of each sequence, or of all if packed

  // When packed, sequence `count` is what follows the last. No starts can lead out of bounds.
  AK_DEVICE Sequence at(int index) const {
    const int first = starts ? start(index) : 0;
    const int own = !starts ? tokens : max(0, (index < count ? start(index + 1) : tokens) - first);
    const uint32_t slots = uint32_t(max(own, 1) + SlotTokens - 1) / SlotTokens;
    return {index, first, own, starts ? packed_slot(index) : index * slots, slots};
  }

  // A packed sequence may be followed by one slot that nothing uses.
  AK_DEVICE Sequence holding(uint32_t slot) const {
    if (!starts) return at(slot / ceil_div(tokens, SlotTokens));
    int low = 0;
    AK_NO_UNROLL for (int high = count; low < high;) {
      const int middle = (low + high + 1) / 2;
      packed_slot(middle) <= slot ? low = middle : high = middle - 1;
    }
    return at(low);
  }

  AK_DEVICE uint32_t slots() const {
    return starts ? tokens / SlotTokens + count + 1 : count * ceil_div(tokens, SlotTokens);
  }

 private:
  AK_DEVICE int start(int index) const { return index ? min(max(starts[index], 0), tokens) : 0; }
  AK_DEVICE uint32_t packed_slot(int index) const {
    return uint32_t(start(index)) / SlotTokens + index;
  }
};

// One head of one sequence, in a tensor with adjacent channels. Strides count elements.
struct HeadRows {
  const void* first;
  int64_t token_bytes;
  int head_dim;
  Dtype dtype;

  HeadRows() = default;
  // `strides` are those of the batch, the heads and the tokens.
  AK_DEVICE HeadRows(const void* base, const int64_t (&strides)[3], int64_t batch, int64_t head,
                     int64_t first_token, int head_dim, Dtype dtype)
      : head_dim(head_dim), dtype(dtype) {
    first = advance(base, element_bytes() *
                              (batch * strides[0] + head * strides[1] + first_token * strides[2]));
    token_bytes = element_bytes() * strides[2];
  }

  AK_DEVICE int element_bytes() const { return dtype == Dtype::float32 ? 4 : 2; }
  AK_DEVICE const void* row(int token) const { return advance(first, token * token_bytes); }

  // Whether each eight channels can be read with aligned loads.
  AK_DEVICE bool has_whole_runs() const {
    const uint32_t bits = uint32_t(reinterpret_cast<uint64_t>(first) | token_bytes) | 2 * head_dim;
    return bits % 16 == 0;
  }

  // A wave asks for some rows, which the kernel before may still be writing.
  AK_DEVICE void prefetch_rows(int begin, int end) const {
    AK_NO_UNROLL for (int token = begin + lane_index(); token < end; token += kWave) {
      AK_NO_UNROLL for (int byte = 0; byte < head_dim * element_bytes(); byte += 128)
        prefetch(advance(row(token), byte));
    }
  }
};

}  // namespace ak::attention
