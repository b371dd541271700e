// Floor division and its remainder, for integers and floats, with NumPy's results.
//
// The time of an integer divide instruction depends on its operands, and so does that of fmod's
// loop. Here a quotient is estimated in floats, and its remainder is then found exactly.
#pragma once

#include "lanewise.h"

namespace glovebox {
namespace {
namespace functions {

using namespace lanewise;

template <class V>
struct Division {
    V quotient, remainder;
};

// A little under 1 / x, by between 8 and 24 times the epsilon of floats. Negating the exponent gives
// a guess within an eighth, and each of Newton's steps squares the error.
template <class V>
ALWAYS_INLINE V low_reciprocal(V x) {
    V guess = (V)(2 * bits(all<V>(1)) - bits(x));
    UNROLL for (int step = 0; step < (kSingle<V> ? 3 : 5); ++step) guess *= 2 - x * guess;
    return guess * (1 - 16 * std::numeric_limits<Lane<V>>::epsilon());
}

// Both are 0 if b is. The least integer over -1 wraps around.
template <class U>
ALWAYS_INLINE Division<U> divide_integers(U a, U b) {
    const U defined = is_nonzero(b), divisor = negate_if(has_sign(b), b) | (~defined & 1);
    // The magnitude of the least integer looks negative, hence each abs.
    const Real<U> inverse = low_reciprocal(abs(to_real(divisor)));
    U quotient = {}, rest = negate_if(has_sign(a), a);
    // No estimate is too large. The first is short by under 2^17, and so the second by at most 1.
    UNROLL for (int round = 0; round < 2; ++round) {
        const U estimate = truncate(abs(to_real(rest)) * inverse);
        quotient += estimate, rest -= estimate * divisor;
    }
    const U fits = ~has_sign(rest - divisor);
    quotient -= fits, rest -= fits & divisor;
    const U opposite = has_sign(a ^ b), lowered = opposite & is_nonzero(rest);
    return {(negate_if(opposite, quotient) + lowered) & defined,
            negate_if(has_sign(a), rest) + (lowered & b)};
}

// Exact arithmetic modulo an integer below 2^53. Residues are signed, and about half of it at most.
class Modulus {
    Longs modulus_;
    Doubles inverse_;

    // `x` may have wrapped around. `estimate` is its true value, rounded.
    ALWAYS_INLINE Longs reduce(Longs x, Doubles estimate) const {
        return x - nearest_integer(estimate * inverse_) * modulus_;
    }

  public:
    ALWAYS_INLINE explicit Modulus(Longs modulus) : modulus_(modulus), inverse_(1 / to_real(modulus)) {}
    ALWAYS_INLINE Longs reduce(Longs x) const { return reduce(x, to_real(x)); }
    // The first quotient may be off by a few, and the second reduction removes that.
    ALWAYS_INLINE Longs product(Longs a, Longs b) const {
        return reduce(reduce(a * b, to_real(a) * to_real(b)));
    }
};

// digits * 2^(exponent - 1075), for a finite x >= 0.
struct Unpacked {
    Longs digits, exponent;

    ALWAYS_INLINE explicit Unpacked(Doubles x) {
        exponent = bits(x) >> 52;
        exponent -= ~is_nonzero(exponent);
        digits = bits(x) - ((exponent - 1) << 52);
    }
};

// a mod b, for finite a >= b > 0. If their exponents differ by d, which is below 2046, that is a's
// digits times 2^d, modulo b's digits. 2^d is found by repeated squaring.
ALWAYS_INLINE Doubles double_remainder(Doubles a, Doubles b) {
    constexpr int squarings = 6;
    const Unpacked top(a), bottom(b);
    const Modulus modulus(bottom.digits);
    const Longs d = top.exponent - bottom.exponent;
    Longs power = modulus.reduce(nearest_integer(two_to(d >> squarings & 63)));
    _Pragma("GCC unroll 1") for (int bit = squarings - 1; bit >= 0; --bit)
        power = modulus.product(power, power + (power & has_bit(d, bit)));
    const Longs rest = modulus.product(top.digits, power);
    return to_real(rest + (has_sign(rest) & bottom.digits)) * 0x1p-52 * (Doubles)(bottom.exponent << 52);
}

// The same for operands that were floats, whose ratio is below 2^277. It is long division with
// digits of 28 bits, since a double holds such a digit times a float exactly.
ALWAYS_INLINE Doubles float_remainder(Doubles a, Doubles b) {
    Doubles divisor = b * 0x1p252, inverse = 1 / divisor;
    UNROLL for (int digit = 0; digit < 10; ++digit, divisor *= 0x1p-28, inverse *= 0x1p28)
        a -= (a * inverse + kRounder<Doubles> - kRounder<Doubles>) * divisor;
    return a + only(a < 0, b);
}

template <class V>
ALWAYS_INLINE Division<V> divide_floats(V a, V b) {
    const auto of_sizes = [](Doubles a, Doubles b) LAMBDA_INLINE {
        return kSingle<V> ? float_remainder(a, b) : double_remainder(a, b);
    };
    const V size = where(abs(a) < abs(b), abs(a), in_doubles(of_sizes, abs(a), abs(b)));
    const Bits<V> defined = is_finite(a) & holds(abs(b) > 0);
    const V rest = where(defined, times_sign_of(a, size), splat(kNaN<Lane<V>>));
    const Bits<V> lowered = holds(rest != 0) & has_sign(bits(a) ^ bits(b));
    // This is within rounding of a whole number.
    const V ratio = (a - rest) / b - only(lowered, all<V>(1)), below = floor(ratio);
    const V nearest = below + only(ratio - below > 0.5f, all<V>(1));
    return {where(b == 0, a / b, times_sign_of(bits(a) ^ bits(b), abs(nearest))),
            times_sign_of(b, abs(rest + only(lowered, b)))};
}

}  // namespace functions
}  // namespace
}  // namespace glovebox
