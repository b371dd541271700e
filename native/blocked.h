// Pivoted elimination of medium matrices, one at a time. A panel of a few columns is eliminated
// together, so that the rest of the matrix is updated by a matrix product.
#pragma once

#include "determinant.h"
#include "matrix.h"
#include "triangular.h"

namespace glovebox {
namespace {
namespace blocked {

// A block of columns, stored as rows, so that finding a pivot and eliminating run along vectors.
template <class T>
struct Panel {
    using V = Vector<T>;
    static constexpr Size W = kLanes<T>, B = kBlock<T>;

    using Integer = glovebox::Integer<T>;

    Matrix<T> columns;
    Integer low_bits = 1;  // A mask wide enough for a row index.
    Scratch<Integer> numbers;  // 0, 1, 2, ...: each lane's row. -1 past the last row.
    Scratch<Size> swaps;
    Scratch<T> pivots;

    explicit Panel(Size n)
        : columns(B, n), numbers(round_up(n, W)), swaps(n), pivots(round_up(n, W)) {
        for (Size i = 0; i < round_up(n, W); ++i) {
            numbers[i] = i < n ? i : -1;
            pivots[i] = 1;
        }
        while (low_bits < n) low_bits = 2 * low_bits + 1;
    }

    // Loads the panel: a's columns from `first` on, in the rows from `top` on.
    void read(const Matrix<T>& a, Size first, Size top) {
        for (Size i = top; i < a.rows; i += W) {
            for (Size j = 0; j < B && first + j < a.width; j += W) {
                V square[W];
                UNROLL for (Size w = 0; w < W; ++w) square[w] = load(a[i + w] + first + j);
                transpose<T>(square);
                UNROLL for (Size w = 0; w < W; ++w) store(columns[j + w] + i, square[w]);
            }
        }
    }

    // Finds the pivot of column c from row k on, keeps its row in `top`, and puts row k there.
    //
    // One maximum finds both the magnitude and the row: a key is the magnitude with the row index
    // in its lowest bits. Entries that agree in all other bits tie, and the first of them wins.
    //
    // The keys are compared as integers. As floats they could be NaN or denormal, and a processor
    // that flushes denormals would erase the row. Every key but 0 names a row in [k, n).
    ALWAYS_INLINE T pivot(Size c, Size k) {
        using Keys = Vector<Integer>;
        const auto larger = [](Keys a, Keys b) LAMBDA_INLINE {
            if constexpr (kCompares<Integer>) return a > b ? a : b;
            else return a - ((a - b) & (a - b) >> 63);
        };
        Keys best = {};
        for (Size i = k / W * W, end = columns.width; i < end; i += W) {
            const Keys number = load<Integer>(numbers + i);
            const V entries = load(columns[c] + i);
            const Keys key = ((Keys)magnitude<T>(entries) | low_bits) ^ number;
            if constexpr (kCompares<Integer>)
                best = larger((entries != 0) & (number >= Integer(k)) ? key : Keys{}, best);
            else best = larger(key & (Keys)(entries != 0) & ~((number - k) >> 63), best);
        }
        const Integer winner = fold<Integer>(best, larger)[0];
        const Size row = swaps[k] = winner ? ~winner & low_bits : k;
        UNROLL for (Size j = 0; j < B; ++j) top[j] = columns[j][row];
        const T found = columns[c][row];
        pivots[k] = row == k ? found : -found;
        set_row(row, [&](Size j) LAMBDA_INLINE { return columns[j][k]; });
        return found;
    }

    // Stores whole vectors: a vector load just after a partial store would stall store forwarding.
    template <class Value>
    ALWAYS_INLINE void set_row(Size row, Value value) {
        const Size i = row / W * W;
        const Mask<T> here = (Mask<T>)load<Integer>(numbers + i) == Integer(row);
        UNROLL for (Size j = 0; j < B; ++j)
            store(columns[j] + i, choose<T>(here, splat<T>(value(j)), load(columns[j] + i)));
    }

    // One step of elimination on columns from `first` and rows from `start`. Column c is left
    // holding the multipliers. Row k is left for the caller to set.
    ALWAYS_INLINE void eliminate(Size c, T found, Size first, Size start) {
        T* const data = columns[0];
        const Size stride = columns.stride;
        V tops[B];
        UNROLL for (Size j = 0; j < B; ++j) tops[j] = splat(top[j]);
        for (Size i = start / W * W, end = columns.width; i < end; i += W) {
            const V factors = load(data + c * stride + i) / found;
            UNROLL for (Size j = 0; j < B; ++j)
                if (j >= first) store(data + j * stride + i, load(data + j * stride + i) - factors * tops[j]);
            store(data + c * stride + i, factors);
        }
    }

    // Writes the determinant, and returns whether the matrix is singular or not finite.
    bool finish(bool finite, Determinants<T> out, Size index) const {
        // Lane w multiplies pivots w, w + W, ...; then the lanes' products are combined.
        PivotProduct<T> parts, whole;
        for (Size i = 0; i < columns.width; i += W) parts.multiply(load(pivots + i));
        for (Size w = 0; w < W; ++w) {
            whole.multiply(splat(parts.fraction[w]));
            whole.exponent += parts.exponent[w];
        }
        // The first zero or non-finite pivot decides between singular and not finite.
        Size k = 0;
        while (k < columns.columns && pivots[k] != 0 && pivots[k] - pivots[k] == 0) ++k;
        const bool stopped = k < columns.columns, zero = stopped && pivots[k] == 0;
        whole.spoilt = splat<T>(!finite || (stopped && !zero)) != 0;
        whole.singular = splat<T>(zero) != 0;
        whole.write(out, index, 1);
        return stopped || !finite;
    }

    T top[B] = {};  // The pivot's row.
};

// Gauss-Jordan elimination in place.
template <class T>
void invert(Size count, Size n, const T* input, T* output, Determinants<T> determinants) {
    constexpr Size W = kLanes<T>, B = kBlock<T>;
    Matrix<T> a(n, n), pivot_rows(B, n);
    Panel<T> panel(n);
    Scratch<int> order(n);
    for (Size index = 0; index < count; ++index, input += n * n, output += n * n) {
        const bool finite = a.read(input);
        for (Size first = 0; first < n; first += B) {
            const Size depth = smaller(B, n - first);
            panel.read(a, first, 0);
            // The panel ends up holding each row's multipliers. Those that a pivot row had before
            // it was chosen go to `triangle`. Multiplying them out into the block's inverse would
            // save a step, but leave a @ inverse far from the identity if it is ill conditioned.
            T triangle[B][B] = {};
            for (Size c = 0; c < depth; ++c) {
                if (index + 1 < count) prefetch(input + n * n, output, (first + c) * n, n);
                const T found = panel.pivot(c, first + c), reciprocal = 1 / found;
                panel.eliminate(c, found, c + 1, 0);
                UNROLL for (Size j = 0; j < B; ++j) triangle[c][j] = panel.top[j];
                panel.set_row(first + c, [&](Size j) LAMBDA_INLINE {
                    return (j < c ? 0 : j == c ? -1 : triangle[c][j]) * reciprocal;
                });
            }
            for (Size k = first; k < first + depth; ++k) {
                T *const own = a[k], *const other = a[panel.swaps[k]], *const kept = pivot_rows[k - first];
                for (Size j = 0, end = a.width; j < end; j += W) {
                    store(kept + j, load(other + j));
                    store(other + j, load(own + j));
                    store(own + j, Vector<T>{});
                }
            }
            // Set these columns to the identity's, so that the product also writes the panel back.
            for (Size j = first; j < smaller(first + B, a.width); j += W) {
                for (Size i = 0; i < n; ++i) store(a[i] + j, Vector<T>{});
                for (Size c = 0; c < depth; ++c) store(pivot_rows[c] + j, Vector<T>{});
            }
            for (Size c = 0; c < depth; ++c) pivot_rows[c][first + c] = 1;
            for (Size j = 0, end = a.width; j < end; j += W) {
                Vector<T> rows[B];
                UNROLL for (Size c = 0; c < B; ++c) {
                    rows[c] = load(pivot_rows[c] + j);
                    UNROLL for (Size earlier = 0; earlier < c; ++earlier)
                        rows[c] -= triangle[c][earlier] * rows[earlier];
                    store(pivot_rows[c] + j, rows[c]);
                }
            }
            // The common depth is passed as a constant, so that the compiler can unroll by it.
            const Strided<T> factors = panel.columns.transposed();
            if (depth == B) a.subtract_inline(0, n, factors, B, pivot_rows[0], 0);
            else a.subtract_product(0, n, factors, depth, pivot_rows[0]);
        }
        if (panel.finish(finite, determinants, index)) {
            a.write(output, true);
            continue;
        }
        // That was the inverse of the matrix with its rows swapped: swap the columns back.
        for (Size j = 0; j < n; ++j) order[j] = int(j);
        for (Size k = n - 1; k >= 0; --k) {
            const int other = order[panel.swaps[k]];
            order[panel.swaps[k]] = order[k];
            order[k] = other;
        }
        Size i = 0;
        for (; i + 4 <= n; i += 4)
            for (Size j = 0; j < n; ++j) {
                const T* const from = a[i] + order[j];
                UNROLL for (Size r = 0; r < 4; ++r)
                    __builtin_memcpy(output + (i + r) * n + j, from + r * a.stride, sizeof(T));
            }
        for (; i < n; ++i)
            for (Size j = 0; j < n; ++j) output[i * n + j] = a[i][order[j]];
    }
}

// LU, applied to the right-hand side as it goes. L is not kept: below the diagonal, `a` is garbage.
// A zero pivot has multipliers of zero.
template <class T>
void eliminate(Matrix<T>& a, Matrix<T>& b, Panel<T>& panel) {
    const Size n = a.rows;
    for (Size first = 0; first < n; first += kBlock<T>) {
        const Size depth = smaller(kBlock<T>, n - first), last = first + depth;
        panel.read(a, first, first);
        // The multipliers of the block's own rows: later steps overwrite them in the panel.
        T triangle[kBlock<T>][kBlock<T>];
        for (Size c = 0; c < depth; ++c) {
            const T pivot = panel.pivot(c, first + c);
            panel.eliminate(c, pivot == 0 ? 1 : pivot, c + 1, first + c);
            for (Size j = 0; j < c; ++j) triangle[c][j] = panel.top[j];
        }
        const auto apply = [&](Matrix<T>& rows, Size from, Size rest) {
            for (Size k = first; k < last; ++k) rows.swap_rows(k, panel.swaps[k], from);
            for (Size c = 1; c < depth; ++c)
                rows.subtract_product(first + c, first + c + 1, {triangle[c], 0, 1}, c, rows[first], from);
            const Strided<T> multipliers = panel.columns.transposed().from(last, 0);
            rows.subtract_product(last, n, multipliers, depth, rows[first], rest);
        };
        apply(a, first, last);
        if (b.columns) apply(b, 0, 0);
    }
}

template <class T>
void solve(Size count, Size n, Size m, const T* left, const T* right, T* x,
           Determinants<T> determinants) {
    Matrix<T> a(n, n), b(n, m);
    Panel<T> panel(n);
    for (Size index = 0; index < count; ++index) {
        const bool finite = a.read(left + index * n * n);
        b.read(right + index * n * m);
        eliminate(a, b, panel);
        const bool failed = panel.finish(finite, determinants, index);
        if (m) substitute(a.strided(), b, false);
        b.write(x + index * n * m, failed);
    }
}

}  // namespace blocked
}  // namespace
}  // namespace glovebox
