// One matrix in scratch memory, with each row padded to whole vectors, and operations on its rows.
#pragma once

#include "simd.h"

namespace glovebox {
namespace {

// A strided view of a matrix.
template <class T>
struct Strided {
    const T* data;
    Size row_step, column_step;

    ALWAYS_INLINE T operator()(Size i, Size j) const { return data[i * row_step + j * column_step]; }
    ALWAYS_INLINE Strided from(Size i, Size j) const {
        return {data + i * row_step + j * column_step, row_step, column_step};
    }
};

// The columns of one block of a factorization: at least 8, and whole vectors.
template <class T>
constexpr Size kBlock = kLanes<T> > 8 ? kLanes<T> : 8;

template <class T>
struct Matrix {
    static constexpr Size W = kLanes<T>;
    // A tile's sums, one row of `source` and a factor fill the 16 registers of AVX2.
    static constexpr Size kTileRows = 4, kTileVectors = 3;
    const Size rows, columns, width, stride;
    Scratch<T> data;

    // The stride is padded, since a large power of two would map every row to the same cache set.
    Matrix(Size rows, Size columns)
        : rows(rows),
          columns(columns),
          width(round_up(columns, W)),
          stride(width + (width * sizeof(T) % 512 ? 0 : 64 / sizeof(T))),
          data(round_up(rows, W) * stride) {}

    ALWAYS_INLINE T* operator[](Size i) const { return data + i * stride; }
    Strided<T> strided() const { return {data, stride, 1}; }
    Strided<T> transposed() const { return {data, 1, stride}; }

    // Copies a contiguous matrix in, and returns whether all of it is finite.
    bool read(const T* from) {
        Mask<T> found = {};
        for (Size i = 0; i < rows && columns; ++i, from += columns) {
            T* const row = (*this)[i];
            store(row + width - W, Vector<T>{});
            if (columns < W) {
                for (Size j = 0; j < columns; ++j) row[j] = from[j];
                found |= (Mask<T>)(load(row) - load(row));
                continue;
            }
            for (Size start = 0; start < columns; start += W) {
                const Size j = smaller(start, columns - W);
                const Vector<T> values = load(from + j);
                store(row + j, values);
                found |= (Mask<T>)(values - values);
            }
        }
        bool finite = true;
        for (Size w = 0; w < W; ++w) finite &= !found[w];
        return finite;
    }

    // Copies the matrix out or, if `failed`, fills the output with NaN.
    void write(T* to, bool failed) const {
        for (Size i = 0; i < rows; ++i)
            for (Size j = 0; j < columns; ++j) to[i * columns + j] = failed ? kNaN<T> : (*this)[i][j];
    }

    // The row operations start at the vector that holds column `first`.
    static constexpr Size aligned(Size first) { return first / W * W; }

    ALWAYS_INLINE void swap_rows(Size i, Size k, Size first = 0) {
        T *const a = (*this)[i], *const b = (*this)[k];
        for (Size j = aligned(first), end = width; j < end; j += W) {
            const Vector<T> x = load(a + j);
            store(a + j, load(b + j));
            store(b + j, x);
        }
    }

    ALWAYS_INLINE void divide_row(Size i, T divisor, Size first = 0) {
        T* const row = (*this)[i];
        for (Size j = aligned(first), end = width; j < end; j += W)
            store(row + j, load(row + j) / divisor);
    }

    // Rows [top, bottom) -= factors [bottom - top, depth] times `depth` rows of `source`.
    // Nearly all the arithmetic of a factorization is here.
    void subtract_product(Size top, Size bottom, Strided<T> factors, Size depth, const T* source,
                          Size first = 0) {
        subtract_inline(top, bottom, factors, depth, source, first);
    }

    ALWAYS_INLINE void subtract_inline(Size top, Size bottom, Strided<T> factors, Size depth,
                                       const T* source, Size first) {
        Size i = top;
        for (; i + kTileRows <= bottom; i += kTileRows)
            strip<kTileRows>(i, factors.from(i - top, 0), depth, source, first);
        for (; i < bottom; ++i) strip<1>(i, factors.from(i - top, 0), depth, source, first);
    }

    // The same, to the bit, for a `source` too large for the L1 cache. With 32 registers, a tile of
    // twice the height reads it half as often.
    void subtract_tall(Size top, Size bottom, Strided<T> factors, Size depth, const T* source) {
        constexpr Size kTall = 2 * kTileRows;
        Size i = top;
        if constexpr (VECTOR_BYTES == 64)
            for (; i + kTall <= bottom; i += kTall) strip<kTall>(i, factors.from(i - top, 0), depth, source, 0);
        subtract_product(i, bottom, factors.from(i - top, 0), depth, source);
    }

  private:
    template <Size Rows>
    ALWAYS_INLINE void strip(Size i, Strided<T> factors, Size depth, const T* source, Size first) {
        Size j = aligned(first);
        // Two tiles of two vectors keep the processor busier than one of three and one of one.
        for (; j + kTileVectors * W <= width && j + 4 * W != width; j += kTileVectors * W)
            tile<Rows, kTileVectors>((*this)[i] + j, factors, depth, source + j);
        for (; j + 2 * W <= width; j += 2 * W) tile<Rows, 2>((*this)[i] + j, factors, depth, source + j);
        if (j < width) tile<Rows, 1>((*this)[i] + j, factors, depth, source + j);
    }

    template <Size Rows, Size Vectors>
    ALWAYS_INLINE void tile(T* corner, Strided<T> factors, Size depth, const T* source) const {
        const Size step = stride;
        Vector<T> sums[Rows][Vectors];
        UNROLL for (Size r = 0; r < Rows; ++r)
            UNROLL for (Size v = 0; v < Vectors; ++v) sums[r][v] = load(corner + r * step + v * W);
        _Pragma("GCC unroll 1") for (Size k = 0; k < depth; ++k) {
            Vector<T> row[Vectors];
            UNROLL for (Size v = 0; v < Vectors; ++v) row[v] = in_register<T>(load(source + k * step + v * W));
            UNROLL for (Size r = 0; r < Rows; ++r)
                UNROLL for (Size v = 0; v < Vectors; ++v) sums[r][v] -= factors(r, k) * row[v];
        }
        UNROLL for (Size r = 0; r < Rows; ++r)
            UNROLL for (Size v = 0; v < Vectors; ++v) store(corner + r * step + v * W, sums[r][v]);
    }
};

}  // namespace
}  // namespace glovebox
