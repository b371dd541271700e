// Small matrices, one in each SIMD lane. No branch or address depends on a value.
#pragma once

#include <type_traits>

#include "determinant.h"

namespace glovebox {
namespace {
namespace lanes {

constexpr Size kLargest = 32;

// Up to kLanes consecutive matrices of a batch. A short last group repeats its last matrix.
template <class T>
struct Group {
    using V = Vector<T>;
    static constexpr Size W = kLanes<T>;

    Size first, count;

    Group(Size first, Size total) : first(first), count(smaller(W, total - first)) {}

    // to[e] gets element e of every matrix.
    ALWAYS_INLINE void gather(const T* batch, Size size, V* to) const {
        const T* from[W];
        UNROLL for (Size w = 0; w < W; ++w) from[w] = batch + (first + smaller(w, count - 1)) * size;
        if (size < W) {
            for (Size e = 0; e < size; ++e)
                for (Size w = 0; w < W; ++w) to[e][w] = from[w][e];
            return;
        }
        for (Size start = 0; start < size; start += W) {
            const Size e = smaller(start, size - W);
            V square[W];
            UNROLL for (Size w = 0; w < W; ++w) square[w] = load(from[w] + e);
            transpose<T>(square);
            UNROLL for (Size w = 0; w < W; ++w) to[e + w] = square[w];
        }
    }

    // The inverse of `gather`, with NaN in the lanes that `failed`.
    ALWAYS_INLINE void scatter(const V* from, Size size, Mask<T> failed, T* batch) const {
        const auto element = [&](Size e) { return failed ? splat(kNaN<T>) : from[e]; };
        if (size < W || count < W) {
            for (Size e = 0; e < size; ++e)
                for (Size w = 0; w < count; ++w) batch[(first + w) * size + e] = element(e)[w];
            return;
        }
        for (Size start = 0; start < size; start += W) {
            const Size e = smaller(start, size - W);
            V square[W];
            UNROLL for (Size w = 0; w < W; ++w) square[w] = element(e + w);
            transpose<T>(square);
            UNROLL for (Size w = 0; w < W; ++w) store(batch + (first + w) * size + e, square[w]);
        }
    }
};

template <class T>
ALWAYS_INLINE Mask<T> not_finite(const Vector<T>* values, Size count) {
    Mask<T> found = {};
    for (Size e = 0; e < count; ++e) found |= (Mask<T>)(values[e] - values[e]);
    return (Vector<T>)found != 0;
}

// For each lane: the first row from k on whose entry in column k is largest.
template <class T>
ALWAYS_INLINE Vector<T> pivot_row(const Vector<T>* a, Size n, Size k) {
    Vector<T> row = splat<T>(k), best = magnitude<T>(a[k * n + k]);
    for (Size i = k + 1; i < n; ++i) {
        const Vector<T> size = magnitude<T>(a[i * n + k]);
        row = size > best ? splat<T>(i) : row;
        best = size > best ? size : best;
    }
    return row;
}

// Swaps the first `length` entries of row k with those of row `other`, which differs by lane.
template <class T>
ALWAYS_INLINE void swap_rows(Vector<T>* a, Size n, Size stride, Size k, Vector<T> other,
                             Size length) {
    for (Size i = k + 1; i < n; ++i) {
        const Mask<T> chosen = other == T(i);
        for (Size j = 0; j < length; ++j) {
            const Vector<T> x = a[k * stride + j], y = a[i * stride + j];
            a[k * stride + j] = chosen ? y : x;
            a[i * stride + j] = chosen ? x : y;
        }
    }
}

template <class T>
ALWAYS_INLINE void subtract_multiple(Vector<T>* row, Vector<T> factor, const Vector<T>* source,
                                     Size length) {
    for (Size j = 0; j < length; ++j) row[j] -= factor * source[j];
}

// Calls step(0) to step(count - 1). Unrolled if `Known`, which then equals count.
template <Size Known, class Step>
ALWAYS_INLINE void repeat(Size count, Step step) {
    if constexpr (Known > 0) {
        UNROLL for (Size k = 0; k < Known; ++k) step(k);
    } else {
        for (Size k = 0; k < count; ++k) step(k);
    }
}

// Calls visit(start, width) over [0, n) in chunks, each narrow enough to be kept in registers.
template <class Visit>
ALWAYS_INLINE void in_chunks(Size n, Visit visit) {
    Size start = 0;
    for (; start + 4 <= n; start += 4) visit(start, std::integral_constant<Size, 4>());
    if (n & 2) visit(start, std::integral_constant<Size, 2>());
    if (n & 1) visit(n - 1, std::integral_constant<Size, 1>());
}

// Gauss-Jordan elimination in place. Rows below a pivot change exactly as in LU.
// `Known` is n, to unroll by, or 0 if n is known only at run time.
template <class T, Size Known>
void invert(Size count, Size size, const T* input, T* output, Determinants<T> determinants) {
    using V = Vector<T>;
    constexpr Size kRoom = Known ? Known : kLargest;
    const Size n = Known ? Known : size;
    // The smallest matrices are unrolled completely, and stay in registers.
    constexpr bool kTiny = Known && Known <= 4;
    V local[kTiny ? Known * Known : 1] = {};
    Scratch<V> scratch(n * n);
    V* const __restrict a = kTiny ? local : scratch;
    V swaps[kRoom], factors[kRoom];
    Mask<T> chosen[kRoom];
    for (Size first = 0; first < count; first += kLanes<T>) {
        const Group<T> group(first, count);
        group.gather(input, n * n, a);
        PivotProduct<T> product;
        product.spoilt = not_finite<T>(a, n * n);
        repeat<kTiny ? Known : 0>(n, [&](Size k) LAMBDA_INLINE {
            if (first + 2 * kLanes<T> <= count)
                prefetch(input + (first + kLanes<T>) * n * n, output + first * n * n,
                         k * n * kLanes<T>, n * kLanes<T>);
            swaps[k] = pivot_row<T>(a, n, k);
            V pivot = a[k * n + k];
            for (Size i = k + 1; i < n; ++i) {
                chosen[i] = swaps[k] == T(i);
                pivot = choose<T>(chosen[i], a[i * n + k], pivot);
            }
            product.multiply(swaps[k] == T(k) ? pivot : -pivot);
            for (Size i = 0; i < k; ++i) factors[i] = a[i * n + k] / pivot;
            for (Size i = k + 1; i < n; ++i)
                factors[i] = choose<T>(chosen[i], a[k * n + k], a[i * n + k]) / pivot;
            const V reciprocal = 1 / pivot;
            // Stores are the bottleneck, so the swap is made in the pass that eliminates.
            in_chunks(n, [&](Size start, auto chunk) LAMBDA_INLINE {
                constexpr Size width = decltype(chunk)::value;
                V own[width], top[width];
                V* row = a + start;
                UNROLL for (Size j = 0; j < width; ++j) own[j] = top[j] = row[k * n + j];
                for (Size i = k + 1; i < n; ++i)
                    UNROLL for (Size j = 0; j < width; ++j)
                        top[j] = choose<T>(chosen[i], row[i * n + j], top[j]);
                for (Size i = 0; i < k; ++i, row += n) {
                    const V factor = factors[i];
                    UNROLL for (Size j = 0; j < width; ++j) row[j] -= factor * top[j];
                }
                UNROLL for (Size j = 0; j < width; ++j) row[j] = top[j] * reciprocal;
                for (Size i = k + 1; i < n; ++i) {
                    const V factor = factors[i];
                    const Mask<T> swapped = chosen[i];
                    row += n;
                    UNROLL for (Size j = 0; j < width; ++j)
                        row[j] = choose<T>(swapped, own[j], row[j]) - factor * top[j];
                }
            });
            factors[k] = -reciprocal;
            for (Size i = 0; i < n; ++i) a[i * n + k] = -factors[i];
        });
        // That was the inverse of the matrix with its rows swapped: swap the columns back.
        repeat<kTiny ? Known - 1 : 0>(n - 1, [&](Size step) LAMBDA_INLINE {
            const Size k = n - 2 - step;
            for (Size j = k + 1; j < n; ++j) chosen[j] = swaps[k] == T(j);
            in_chunks(n, [&](Size start, auto chunk) LAMBDA_INLINE {
                constexpr Size height = decltype(chunk)::value;
                V own[height], found[height];
                V* const rows = a + start * n;
                UNROLL for (Size i = 0; i < height; ++i) own[i] = found[i] = rows[i * n + k];
                for (Size j = k + 1; j < n; ++j) {
                    const Mask<T> swapped = chosen[j];
                    UNROLL for (Size i = 0; i < height; ++i) {
                        const V other = rows[i * n + j];
                        rows[i * n + j] = choose<T>(swapped, own[i], other);
                        found[i] = choose<T>(swapped, other, found[i]);
                    }
                }
                UNROLL for (Size i = 0; i < height; ++i) rows[i * n + k] = found[i];
            });
        });
        group.scatter(a, n * n, product.failed(), output);
        product.write(determinants, first, group.count);
    }
}

// Forward or back substitution: overwrites b [n, m] with the solution for one triangle of a.
template <class T>
ALWAYS_INLINE void substitute(const Vector<T>* a, Vector<T>* b, Size n, Size m, bool lower) {
    for (Size step = 0; step < n; ++step) {
        const Size k = lower ? step : n - 1 - step;
        for (Size j = 0; j < m; ++j) b[k * m + j] /= a[k * n + k];
        for (Size i = lower ? k + 1 : 0; i < (lower ? n : k); ++i)
            subtract_multiple<T>(b + i * m, a[i * n + k], b + k * m, m);
    }
}

template <class T>
void solve(Size count, Size n, Size m, const T* left, const T* right, T* x,
           Determinants<T> determinants) {
    using V = Vector<T>;
    Scratch<V> a(n * n), b(n * m);
    for (Size first = 0; first < count; first += kLanes<T>) {
        const Group<T> group(first, count);
        group.gather(left, n * n, a);
        group.gather(right, n * m, b);
        PivotProduct<T> product;
        product.spoilt = not_finite<T>(a, n * n);
        for (Size k = 0; k < n; ++k) {
            const V swap = pivot_row<T>(a, n, k);
            swap_rows<T>(a + k, n, n, k, swap, n - k);
            swap_rows<T>(b, n, m, k, swap, m);
            const V pivot = a[k * n + k];
            product.multiply(swap == T(k) ? pivot : -pivot);
            for (Size i = k + 1; i < n; ++i) {
                const V factor = a[i * n + k] / pivot;
                subtract_multiple<T>(a + i * n + k + 1, factor, a + k * n + k + 1, n - k - 1);
                subtract_multiple<T>(b + i * m, factor, b + k * m, m);
            }
        }
        substitute<T>(a, b, n, m, false);
        group.scatter(b, n * m, product.failed(), x);
        product.write(determinants, first, group.count);
    }
}

template <class T>
void cholesky(Size count, Size n, const T* input, T* output) {
    using V = Vector<T>;
    Scratch<V> a(n * n);
    for (Size first = 0; first < count; first += kLanes<T>) {
        const Group<T> group(first, count);
        group.gather(input, n * n, a);
        Mask<T> failed = {};
        for (Size k = 0; k < n; ++k) {
            V* const own = a + k * n;
            for (Size i = k; i < n; ++i) {
                V sum = a[i * n + k];
                for (Size j = 0; j < k; ++j) sum -= a[i * n + j] * own[j];
                if (i > k) {
                    a[i * n + k] = sum / own[k];
                    own[i] = V{};
                    continue;
                }
                // A non-finite entry anywhere in a row propagates to its diagonal entry.
                failed |= ~(sum > 0) | not_finite<T>(&sum, 1);
                for (Size w = 0; w < kLanes<T>; ++w) sum[w] = root(sum[w]);
                own[k] = sum;
            }
        }
        group.scatter(a, n * n, failed, output);
    }
}

template <class T>
void solve_triangular(Size count, Size n, Size m, bool lower, const T* left, const T* right, T* x) {
    Scratch<Vector<T>> a(n * n), b(n * m);
    for (Size first = 0; first < count; first += kLanes<T>) {
        const Group<T> group(first, count);
        group.gather(left, n * n, a);
        group.gather(right, n * m, b);
        Mask<T> failed = {};
        for (Size i = 0; i < n; ++i) {
            failed |= a[i * n + i] == 0;
            failed |= not_finite<T>(a + i * n + (lower ? 0 : i), lower ? i + 1 : n - i);
        }
        substitute<T>(a, b, n, m, lower);
        group.scatter(b, n * m, failed, x);
    }
}

}  // namespace lanes
}  // namespace
}  // namespace glovebox
