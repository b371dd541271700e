// Transcendental functions of float32 vectors, good to a few units in the last place.
#pragma once

#include "../simd.h"

namespace glovebox {
namespace {
namespace functions {

using Floats = Vector<float>;
using Words = VectorOf<std::uint32_t>::Type;

template <int Count>
ALWAYS_INLINE Floats horner(const float (&highest_first)[Count], Floats x) {
    Floats total = splat(highest_first[0]);
    UNROLL for (int i = 1; i < Count; ++i) total = total * x + highest_first[i];
    return total;
}

// Both propagate NaN.
ALWAYS_INLINE Floats at_most(Floats x, float limit) { return x > limit ? splat(limit) : x; }
ALWAYS_INLINE Floats at_least(Floats x, float limit) { return x < limit ? splat(limit) : x; }

ALWAYS_INLINE Floats with_sign_of(Floats x, Floats size) {
    return (Floats)((Words)size | ((Words)x & 0x80000000u));
}

// e^x = 2^n * (1 + excess)
struct Power {
    Words n;
    Floats excess;
};

ALWAYS_INLINE Power split(Floats x) {
    // Adding this rounds to an integer, which ends up in the low bits of the mantissa.
    constexpr float kRounder = 1.5f * (1 << 23);
    // log(2) in two parts, of which the first times n is exact.
    constexpr float kHigh = 355.f / 512, kLow = 0.69314718055994531 - 355. / 512;
    constexpr float kTaylor[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2};
    const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
    const Floats r = x - n * kHigh - n * kLow;
    return {(Words)shifted - (Words)splat(kRounder), r + r * r * horner(kTaylor, r)};
}

ALWAYS_INLINE Floats two_to(Words n) { return (Floats)((n + 127) << 23); }

ALWAYS_INLINE Floats exp(Floats x) {
    const Power power = split(at_least(at_most(x, 89), -104));
    // In two halves, as 2^n itself may be out of range.
    const Words half = (Words)((Mask<float>)power.n >> 1);
    return (1 + power.excess) * two_to(half) * two_to(power.n - half);
}

ALWAYS_INLINE Floats tanh(Floats x) {
    const Power power = split(2 * at_most(magnitude<float>(x), 10));
    const Floats scale = two_to(power.n), expm1 = scale * power.excess + (scale - 1);
    return with_sign_of(x, expm1 / (expm1 + 2));
}

ALWAYS_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// erfc(|x|). The method and both polynomials are those of primitives/special.py.
ALWAYS_INLINE Floats tail(Floats x) {
    constexpr float kFit[] = {
        7.143722111e-04f, 1.410860190e-03f, -1.031281923e-02f, 2.850431330e-02f,
        -5.840331601e-02f, 9.228230266e-02f, -1.088664640e-01f, 8.227774588e-02f,
        3.590220116e-03f, -1.402406058e-01f, 1.237512571e+00f};
    const Floats size = at_most(magnitude<float>(x), 27.5f);
    return horner(kFit, (size - 3.75f) / (size + 3.75f)) / (1 + 2 * size) * exp(-size * size);
}

ALWAYS_INLINE Floats erfc(Floats x) {
    const Floats rest = tail(x);
    return x < 0 ? 2 - rest : rest;
}

ALWAYS_INLINE Floats erf(Floats x) {
    constexpr float kSeries[] = {
        -8.548327023e-04f, 5.223977625e-03f, -2.686617065e-02f, 1.128379167e-01f,
        -3.761263890e-01f, 1.128379167e+00f};
    return magnitude<float>(x) < 0.5f ? x * horner(kSeries, x * x) : with_sign_of(x, 1 - tail(x));
}

}  // namespace functions
}  // namespace
}  // namespace glovebox
