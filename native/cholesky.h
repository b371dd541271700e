// The Cholesky factor of medium matrices, one at a time. No branch or address depends on a value.
#pragma once

#include "masks.h"
#include "matrix.h"

namespace glovebox {
namespace {
namespace blocked {

// Copies the lower triangle in, transposed. Below the diagonal, `u` gets zeros or is left alone.
// If `u` has strips, this fills the one that starts at row `top` and holds column `first`.
template <class T>
void read_lower(const T* from, Matrix<T>& u, Size n, Size top = 0, Size first = 0) {
    constexpr Size W = kLanes<T>;
    for (Size i = first; i < smaller(n, first + u.width); i += W) {
        for (Size j = 0; j <= i; j += W) {
            Vector<T> square[W];
            UNROLL for (Size w = 0; w < W; ++w) {
                const T* const row = from + smaller(i + w, n - 1) * n + j;
                square[w] = j + W <= n ? load(row) : load_first(row, n - j);
                if (j == i) square[w] = lane_numbers<T>(0) <= Integer<T>(w) ? square[w] : Vector<T>{};
            }
            transpose<T>(square);
            UNROLL for (Size w = 0; w < W; ++w) store(u[top + j + w] + (i - first), square[w]);
        }
    }
}

// The inverse of `read_lower`, with zeros above the diagonal. All is NaN if it `failed`.
template <class T>
void write_lower(const Matrix<T>& u, Mask<T> failed, T* to, Size n, Size top = 0, Size first = 0) {
    constexpr Size W = kLanes<T>;
    for (Size i = first; i < smaller(n, first + u.width); i += W) {
        for (Size j = 0; j < n; j += W) {
            Vector<T> square[W] = {};
            if (j <= i) {
                UNROLL for (Size w = 0; w < W; ++w) square[w] = load(u[top + j + w] + (i - first));
                transpose<T>(square);
            }
            UNROLL for (Size w = 0; w < W; ++w) {
                if (i + w >= n) break;
                if (j == i) square[w] = lane_numbers<T>(0) <= Integer<T>(w) ? square[w] : Vector<T>{};
                square[w] = blend<T>(failed, splat(kNaN<T>), square[w]);
                T* const row = to + (i + w) * n + j;
                j + W <= n ? store(row, square[w]) : store_first(row, square[w], n - j);
            }
        }
    }
}

// Left-looking, on the transpose, whose rows are the factor's columns.
template <class T>
void cholesky(Size count, Size n, const T* input, T* output) {
    constexpr Size W = kLanes<T>, B = Matrix<T>::kTileRows;
    Matrix<T> u(n, n);
    for (Size index = 0; index < count; ++index, input += n * n, output += n * n) {
        read_lower(input, u, n);
        bool failed = false;
        for (Size first = 0; first < n; first += B) {
            const Size depth = smaller(B, n - first);
            if (index + 1 < count) prefetch(input + n * n, output, first * n, depth * n);
            u.subtract_inline(first, first + depth, u.transposed().from(first, 0), first, u[0], first);
            // The block on the diagonal is factored as scalars, and the rest of its rows solved by it.
            T corner[B][B] = {};
            UNROLL for (Size c = 0; c < B; ++c) {
                if (c >= depth) break;
                UNROLL for (Size e = 0; e <= c; ++e) {
                    T rest = u[first + e][first + c];
                    UNROLL for (Size l = 0; l < e; ++l) rest -= corner[c][l] * corner[e][l];
                    // A non-finite entry anywhere in a row propagates to its diagonal entry.
                    if (e == c) failed |= !(rest > 0) | (rest - rest != 0);
                    corner[c][e] = e == c ? root(rest) : rest / corner[e][e];
                }
            }
            for (Size j = u.aligned(first); j < u.width; j += W) {
                Vector<T> rows[B];
                UNROLL for (Size c = 0; c < B; ++c) {
                    if (c >= depth) break;
                    rows[c] = load(u[first + c] + j);
                    UNROLL for (Size e = 0; e < c; ++e) rows[c] -= corner[c][e] * rows[e];
                    rows[c] /= corner[c][c];
                    const auto diagonal = lane_numbers<T>(j) == Integer<T>(first + c);
                    store(u[first + c] + j, diagonal ? splat(corner[c][c]) : rows[c]);
                }
            }
        }
        write_lower(u, everywhere<T>(failed), output, n);
    }
}

}  // namespace blocked
}  // namespace
}  // namespace glovebox
