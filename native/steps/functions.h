// Exponentials, logarithms and the error function of float and double vectors, good to a few units
// in the last place. Every argument takes the same instructions: special cases are selected.
#pragma once

#include "lanewise.h"

namespace glovebox {
namespace {
namespace functions {

using namespace lanewise;

constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

// The sum of Term(k) * x^(k - First) for k from First to Last. Each use stops where the next term
// is a small part of the last place.
template <double (*Term)(int), int First, int Last, class V>
ALWAYS_INLINE V series(V x) {
    constexpr Lane<V> term = Term(First);
    if constexpr (First == Last) return splat(term);
    else return series<Term, First + 1, Last>(x) * x + term;
}

constexpr double exp_term(int k) { return 1 / factorial(k); }
// Of atanh(s) / s, in s^2.
constexpr double atanh_term(int k) { return 1.0 / (2 * k + 1); }

// log(2) in two parts, of which the first is short enough for its multiples to be exact.
template <class V>
constexpr Lane<V> kLog2High = kSingle<V> ? 355. / 512 : 0x1.62e42feep-1;
template <class V>
constexpr Lane<V> kLog2Low = kSingle<V> ? 0.69314718055994531 - 355. / 512 : 0x1.a39ef35793c76p-33;
// Beyond these, e^x is zero or infinite.
template <class V>
constexpr Lane<V> kExpLeast = kSingle<V> ? -104 : -746;
template <class V>
constexpr Lane<V> kExpMost = kSingle<V> ? 89 : 710;

// n * log(2) + high + low, where the last two come to at most log(2) / 2.
template <class V>
struct Reduced {
    Bits<V> n;
    V high, low;
};

// Reduces x + more, which is never rounded to one float.
template <class V>
ALWAYS_INLINE Reduced<V> reduce(V x, V more = -V{}) {
    const V shifted = (x + more) * Lane<V>(1.4426950408889634) + kRounder<V>;
    const V n = shifted - kRounder<V>;
    return {bits(shifted) - bits(splat(kRounder<V>)), x - n * kLog2High<V>, more - n * kLog2Low<V>};
}

// e^r - 1 - r, for a reduced r.
template <class V>
ALWAYS_INLINE V exp_curve(V r) {
    return r * r * series<exp_term, 2, kSingle<V> ? 7 : 14>(r);
}

// e^(high + low) - 1
template <class V>
ALWAYS_INLINE V excess(Reduced<V> x) {
    const V r = x.high + x.low;
    return r + exp_curve(r);
}

// x * 2^n, in two halves, as 2^n itself may be out of range.
template <class V>
ALWAYS_INLINE V scale(V x, Bits<V> n) {
    const Bits<V> half = n >> 1;  // Its top bit is wrong if n is negative, but is shifted out.
    return x * two_to(half) * two_to(n - half);
}

template <class V>
ALWAYS_INLINE V exp(V x) {
    const Reduced<V> reduced = reduce(at_least(at_most(x, kExpMost<V>), kExpLeast<V>));
    return scale(1 + excess(reduced), reduced.n);
}

template <class V>
ALWAYS_INLINE V expm1(V x) {
    const Reduced<V> reduced = reduce(at_least(at_most(x, kExpMost<V>), -40));
    const V half = two_to(reduced.n - 1);
    return where(abs(x) < 0x1p-60f, x, 2 * (half * excess(reduced) + (half - 0.5f)));
}

template <class V>
ALWAYS_INLINE V tanh(V x) {
    const Reduced<V> reduced = reduce(2 * at_most(abs(x), 20));
    const V power = two_to(reduced.n), grown = power * excess(reduced) + (power - 1);
    return times_sign_of(x, grown / (grown + 2));
}

template <class V>
ALWAYS_INLINE V sigmoid(V x) {
    return 1 / (1 + exp(-x));
}

// 2^n * (1 + f), with 1 + f between the roots of 1/2 and 2.
template <class V>
struct Factored {
    V n, f;
};

// For a positive, finite x.
template <class V>
ALWAYS_INLINE Factored<V> factor(V x) {
    const Bits<V> denormal = holds(x < std::numeric_limits<Lane<V>>::min());
    const Bits<V> least = bits(all<V>(0.70710678118654752)), one = bits(all<V>(1));
    const Bits<V> shifted = bits(x * two_to(denormal & 64)) + (one - least);
    const Bits<V> exponent = shifted >> kFraction<V>;
    return {small_to_real(exponent - kBias<V> - (denormal & 64)),
            (V)(shifted - (exponent << kFraction<V>) + least) - 1};
}

// log(x) + more, where `more` is below the last place of 1.
template <class V>
ALWAYS_INLINE V log(V x, V more = -V{}) {
    // log(1 + f) = 2 * atanh(s), and 2 * s = f - s * f.
    const auto [n, f] = factor(x);
    const V s = f / (2 + f), z = s * s;
    const V rest = s * (f - 2 * z * series<atanh_term, 1, kSingle<V> ? 4 : 10>(z));
    const V found = n * kLog2High<V> + (f + (n * kLog2Low<V> + more - rest));
    const V edge = where(x == 0, all<V>(-kInfinity<V>), splat(kNaN<Lane<V>>));
    return where(x > 0, where(x < kInfinity<V>, found, x), edge);
}

template <class V>
ALWAYS_INLINE V log1p(V x) {
    const V sum = 1 + x;
    return where(x == 0, x, log(sum, (x - (sum - 1)) / sum));
}

template <class V>
ALWAYS_INLINE V softplus(V x) {
    return at_least(x, 0) + log1p(exp(-abs(x)));
}

// The leading half of x's digits. The product of two such is exact, fused with a sum or not.
template <class V>
ALWAYS_INLINE V shorten(V x) {
    constexpr int dropped = kFraction<V> / 2 + 1;
    return (V)(bits(x) >> dropped << dropped);
}

// (1 + 2x) e^(x^2) erfc(x) is nearly flat in t = (x - 3.75) / (x + 3.75). These polynomials in t
// interpolate it at Chebyshev's nodes, for x from 0 to 26.5 and to 27.5. The highest power is first.
constexpr double kFloatFit[] = {
    7.143722111e-04, 1.410860190e-03, -1.031281923e-02, 2.850431330e-02,
    -5.840331601e-02, 9.228230266e-02, -1.088664640e-01, 8.227774588e-02,
    3.590220116e-03, -1.402406058e-01, 1.237512571e+00};
constexpr double kDoubleFit[] = {
    -2.3753040476186743e-09, -7.7272357679798666e-10, 3.2851905047449047e-08, 1.5728734708960965e-08,
    -2.5277811964007942e-07, -4.7881952579250564e-08, 1.7483772448749153e-06, -9.8031307471299607e-07,
    -1.1443182344738672e-05, 2.2387299147117716e-05, 5.1648995064347805e-05, -2.9015496872975417e-04,
    2.9371364519794555e-04, 1.7556260163194030e-03, -9.7465795501290656e-03, 2.8362277400707351e-02,
    -5.8693398590606127e-02, 9.2304321161506733e-02, -1.0880393014169877e-01, 8.2276738490112966e-02,
    3.5854154854635359e-03, -1.4024059858554669e-01, 1.2375126308378275e+00};
constexpr double float_fit_term(int k) { return kFloatFit[10 - k]; }
constexpr double double_fit_term(int k) { return kDoubleFit[22 - k]; }
// Of erf(x) / x, in x^2. The first is 2 / sqrt(pi).
constexpr double erf_term(int k) {
    return (k % 2 ? -1 : 1) * 1.1283791670955126 / (factorial(k) * (2 * k + 1));
}

// erfc(|x|). Unless `Relative`, x^2 is rounded, and the error is small only when compared with 1.
template <bool Relative, class V>
ALWAYS_INLINE V tail(V x) {
    const V size = at_most(abs(x), kSingle<V> ? 10.25 : 27.5), t = (size - 3.75f) / (size + 3.75f);
    const V fit = kSingle<V> ? series<float_fit_term, 0, 10>(t) : series<double_fit_term, 0, 22>(t);
    const V high = shorten(size);
    const Reduced<V> reduced =
        Relative ? reduce(-high * high, (high - size) * (high + size)) : reduce(-size * size);
    return scale(fit / (1 + 2 * size) * (1 + excess(reduced)), reduced.n);
}

template <class V>
ALWAYS_INLINE V erfc(V x) {
    const V rest = tail<true>(x);
    return where(x < 0, 2 - rest, rest);
}

template <class V>
ALWAYS_INLINE V erf(V x) {
    const V near_zero = x * series<erf_term, 0, kSingle<V> ? 5 : 11>(x * x);
    return where(abs(x) < 0.5f, near_zero, times_sign_of(x, 1 - tail<false>(x)));
}

}  // namespace functions
}  // namespace
}  // namespace glovebox
