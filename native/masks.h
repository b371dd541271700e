// Selection by masks, in a form that a compiler cannot turn into branches. It does that to
// `mask ? a : b` if one lane is used, or if the instruction set cannot compare such integers.
#pragma once

#include "simd.h"

namespace glovebox {
namespace {

// Hides that a mask came from a comparison.
template <class T>
ALWAYS_INLINE Mask<T> opaque(Mask<T> mask) {
#if defined(__AVX512F__) || (defined(__AVX2__) && VECTOR_BYTES <= 32) || \
    (defined(__SSE2__) && VECTOR_BYTES == 16)
    __asm__("" : "+v"(mask));
#elif defined(__aarch64__) && VECTOR_BYTES == 16
    __asm__("" : "+w"(mask));
#endif
    return mask;
}

// Each lane of `mask` has all of its bits set, or none.
template <class T>
ALWAYS_INLINE Vector<T> blend(Mask<T> mask, Vector<T> chosen, Vector<T> otherwise) {
    mask = opaque<T>(mask);
    return (Vector<T>)(((Mask<T>)chosen & mask) | ((Mask<T>)otherwise & ~mask));
}

// A condition as a mask for every lane.
template <class T>
ALWAYS_INLINE Mask<T> everywhere(bool condition) {
    Integer<T> bit = condition;
    __asm__("" : "+r"(bit));
    return Mask<T>{} - bit;
}

// Overwrites `count` values with NaN if they `failed`, and else with themselves.
template <class T>
ALWAYS_INLINE void spoil(bool failed, T* values, Size count) {
    const Mask<T> mask = everywhere<T>(failed);
    Size e = 0;
    for (; e + kLanes<T> <= count; e += kLanes<T>)
        store(values + e, blend<T>(mask, splat(kNaN<T>), load(values + e)));
    for (; e < count; ++e) values[e] = blend<T>(mask, splat(kNaN<T>), splat(values[e]))[0];
}

}  // namespace
}  // namespace glovebox
