// Powers of floats and of integers, in the same instructions for any operands.
#pragma once

#include "functions.h"

namespace glovebox {
namespace {
namespace functions {

// A number with about 75 bits, as the sum of two doubles.
struct Pair {
    Doubles high, low;
};

// Exact, if a is zero or at least as large as b.
ALWAYS_INLINE Pair exact_sum(Doubles a, Doubles b) {
    const Doubles sum = a + b;
    return {sum, a - sum + b};
}

ALWAYS_INLINE Pair product(Pair a, Pair b) {
    const Doubles left = shorten(a.high), right = shorten(b.high);
    return {left * right,
            left * (b.high - right + b.low) + (a.high - left + a.low) * (b.high + b.low)};
}

// To about 65 bits, since an exponent may multiply the error by 746. The series is that of `log`.
ALWAYS_INLINE Pair long_log(Doubles x) {
    const auto [n, f] = factor(x);
    const Doubles inverse = 1 / (2 + f), high = shorten(f * inverse), leading = shorten(f);
    const Pair s = {high, (f - 2 * high - high * leading - high * (f - leading)) * inverse};
    const Pair square = product(s, s), cube = product(square, s);
    const Pair third = product(cube, {splat(2. / 3), splat(0x1p-53 / 3)});
    const Doubles z = square.high + square.low;
    const Doubles rest = 2 * (cube.high + cube.low) * z * series<atanh_term, 2, 12>(z);
    const Pair a = exact_sum(n * kLog2High<Doubles>, 2 * s.high);
    const Pair b = exact_sum(a.high, third.high), c = exact_sum(b.high, rest);
    return {c.high, a.low + b.low + c.low + third.low + 2 * s.low + n * kLog2Low<Doubles>};
}

// For a positive, finite x. The error before the last rounding is well under half a unit, so a
// result that a double can hold, such as 10^15, is exact.
ALWAYS_INLINE Doubles long_power(Doubles x, Doubles y) {
    const Pair terms = product({y, Doubles{}}, long_log(x));
    const Pair t = exact_sum(terms.high, terms.low);
    const Doubles bounded = at_least(at_most(t.high, kExpMost<Doubles>), kExpLeast<Doubles>);
    const Reduced<Doubles> reduced = reduce(bounded, only(bounded == t.high, t.low));
    const Pair r = exact_sum(reduced.high, reduced.low), line = exact_sum(splat(1.0), r.high);
    return scale(line.high + (line.low + r.low * line.high + exp_curve(r.high)), reduced.n);
}

// With the special cases of IEEE 754's pow.
template <class V>
ALWAYS_INLINE V power(V x, V y) {
    const auto of_positive = [](Doubles x, Doubles y) LAMBDA_INLINE {
        return kSingle<V> ? exp(y * log(x)) : long_power(x, y);
    };
    const V size = abs(x), bounded = at_least(at_most(y, 0x1p70), -0x1p70);
    const Bits<V> zero = holds(x == 0), extreme = zero | holds(size == kInfinity<V>);
    const Bits<V> whole = holds(rint(y) == y), odd = whole & holds(rint(y * 0.5f) != y * 0.5f);
    const V limit = only(zero ^ holds(y > 0), splat(kInfinity<V>));
    const V found = where(extreme, limit, in_doubles(of_positive, size, bounded));
    const Bits<V> undefined = holds(x != x) | holds(y != y) | (holds(x < 0) & ~extreme & ~whole);
    const V result = where(undefined, splat(kNaN<Lane<V>>), times_sign_of(odd & bits(x), found));
    return where(holds(x == 1) | holds(y == 0), all<V>(1), result);
}

// It wraps around. A negative power is truncated, to 0 unless the base is 1 or -1.
template <class U>
ALWAYS_INLINE U integer_power(U base, U exponent) {
    const U vanishes = has_sign(exponent) & is_nonzero((base + 1) & ~all<U>(2));
    const U one = all<U>(1);
    U result = one;
    _Pragma("GCC unroll 1") for (int bit = 0; bit < kWidth<U> / 2; ++bit) {
        result *= where(has_bit(exponent, 0), base, one);
        base *= base, exponent >>= 1;
    }
    // By now an even base is 0. An odd one is 1 + u with u * u = 0, whose nth power is 1 + n * u.
    const U rest = where(has_bit(base, 0), 1 + exponent * (base - 1), ~is_nonzero(exponent) & 1);
    return result * rest & ~vanishes;
}

}  // namespace functions
}  // namespace
}  // namespace glovebox
