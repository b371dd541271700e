// Sums, sums of squares, gather and scatter-add over the rows of dense matrices.
#pragma once

#include "walk.h"

namespace glovebox {
namespace {
namespace rows {

constexpr Size kStrip = 256;

template <class T>
ALWAYS_INLINE Vector<double> load_doubles(const T* from) {
    typename VectorOf<T, kLanes<double> * sizeof(T)>::Type narrow;
    __builtin_memcpy(&narrow, from, sizeof narrow);
    Vector<double> wide;
    UNROLL for (Size lane = 0; lane < kLanes<double>; ++lane) wide[lane] = narrow[lane];
    return wide;
}

constexpr Size kWays = 16;

// Accumulates in float64, to limit the rounding error of a long float32 sum.
template <class T>
ALWAYS_INLINE double running_total(const T* x, Size count) {
    constexpr Size lanes = kLanes<double>, vectors = kWays / lanes;
    Vector<double> sums[vectors] = {};
    double rest = 0;
    Size i = 0;
    for (; i + kWays <= count; i += kWays)
        UNROLL for (Size j = 0; j < vectors; ++j) sums[j] += load_doubles(x + i + j * lanes);
    _Pragma("GCC unroll 1") for (; i < count; ++i) rest += x[i];
    if (count < kWays) return rest;
    UNROLL for (Size half = vectors / 2; half; half /= 2)
        UNROLL for (Size j = 0; j < half; ++j) sums[j] += sums[j + half];
    return lane_sum<double>(sums[0]) + rest;
}

ALWAYS_INLINE float total(const float* x, Size count) { return running_total(x, count); }

// Pairwise summation, as no type is wider.
inline double total(const double* x, Size count) {
    if (count <= 4096) return running_total(x, count);
    const Size half = round_up(count / 2, kWays);
    return total(x, half) + total(x + half, count - half);
}

template <class T>
void sum(const Step& step, const Part& part) {
    const Operand& x = step.operands[0];
    const Size terms = x.rows.size, width = x.columns.size, strips = ceiling(width, kStrip);
    const T* in = start<T>(x, part);
    T* out = start<T>(step.operands[1], part);
    const Range range = share(x.stack.size * strips, 1, part.index, part.count);
    if (width == 1) {
        for (Size item = range.first; item < range.last; ++item) out[item] = total(in + item * terms, terms);
        return;
    }
    for (Size item = range.first; item < range.last; ++item) {
        const Size matrix = item / strips, first = item % strips * kStrip;
        const Size count = smaller(kStrip, width - first);
        const T* row = in + matrix * terms * width + first;
        double sums[kStrip];
        for (Size j = 0; j < count; ++j) sums[j] = 0;
        Size i = 0;
        for (; i + 4 <= terms; i += 4, row += 4 * width)
            for (Size j = 0; j < count; ++j)
                sums[j] += (double(row[j]) + row[width + j]) +
                           (double(row[2 * width + j]) + row[3 * width + j]);
        for (; i < terms; ++i, row += width)
            for (Size j = 0; j < count; ++j) sums[j] += row[j];
        for (Size j = 0; j < count; ++j) out[matrix * width + first + j] = sums[j];
    }
}

inline void squares(const Step& step, const Part& part) {
    constexpr Size lanes = kLanes<double>;
    const Operand& x = step.operands[0];
    const Size width = x.columns.size;
    const Range range = share(x.rows.size, 1, part.index, part.count);
    for (Size i = range.first; i < range.last; ++i) {
        const float* row = start<float>(x, part) + i * width;
        const auto add = [row](Vector<double>& sum, Size j) LAMBDA_INLINE {
            const Vector<double> wide = load_doubles(row + j);
            sum += wide * wide;
        };
        Vector<double> even = {}, odd = {};
        Size j = 0;
        for (; j + 2 * lanes <= width; j += 2 * lanes) add(even, j), add(odd, j + lanes);
        double total = fold<double>(even + odd, [](auto a, auto b) { return a + b; })[0];
        for (; j < width; ++j) total += double(row[j]) * row[j];
        start<double>(step.operands[1], part)[i] = total;
    }
}

inline std::int64_t integer(const Operand& ids, const Part& part, Size index) {
    if (ids.width == 4) return start<std::int32_t>(ids, part)[index];
    return start<std::int64_t>(ids, part)[index];
}

// An id that is out of range reads zeros.
template <class T>
void gather(const Step& step, const Part& part) {
    const Operand &table = step.operands[0], &ids = step.operands[1];
    const Size width = table.columns.size;
    const T* from = start<T>(table, part);
    const Range range = share(ids.rows.size, 1, part.index, part.count);
    for (Size i = range.first; i < range.last; ++i) {
        T* to = start<T>(step.operands[2], part) + i * width;
        const std::int64_t id = integer(ids, part, i);
        if (id < 0 || id >= table.rows.size) __builtin_memset(to, 0, width * sizeof(T));
        else copy_run(to, from + id * width, width);
    }
}

// An id that is out of range is skipped. Parts split the columns, so repeated ids add up in order.
template <class T>
void scatter_add(const Step& step, const Part& part) {
    const Operand &ids = step.operands[0], &table = step.operands[2];
    const Size width = table.columns.size;
    const Range range = share(width, kStrip, part.index, part.count);
    for (Size i = 0; i < ids.rows.size; ++i) {
        const std::int64_t id = integer(ids, part, i);
        if (id < 0 || id >= table.rows.size) continue;
        const T* __restrict from = start<T>(step.operands[1], part) + i * width;
        T* __restrict to = start<T>(table, part) + id * width;
        for (Size j = range.first; j < range.last; ++j) to[j] += from[j];
    }
}

}  // namespace rows
}  // namespace
}  // namespace glovebox
