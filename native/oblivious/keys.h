// The order of every dtype, as that of one or two signed words.
#pragma once

#include "masks.h"

namespace glovebox {
namespace {
namespace oblivious {

constexpr Word kLargest = std::numeric_limits<Word>::max(), kSign = ~kLargest;

// Turns an element's words, as they lie in memory, into keys with its order. NaN is the largest,
// and both zeros are equal. So are denormals, if the processor takes them for zeros.
ALWAYS_INLINE void to_keys(Words* keys, Element element, bool flushes) {
    const bool wide = words_of(element) == 2;
    Words high = keys[wide], low = wide ? keys[0] : Words{};
    if (element == Element::kFloat32 || element == Element::kFloat64) {
        const Word infinity = wide ? 0x7ff00000 : 0x7f800000;
        const Words size = high & kLargest;
        const Words nan = (size > infinity) | ((size == infinity) & (low != 0));
        const Words zero = flushes ? (high & infinity) == 0 : (size | low) == 0;
        const Words negative = high >> 31;
        high = blend(nan, splat(kLargest), (high ^ (negative & kLargest)) & ~zero);
        low = (low ^ negative) & ~(zero | nan);
    }
    keys[0] = high;
    if (wide) keys[1] = low ^ kSign;
}

inline bool flushes_denormals() {
    volatile float denormal = std::numeric_limits<float>::denorm_min();
    return denormal == 0;
}

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
