// Selects, comparisons, rounding and conversions of vectors, with no branch on any target.
//
// Where a target lacks an instruction, the compiler would go lane by lane and might branch. So
// whatever SSE2 or AVX2 lacks for 64-bit lanes is spelled out here in operations that they have.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "../simd.h"

namespace glovebox {
namespace {
namespace lanewise {

template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
// The vectors whose lanes are as wide as V's. Integers are kept in Bits, which wraps around. So
// are conditions, as all ones or all zeros.
template <class V>
using Bits = Vector<std::make_unsigned_t<Integer<Lane<V>>>>;
template <class V>
using Signed = Vector<Integer<Lane<V>>>;
template <class V>
using Real = Vector<std::conditional_t<sizeof(Lane<V>) == 4, float, double>>;
using Floats = Vector<float>;
using Doubles = Vector<double>;
using Longs = Bits<Doubles>;

template <class V>
constexpr int kWidth = 8 * sizeof(Lane<V>);
template <class V>
constexpr bool kSingle = kWidth<V> == 32;
template <class V>
constexpr int kFraction = kSingle<V> ? 23 : 52;
template <class V>
constexpr int kBias = kSingle<V> ? 127 : 1023;
template <class V>
constexpr Lane<Bits<V>> kSignBit = Lane<Bits<V>>(1) << (kWidth<V> - 1);
template <class V>
constexpr Lane<V> kInfinity = std::numeric_limits<Lane<V>>::infinity();
// Adding this to a small number rounds it to an integer, which ends up in the lowest bits.
template <class V>
constexpr Lane<V> kRounder = kSingle<V> ? 0x1.8p23 : 0x1.8p52;

template <class V>
ALWAYS_INLINE V all(Lane<V> value) {
    return splat(value);
}

template <class V>
ALWAYS_INLINE Bits<V> bits(V x) {
    return (Bits<V>)x;
}

// A comparison's result, as a condition.
template <class V>
ALWAYS_INLINE Bits<V> holds(V comparison) {
    Bits<V> condition = bits(comparison);
#if defined(__SSE2__) && VECTOR_BYTES == 16
    // GCC would turn its uses back into selects, and do those lane by lane.
    if constexpr (!kCompares<Lane<V>>) __asm__("" : "+x"(condition));
#endif
    return condition;
}

template <class Condition, class V>
ALWAYS_INLINE V where(Condition condition, V chosen, V otherwise) {
    if constexpr (kCompares<Lane<V>>) return (Signed<V>)condition < 0 ? chosen : otherwise;
    const Bits<V> mask = holds(condition);
    return (V)((mask & bits(chosen)) | (~mask & bits(otherwise)));
}

// The value where the condition holds, and zero elsewhere.
template <class Condition, class V>
ALWAYS_INLINE V only(Condition condition, V x) {
    return (V)(holds(condition) & bits(x));
}

template <class V>
ALWAYS_INLINE Bits<V> has_sign(V x) {
    return holds((Signed<V>)x >> (kWidth<V> - 1));
}

template <class U>
ALWAYS_INLINE U has_bit(U x, int bit) {
    return has_sign(x << (kWidth<U> - 1 - bit));
}

template <class U>
ALWAYS_INLINE U is_nonzero(U x) {
    if constexpr (kCompares<Lane<U>>) return holds(x != 0);
    else return has_sign(x | -x);
}

// Compares integers as signed ones.
template <class U>
ALWAYS_INLINE U is_less(U a, U b) {
    if constexpr (kCompares<Lane<U>>) return holds((Signed<U>)a < (Signed<U>)b);
    else return has_sign((a & ~b) | (~(a ^ b) & (a - b)));
}

template <class U>
ALWAYS_INLINE U negate_if(U condition, U x) {
    return (x ^ condition) - condition;
}

// The product of the low 32 bits of each lane.
ALWAYS_INLINE Longs low_product(Longs a, Longs b) {
#if defined(__AVX512F__) && VECTOR_BYTES == 64
    return (Longs)_mm512_maskz_mul_epu32(-1, (__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    return (Longs)_mm256_mul_epu32((__m256i)a, (__m256i)b);
#elif defined(__SSE2__) && VECTOR_BYTES == 16
    return (Longs)_mm_mul_epu32((__m128i)a, (__m128i)b);
#else
    return (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF);
#endif
}

template <class V>
ALWAYS_INLINE V square_root(V x) {
#if defined(__AVX512F__) && VECTOR_BYTES == 64
    if constexpr (kSingle<V>) return _mm512_maskz_sqrt_ps(-1, x);
    else return _mm512_maskz_sqrt_pd(-1, x);
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    if constexpr (kSingle<V>) return _mm256_sqrt_ps(x);
    else return _mm256_sqrt_pd(x);
#elif defined(__SSE2__) && VECTOR_BYTES == 16
    if constexpr (kSingle<V>) return _mm_sqrt_ps(x);
    else return _mm_sqrt_pd(x);
#else
    UNROLL for (Size lane = 0; lane < kLanes<Lane<V>>; ++lane) x[lane] = root(x[lane]);
    return x;
#endif
}

template <class V>
ALWAYS_INLINE V abs(V x) {
    return (V)(bits(x) & ~kSignBit<V>);
}

// Negates `y` where `x` has a sign.
template <class X, class V>
ALWAYS_INLINE V times_sign_of(X x, V y) {
    return (V)(bits(y) ^ (bits(x) & kSignBit<V>));
}

// Both propagate NaN.
template <class V>
ALWAYS_INLINE V at_most(V x, Lane<V> limit) {
    return x > limit ? splat(limit) : x;
}

template <class V>
ALWAYS_INLINE V at_least(V x, Lane<V> limit) {
    return x < limit ? splat(limit) : x;
}

template <class V>
ALWAYS_INLINE Bits<V> is_finite(V x) {
    return holds(abs(x) < kInfinity<V>);
}

// 2^n, for an n in the range of normal numbers.
template <class U>
ALWAYS_INLINE Real<U> two_to(U n) {
    return (Real<U>)((n + kBias<U>) << kFraction<U>);
}

template <class V>
ALWAYS_INLINE V rint(V x) {
    constexpr Lane<V> kAllWhole = kSingle<V> ? 0x1p23 : 0x1p52;
    const V size = abs(x), rounder = only(size < kAllWhole, splat(kAllWhole));
    return times_sign_of(x, size + rounder - rounder);
}

template <class V>
ALWAYS_INLINE V floor(V x) {
    const V nearest = rint(x);
    return nearest - only(nearest > x, all<V>(1));
}

// A signed integer below 2^22, or 2^51 in 64-bit lanes, as a float.
template <class U>
ALWAYS_INLINE Real<U> small_to_real(U x) {
    using V = Real<U>;
    return (V)(x + bits(splat(kRounder<V>))) - kRounder<V>;
}

// The float nearest to a signed integer.
template <class U>
ALWAYS_INLINE Real<U> to_real(U x) {
    if constexpr (kSingle<U>) return __builtin_convertvector((Signed<U>)x, Floats);
    else return (small_to_real((x ^ kSignBit<U>) >> 32) - 0x1p31) * 0x1p32 +
                small_to_real(x & 0xFFFFFFFF);
}

// The integer nearest to a number below 2^63 in magnitude.
ALWAYS_INLINE Longs nearest_integer(Doubles x) {
    constexpr double rounder = kRounder<Doubles>;
    const Doubles high = x * 0x1p-32 + rounder, low = x - (high - rounder) * 0x1p32 + rounder;
    return (bits(high) << 32) + (bits(low) - bits(splat(rounder)));
}

// Rounds towards zero. The result must fit a signed lane.
template <class V>
ALWAYS_INLINE Bits<V> truncate(V x) {
    if constexpr (kSingle<V>) return bits(__builtin_convertvector(x, Signed<V>));
    else return nearest_integer(times_sign_of(x, floor(abs(x))));
}

// Rounds towards zero, and stops at the ends of a signed integer of `Width` bits. NaN gives 0.
template <int Width, class V>
ALWAYS_INLINE Bits<V> saturate(V x) {
    constexpr auto end = Lane<Bits<V>>(1) << (Width - 1);
    const Bits<V> limit = has_sign(x) ^ (end - 1);
    return where(abs(x) >= Lane<V>(end), limit, truncate(only(abs(x) < Lane<V>(end), x)));
}

// These three are for a 32-bit value in the low half of a 64-bit lane.
using HalfFloats = VectorOf<float, VECTOR_BYTES / 2>::Type;
using HalfWords = VectorOf<std::uint32_t, VECTOR_BYTES / 2>::Type;

ALWAYS_INLINE Longs widen_integer(Longs x) { return ((x & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000; }

ALWAYS_INLINE Doubles widen_float(Longs x) {
#if defined(__AVX2__) && VECTOR_BYTES == 32  // GCC would convert each half apart.
    const __m256 packed = _mm256_permutevar8x32_ps((__m256)x, _mm256_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6));
    return _mm256_cvtps_pd(_mm256_castps256_ps128(packed));
#else
    return __builtin_convertvector((HalfFloats)__builtin_convertvector(x, HalfWords), Doubles);
#endif
}

ALWAYS_INLINE Longs narrow_float(Doubles x) {
    return __builtin_convertvector((HalfWords)__builtin_convertvector(x, HalfFloats), Longs);
}

// An int64 as a double from which float32 rounds just as it would from the integer. The bits that a
// double may lack are gathered into one, so that the first rounding cannot make a tie.
ALWAYS_INLINE Doubles to_real_for_float(Longs x) {
    const Longs large = is_nonzero((x + (1ull << 53)) >> 54);
    return to_real(where(large, (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FFull, x));
}

// Applies a function of doubles to vectors of either width.
template <class Function, class V>
ALWAYS_INLINE V in_doubles(Function function, V a, V b = V{}) {
    if constexpr (kSingle<V>) {
        using Both = VectorOf<double, 2 * VECTOR_BYTES>::Type;
        Both left = __builtin_convertvector(a, Both);
        const Both right = __builtin_convertvector(b, Both);
        UNROLL for (Size half = 0; half < kLanes<float>; half += kLanes<double>) {
            double* at = (double*)&left + half;
            store(at, function(load(at), load((const double*)&right + half)));
        }
        return __builtin_convertvector(left, Floats);
    } else {
        return function(a, b);
    }
}

}  // namespace lanewise
}  // namespace
}  // namespace glovebox
