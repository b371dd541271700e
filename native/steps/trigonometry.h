// Sine and cosine of float and double vectors. Every argument, however small, goes through Payne and
// Hanek's reduction, which is right for the largest.
#pragma once

#include "functions.h"

namespace glovebox {
namespace {
namespace functions {

// floor(2^1162 * 2 / pi), the highest word first: 54 zeros, then the binary digits of 2 / pi.
constexpr std::uint64_t kTwoOverPi[] = {
    0x000000000000028B, 0xE60DB9391054A7F0, 0x9D5F47D4D377036D, 0x8A5664F10E4107F9,
    0x458EAF7AEF1586DC, 0x91B8E909374B8019, 0x24BBA827464873F8, 0x77AC72C4A69CFBA2,
    0x08D7D4BAED1213A6, 0x71C09AD17DF904E6, 0x4758E60D4CE7D272, 0x117E2EF7E4A0EC7F,
    0xE25FFF7816603FBC, 0xBC462D6829B47DB4, 0xD9FB3C9F2C26DD3D, 0x18FD9A797FA8B5D4,
    0x9EEB1FAF97C5ECF4, 0x1CE7DE294A4BA9AF, 0xED7EC47E35742158};

// `Count` words of those digits, from digit `first` on, which is below 64 * 2^Levels. The table is
// never indexed by a value: each bit of the word's number selects between two shifts of it.
template <int Count, int Levels>
ALWAYS_INLINE void digits_from(Longs first, Longs (&window)[Count]) {
    constexpr int size = Count + (1 << Levels);
    Longs words[size];
    _Pragma("GCC unroll 32") for (int i = 0; i < size; ++i) words[i] = splat(kTwoOverPi[i]);
    UNROLL for (int level = Levels - 1; level >= 0; --level) {
        const Longs further = has_bit(first, 6 + level);
        UNROLL for (int i = 0; i < Count + (1 << level); ++i)
            words[i] = where(further, words[i + (1 << level)], words[i]);
    }
    const Longs shift = first & 63;
    UNROLL for (int i = 0; i < Count; ++i)
        window[i] = words[i] << shift | words[i + 1] >> 1 >> (63 - shift);
}

struct Wide {
    Longs high, low;
};

ALWAYS_INLINE Wide wide_product(Longs a, Longs b) {
    const Longs low = low_product(a, b), left = low_product(a >> 32, b) + (low >> 32);
    const Longs middle = low_product(a, b >> 32) + (left & 0xFFFFFFFF);
    return {low_product(a >> 32, b >> 32) + (left >> 32) + (middle >> 32),
            middle << 32 | (low & 0xFFFFFFFF)};
}

// quadrant * pi / 2 + rest, apart from whole turns, with |rest| < 1.
struct Angle {
    Longs quadrant;
    Doubles rest;
};

// For an x >= 0 that came from a lane of V. It is an integer m times a power of two, so the earlier
// digits of 2 / pi give only whole turns. m times the next digits is the fraction of a turn, in
// fixed point. No double is within 2^-64 turns of a right angle, and no float within 2^-33.
template <class V>
ALWAYS_INLINE Angle reduce_angle(Doubles x) {
    constexpr int dropped = 52 - kFraction<V>, count = kSingle<V> ? 2 : 3;
    const Longs m = ((bits(x) & ((1ull << 52) - 1)) | 1ull << 52) >> dropped;
    Longs window[count];
    digits_from<count, kSingle<V> ? 2 : 4>((bits(x) >> 52) - 1023 + dropped, window);
    const Wide middle = wide_product(m, window[1]);
    Longs high = m * window[0] + middle.high, low = middle.low;
    if constexpr (!kSingle<V>) {
        const Longs last = wide_product(m, window[2]).high;
        low += last;
        high += (middle.low & ~low) >> 63;  // The carry, as `last` is below 2^63.
    }
    const Longs quadrant = (high + (1ull << 61)) >> 62;
    const Doubles units = to_real(high - (quadrant << 62)) + small_to_real(low >> 13) * 0x1p-51;
    const Longs small = holds(x < 1);
    return {quadrant & ~small, where(small, x, units * (6.283185307179586 * 0x1p-64))};
}

// Of sin(x) / x and of cos(x), in x^2.
constexpr double sine_term(int k) { return (k % 2 ? -1 : 1) / factorial(2 * k + 1); }
constexpr double cosine_term(int k) { return (k % 2 ? -1 : 1) / factorial(2 * k); }

// sin(|x| + Quadrants * pi / 2)
template <int Quadrants, class V>
ALWAYS_INLINE V turned_sine(V x) {
    const auto of_size = [](Doubles size, Doubles) LAMBDA_INLINE {
        const auto [quadrant, r] = reduce_angle<V>(size);
        const Doubles z = r * r;
        const Doubles sine = r + r * z * series<sine_term, 1, kSingle<V> ? 5 : 8>(z);
        const Doubles cosine = series<cosine_term, 0, kSingle<V> ? 5 : 9>(z);
        const Longs turned = quadrant + Quadrants;
        return times_sign_of(turned << 62, where(has_bit(turned, 0), cosine, sine));
    };
    return where(is_finite(x), in_doubles(of_size, abs(x)), splat(kNaN<Lane<V>>));
}

template <class V>
ALWAYS_INLINE V sin(V x) {
    return times_sign_of(x, turned_sine<0>(x));
}

template <class V>
ALWAYS_INLINE V cos(V x) {
    return turned_sine<1>(x);
}

}  // namespace functions
}  // namespace
}  // namespace glovebox
