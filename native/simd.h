// Vectors of VECTOR_BYTES bytes, through the vector extensions of GCC and Clang.
//
// Everything is in an unnamed namespace, and no library template is instantiated: the linker could
// otherwise hand one instruction set's copy of a function to another's callers.
#pragma once

#include <cstdint>
#include <limits>
#include <new>
#include <type_traits>
#include <utility>

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "kernels.h"

#ifndef ALWAYS_INLINE
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define LAMBDA_INLINE __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace glovebox {
namespace {

template <class T, int Bytes = VECTOR_BYTES>
struct VectorOf {
    typedef T Type __attribute__((vector_size(Bytes)));
};

template <class T>
using Vector = typename VectorOf<T>::Type;
// A comparison's result: integers of the same width, with all bits set where it holds.
template <class T>
using Mask = decltype(Vector<T>{} < Vector<T>{});
// The integer as wide as a float.
template <class T>
using Integer = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
constexpr Size kLanes = VECTOR_BYTES / sizeof(T);
template <class T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();
// Whether one instruction compares vectors of these integers. Else a difference's sign is faster.
template <class Whole>
#if defined(__SSE2__) && !defined(__SSE4_2__)
constexpr bool kCompares = sizeof(Whole) < 8;
#else
constexpr bool kCompares = true;
#endif

constexpr Size smaller(Size a, Size b) { return a < b ? a : b; }
constexpr Size round_up(Size size, Size step) { return (size + step - 1) / step * step; }

template <class T>
ALWAYS_INLINE Vector<T> splat(T value) {
    return value - Vector<T>{};
}

// first, first + 1, ...
template <class T>
ALWAYS_INLINE Vector<Integer<T>> lane_numbers(Size first) {
    Vector<Integer<T>> numbers = {};
    UNROLL for (Size w = 0; w < kLanes<T>; ++w) numbers[w] = w;
    return numbers + Integer<T>(first);
}

template <class T>
ALWAYS_INLINE Vector<T> load(const T* from) {
    Vector<T> vector;
    __builtin_memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class T>
ALWAYS_INLINE void store(T* to, Vector<T> vector) {
    __builtin_memcpy(to, &vector, sizeof vector);
}

// These two touch only the first `count` elements in memory. The other lanes are loaded as zeros.
template <class T>
ALWAYS_INLINE Vector<T> load_first(const T* from, Size count) {
#if defined(__AVX512F__) && VECTOR_BYTES == 64
    return (Vector<T>)_mm512_maskz_loadu_epi32((1u << count * sizeof(T) / 4) - 1, from);
#else
    Vector<T> vector = {};
    __builtin_memcpy(&vector, from, count * sizeof(T));
    return vector;
#endif
}

template <class T>
ALWAYS_INLINE void store_first(T* to, Vector<T> vector, Size count) {
#if defined(__AVX512F__) && VECTOR_BYTES == 64
    _mm512_mask_storeu_epi32(to, (1u << count * sizeof(T) / 4) - 1, (__m512i)vector);
#else
    __builtin_memcpy(to, &vector, count * sizeof(T));
#endif
}

// One lane of x, in every lane. Each lane of `lane` has its number.
template <class T>
ALWAYS_INLINE Vector<T> pick(Vector<T> x, Vector<Integer<T>> lane) {
#if defined(__AVX512F__) && VECTOR_BYTES == 64
    // Without a mask, GCC 12 warns of an uninitialised value in its own header.
    if constexpr (sizeof(T) == 4) return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)lane, x);
    else return _mm512_maskz_permutexvar_pd(0xff, (__m512i)lane, x);
#else
    return splat<T>(x[lane[0]]);
#endif
}

template <class T>
ALWAYS_INLINE Vector<T> magnitude(Vector<T> x) {
    return (Vector<T>)((Mask<T>)x & ~(Mask<T>)splat<T>(-0.0));
}

// Selects by the sign bit, as a blend instruction does, so a stored mask needs no comparison.
template <class T>
ALWAYS_INLINE Vector<T> choose(Mask<T> mask, Vector<T> chosen, Vector<T> otherwise) {
    return mask < 0 ? chosen : otherwise;
}

// Pins a vector in a register. GCC would reload it for each use, and loads would be the bottleneck.
template <class T>
ALWAYS_INLINE Vector<T> in_register(Vector<T> x) {
#if defined(__AVX2__) && (VECTOR_BYTES == 32 || defined(__AVX512F__))
    __asm__("" : "+v"(x));
#endif
    return x;
}

// A splat straight from memory. GCC would compute on the scalar, and splat that with a shuffle.
template <class T>
ALWAYS_INLINE Vector<T> broadcast(const T& value) {
    return in_register<T>(splat(value));
}

// Each step prefetches a small range, so that memory traffic overlaps the arithmetic.
template <class T>
ALWAYS_INLINE void prefetch(const T* input, T* output, Size first, Size count) {
    for (Size e = first; e < first + count; e += 64 / sizeof(T)) {
        __builtin_prefetch(input + e, 0, 2);
        __builtin_prefetch(output + e, 1, 2);
    }
}

template <class T>
ALWAYS_INLINE void prefetch(const T* input, Size first, Size count) {
    for (Size e = first; e < first + count; e += 64 / sizeof(T)) __builtin_prefetch(input + e, 0, 2);
}

ALWAYS_INLINE float root(float x) { return __builtin_sqrtf(x); }
ALWAYS_INLINE double root(double x) { return __builtin_sqrt(x); }

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Mask<T>{__VA_ARGS__})
#endif

// Swaps the off-diagonal blocks of side `Side`, and then of each smaller power of two.
template <class T, int Side, int... Lane>
ALWAYS_INLINE void swap_blocks(Vector<T>* rows, std::integer_sequence<int, Lane...> lanes) {
    constexpr int width = kLanes<T>;
    UNROLL for (int i = 0; i < width; ++i) {
        if (i & Side) continue;
        const Vector<T> a = rows[i], b = rows[i | Side];
        rows[i] = SHUFFLE(a, b, (Lane & Side ? width + Lane - Side : Lane)...);
        rows[i | Side] = SHUFFLE(a, b, (Lane & Side ? width + Lane : Lane + Side)...);
    }
    if constexpr (Side > 1) swap_blocks<T, Side / 2>(rows, lanes);
}

// Transposes a square of kLanes vectors in place.
template <class T>
ALWAYS_INLINE void transpose(Vector<T>* rows) {
    swap_blocks<T, kLanes<T> / 2>(rows, std::make_integer_sequence<int, kLanes<T>>());
}

template <class T, int Side, class Combine, int... Lane>
ALWAYS_INLINE Vector<T> fold_from(Vector<T> x, Combine combine,
                                  std::integer_sequence<int, Lane...> lanes) {
    x = combine(x, SHUFFLE(x, x, (Lane ^ Side)...));
    if constexpr (Side > 1) return fold_from<T, Side / 2>(x, combine, lanes);
    return x;
}

// A horizontal reduction, whose result is in every lane.
template <class T, class Combine>
ALWAYS_INLINE Vector<T> fold(Vector<T> x, Combine combine) {
    return fold_from<T, kLanes<T> / 2>(x, combine, std::make_integer_sequence<int, kLanes<T>>());
}

template <class T>
ALWAYS_INLINE T lane_sum(Vector<T> x) {
    return fold<T>(x, [](Vector<T> a, Vector<T> b) { return a + b; })[0];
}

// Scratch memory, aligned for vectors and zeroed.
template <class T>
class Scratch {
    static constexpr std::align_val_t kAlignment{64};
    T* data_;

  public:
    explicit Scratch(Size count)
        : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {
        __builtin_memset(static_cast<void*>(data_), 0, count * sizeof(T));
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() { ::operator delete(data_, kAlignment); }
    operator T*() const { return data_; }
};

}  // namespace
}  // namespace glovebox
