// A 16-byte store that stays one instruction.
#pragma once

#include "device/memory.h"

namespace ak {

// nvcc splits a plain one into four where another branch stores the same words in parts.
AK_DEVICE void store_wide(void* global, const Bytes16& value) {
#if AK_AMD
  store(global, value);
#else
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(value.word[0]),
               "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3])
               : "memory");
#endif
}

}  // namespace ak
