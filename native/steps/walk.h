// Strided iteration over an operand's elements, and their division among the parts of a step.
#pragma once

#include "../simd.h"
#include "step.h"

namespace glovebox {
namespace {

constexpr Size ceiling(Size size, Size step) { return (size + step - 1) / step; }

template <class T>
T* start(const Operand& operand, const Part& part) {
    return reinterpret_cast<T*>(part.buffers[operand.buffer]) + operand.offset;
}

inline Size inner_stride(const Walk& walk) { return walk.axes[walk.rank - 1].stride; }
inline bool is_dense(const Walk& walk) { return walk.rank == 1 && inner_stride(walk) == 1; }

struct Range {
    Size first, last;
};

// Range `index` of `count` nearly equal ranges that cover `size`, and begin at multiples of `unit`.
// It may be empty.
inline Range share(Size size, Size unit, Size index, Size count) {
    const Size units = ceiling(size, unit), each = units / count, spare = units % count;
    const Size first = index * each + smaller(index, spare);
    return {smaller(first * unit, size), smaller((first + each + (index < spare)) * unit, size)};
}

// Calls `visit(offset, done, length)` for each run along the inner axis, over `count` elements.
template <class Visit>
ALWAYS_INLINE void runs(const Walk& walk, Size first, Size count, Visit visit) {
    const Axis* axes = walk.axes;
    const int inner = walk.rank - 1;
    const Size size = axes[inner].size, stride = axes[inner].stride;
    if (!inner) return visit(first * stride, 0, count);
    const int next = inner - 1;
    const Size rows = axes[next].size, pitch = axes[next].stride;
    Size index[kMaxAxes], offset = 0, skipped = first % size, row = first / size % rows;
    first = first / size / rows;
    for (int axis = next - 1; axis >= 0; first /= axes[axis--].size)
        offset += (index[axis] = first % axes[axis].size) * axes[axis].stride;
    for (Size done = 0;; skipped = 0) {
        const Size length = smaller(size - skipped, count - done);
        visit(offset + row * pitch + skipped * stride, done, length);
        if ((done += length) == count) return;
        if (++row < rows) continue;
        row = 0;
        int axis = next - 1;
        for (; ++index[axis] == axes[axis].size; index[axis--] = 0)
            offset -= (axes[axis].size - 1) * axes[axis].stride;
        offset += axes[axis].stride;
    }
}

inline void list_offsets(const Walk& walk, Size first, Size count, Size* offsets) {
    const Size stride = inner_stride(walk);
    runs(walk, first, count, [=](Size offset, Size done, Size length) LAMBDA_INLINE {
        for (Size i = 0; i < length; ++i, offset += stride) offsets[done + i] = offset;
    });
}

inline Size offset_of(const Walk& walk, Size index) {
    Size offset;
    list_offsets(walk, index, 1, &offset);
    return offset;
}

// Takes a cache line from any other core that holds it, which a store would have to wait for.
ALWAYS_INLINE void prefetch_to_write(const void* address) {
#ifdef __AVX2__  // The few processors with AVX2 that lack this instruction ignore it.
    __asm__ volatile("prefetchw (%0)" ::"r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

// Runs are often short, and a call of memcpy would cost more than the copy.
template <class T>
ALWAYS_INLINE void copy_run(T* to, const T* from, Size length) {
    constexpr Size lanes = kLanes<T>;
    if (length < lanes) {
        UNROLL for (Size i = 0; i < lanes - 1; ++i)
            if (i < length) to[i] = from[i];
        return;
    }
    _Pragma("GCC unroll 4")
    for (Size i = 0; i < length - lanes; i += lanes) store(to + i, in_register<T>(load(from + i)));
    store(to + length - lanes, load(from + length - lanes));
}

template <class T>
ALWAYS_INLINE void fill_run(T* to, T value, Size length) {
    constexpr Size lanes = kLanes<T>;
    if (length < lanes) {
        UNROLL for (Size i = 0; i < lanes - 1; ++i)
            if (i < length) to[i] = value;
        return;
    }
    _Pragma("GCC unroll 4") for (Size i = 0; i < length - lanes; i += lanes) store(to + i, splat(value));
    store(to + length - lanes, splat(value));
}

}  // namespace
}  // namespace glovebox
