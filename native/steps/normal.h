// The Box-Muller transform, from random words to standard normal values, with no branch or table.
// enclave/dp/numpy_noise.py has the same in NumPy.
#pragma once

#include "../simd.h"

namespace glovebox {
namespace {
namespace normal {

using Word = std::uint64_t;

template <class To, class From>
ALWAYS_INLINE To same_bits(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

// Converts a word below 2^52 to a double. Unlike a cast, this vectorises on every target.
ALWAYS_INLINE double whole(Word word) { return same_bits<double>(word | 0x4330000000000000) - 0x1p52; }

ALWAYS_INLINE double logarithm(double x) {
    // x = 2^n * m, with m between the roots of 1/2 and 2. Then log(m) = 2 * atanh(s).
    constexpr Word kRootOfHalf = 0x3FE6A09E667F3BCD, kOne = 0x3FF0000000000000;
    const Word shifted = same_bits<Word>(x) + (kOne - kRootOfHalf);
    const double m = same_bits<double>((shifted & ((Word(1) << 52) - 1)) + kRootOfHalf);
    const double s = (m - 1) / (m + 1);
    double series = 0;
    UNROLL for (int power = 21; power > 0; power -= 2) series = series * (s * s) + 1.0 / power;
    return (whole(shifted >> 52) - 1023) * 0.69314718055994531 + 2 * s * series;
}

// Taylor series for |x| <= pi / 2: cos(x) if First is 0, and sin(x) / x if it is 1.
template <int First>
ALWAYS_INLINE double alternating(double x) {
    double total = 1;
    UNROLL for (int n = 20 + First; n > 1; n -= 2) total = 1 - total * (x * x * (1.0 / (n * (n - 1))));
    return total;
}

// Words i and pairs + i give values i and pairs + i.
inline void fill(Size pairs, const Word* __restrict words, double* __restrict out) {
    for (Size i = 0; i < pairs; ++i) {
        const Word size = words[i], turn = words[pairs + i];
        const double low = whole(size & 0xFFFFFFFF) + 0.5;
        const double fraction = (whole(size >> 32) * 0x1p32 + low) * 0x1p-64;
        const double radius = __builtin_sqrt(__builtin_fabs(2 * logarithm(fraction)));
        const double angle = ((whole(turn >> 12) + 0.5) * 0x1p-52 - 0.5) * 3.14159265358979324;
        const double across = radius * alternating<0>(angle);
        out[i] = same_bits<double>(same_bits<Word>(across) ^ turn << 63);
        out[pairs + i] = radius * angle * alternating<1>(angle);
    }
}

}  // namespace normal
}  // namespace
}  // namespace glovebox
