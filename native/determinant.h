// Determinants from pivots, as sign, logarithm and value. No branch depends on a pivot.
#pragma once

#include "masks.h"

namespace glovebox {
namespace {

// A determinant in each lane, as the product of its pivots. It is kept as fraction * 2^exponent,
// which cannot overflow.
template <class T>
struct PivotProduct {
    using V = Vector<T>;
    using M = Mask<T>;

    V fraction = splat<T>(1);
    M exponent = {}, singular = {}, spoilt = {};

    ALWAYS_INLINE void multiply(V pivot) {
        constexpr T kSmallest = std::numeric_limits<T>::min();
        constexpr T kLargest = std::numeric_limits<T>::max();
        // `spoilt` means not finite. Pivots after a zero one may be 0/0, and are ignored.
        spoilt |= ~(magnitude<T>(pivot) <= kLargest) & ~singular;
        singular |= (pivot == 0) & ~spoilt;
        const M subnormal = magnitude<T>(pivot) < kSmallest;
        exponent -= subnormal & 64;
        fraction = split(fraction * split(subnormal ? pivot * T(0x1p64) : pivot));
    }

    ALWAYS_INLINE M failed() const { return singular | spoilt; }

    // x times the product, which may itself be out of range. Three powers of two span twice the range.
    ALWAYS_INLINE V times(V x) const {
        constexpr Integer<T> kBias = std::numeric_limits<T>::max_exponent - 1, kMost = kBias - 1;
        constexpr int kSign = 8 * sizeof(T) - 1;
        x *= fraction;
        M rest = exponent;
        UNROLL for (int part = 0; part < 3; ++part) {
            // Clamped by signs, as SSE2 cannot compare wide integers.
            const M above = kMost - rest, below = kMost + rest;
            const M power = rest + (above & opaque<T>(above >> kSign)) - (below & opaque<T>(below >> kSign));
            x *= (V)((power + kBias) << (std::numeric_limits<T>::digits - 1));
            rest -= power;
        }
        return x;
    }

    ALWAYS_INLINE void write(Determinants<T> out, Size first, Size count) const {
        constexpr T kInfinity = std::numeric_limits<T>::infinity();
        const auto put = [&](T* to, V regular, T if_singular) LAMBDA_INLINE {
            const V values = blend<T>(spoilt, splat(kNaN<T>), blend<T>(singular, splat(if_singular), regular));
            if (count == kLanes<T>) return store(to + first, values);
            for (Size lane = 0; lane < count; ++lane) to[first + lane] = values[lane];
        };
        if (out.sign) put(out.sign, blend<T>(fraction < 0, splat<T>(-1), splat<T>(1)), 0);
        if (out.log) put(out.log, logarithm(), -kInfinity);
        if (out.value) put(out.value, times(splat<T>(1)), 0);
    }

  private:
    // log(f) = 2 (s + s^3 / 3 + s^5 / 5 + ...) with s = (f - 1) / (f + 1), and here |s| < 0.172.
    ALWAYS_INLINE V logarithm() const {
        const V size = magnitude<T>(fraction), s = (size - 1) / (size + 1);
        V series = {};
        UNROLL for (int k = sizeof(T) == 4 ? 9 : 21; k > 0; k -= 2) series = series * (s * s) + T(2) / k;
        return series * s + __builtin_convertvector(exponent, V) * T(0.693147180559945309417);
    }

    // Moves the power of two out of x and into `exponent`. Centring on 1 keeps log(fraction) exact.
    ALWAYS_INLINE V split(V x) {
        constexpr int kBits = std::numeric_limits<T>::digits - 1;
        const M size = (M)magnitude<T>(x);
        const M offset = size - (M)splat<T>(0.70710678118654752);
        const M low_bits = offset & ((M)splat<T>(2) - (M)splat<T>(1) - 1);
        exponent += offset >> kBits;
        return (V)((low_bits + (M)splat<T>(0.70710678118654752)) | ((M)x ^ size));
    }
};

}  // namespace
}  // namespace glovebox
