// What the oblivious kernels share: selection by masks, elements' types, and the use of threads.
#pragma once

#include "../steps/walk.h"
#include "oblivious.h"

namespace glovebox {
namespace {
namespace oblivious {

using Word = std::int32_t;
using Words = Vector<Word>;
constexpr Size kWords = kLanes<Word>;

constexpr Size larger(Size a, Size b) { return a < b ? b : a; }

// The compiler must not learn that a scalar is a mask, or it might branch on it.
template <class T>
ALWAYS_INLINE T opaque(T x) {
    __asm__("" : "+r"(x));
    return x;
}

// For integers and vectors of them. Each lane of `mask` has all its bits set, or none.
template <class T>
ALWAYS_INLINE T blend(T mask, T chosen, T otherwise) {
    return otherwise ^ ((chosen ^ otherwise) & mask);
}

template <class To, class From>
ALWAYS_INLINE To bits_as(From x) {
    static_assert(sizeof(To) == sizeof(From));
    To bits;
    __builtin_memcpy(&bits, &x, sizeof bits);
    return bits;
}

template <class T>
ALWAYS_INLINE T read_at(const char* from) {
    T x;
    __builtin_memcpy(&x, from, sizeof x);
    return x;
}

template <class T>
ALWAYS_INLINE void write_at(char* to, T x) {
    __builtin_memcpy(to, &x, sizeof x);
}

// Calls `visit` with a zero of the type in which elements are added: unsigned, for integers.
template <class Visit>
ALWAYS_INLINE void with_addend(Element element, Visit visit) {
    switch (element) {
        case Element::kBool: return visit(std::uint8_t());
        case Element::kInt32: return visit(std::uint32_t());
        case Element::kInt64: return visit(std::uint64_t());
        case Element::kFloat32: return visit(float());
        case Element::kFloat64: return visit(double());
    }
}

// Calls `visit` with an unsigned zero as wide as an element.
template <class Visit>
ALWAYS_INLINE void with_bits(Element element, Visit visit) {
    if (bytes_of(element) == 1) visit(std::uint8_t());
    else if (bytes_of(element) == 4) visit(std::uint32_t());
    else visit(std::uint64_t());
}

// Of scalars or vectors, whose elements were T in memory.
template <class T, class X>
ALWAYS_INLINE X plus(X a, X b) {
    if constexpr (sizeof(T) == 1) return a | b;
    else return a + b;
}

// Some elements as `To`: where they lie if they can, and otherwise in `buffer`.
template <class To, class T>
ALWAYS_INLINE const To* fetch(To* buffer, const T* from, const Walk& walk, Size first, Size count) {
    if constexpr (std::is_same_v<To, T>)
        if (is_dense(walk)) return from + first;
    const Size stride = inner_stride(walk);
    runs(walk, first, count, [=](Size offset, Size done, Size length) LAMBDA_INLINE {
        To* __restrict to = buffer + done;
        if (stride == 1) for (Size i = 0; i < length; ++i) to[i] = from[offset + i];
        else for (Size i = 0; i < length; ++i) to[i] = from[offset + i * stride];
    });
    return buffer;
}

template <class T>
ALWAYS_INLINE void copy_row(T* to, const T* row, const Walk& columns, Size first, Size count) {
    if (columns.size == 1) *to = *row;
    else if (const T* found = fetch(to, row, columns, first, count); found != to)
        __builtin_memcpy(to, found, count * sizeof(T));
}

inline Size offset_of(const Walk& walk, Size index) {
    Size offset;
    list_offsets(walk, index, 1, &offset);
    return offset;
}

// How many threads a job of so many nanoseconds is worth.
inline Size threads_worth(double cost, int threads) {
    return cost < 2e4 * threads ? larger(1, Size(cost / 2e4)) : threads;
}

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
