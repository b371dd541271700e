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
        const auto element = [&](Size e) { return blend<T>(failed, splat(kNaN<T>), from[e]); };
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
template <Size Widest = 4, class Visit>
ALWAYS_INLINE void in_chunks(Size n, Visit visit) {
    Size start = 0;
    for (; start + Widest <= n; start += Widest) visit(start, std::integral_constant<Size, Widest>());
    if constexpr (Widest > 2)
        if (n & 2) visit(start, std::integral_constant<Size, 2>());
    if (n & 1) visit(n - 1, std::integral_constant<Size, 1>());
}

// One step of LU with row pivoting, which can then be applied to any columns.
template <class T>
struct Step {
    using V = Vector<T>;

    const V* const a;
    const Size n, k;
    V chosen_row = splat<T>(k), signed_pivot;

    // The pivot is the first of the largest entries of column k, from row k on. It is left on the
    // diagonal, with the multipliers below it. Below a zero pivot they are zeros.
    ALWAYS_INLINE Step(V* a, Size n, Size k) : a(a), n(n), k(k) {
        const V own = a[k * n + k];
        V pivot = own;
        for (Size i = k + 1; i < n; ++i) {
            const Mask<T> larger = magnitude<T>(a[i * n + k]) > magnitude<T>(pivot);
            chosen_row = larger ? splat<T>(i) : chosen_row;
            pivot = larger ? a[i * n + k] : pivot;
        }
        signed_pivot = chosen_row == T(k) ? pivot : -pivot;
        a[k * n + k] = pivot;
        const V divisor = pivot == 0 ? splat<T>(1) : pivot;
        for (Size i = k + 1; i < n; ++i)
            a[i * n + k] = (chosen_row == T(i) ? own : a[i * n + k]) / divisor;
    }

    // Swaps the pivot's row into row k, in `count` columns whose rows are `stride` apart.
    ALWAYS_INLINE void swap(V* columns, Size stride, Size count) const {
        in_chunks(count, [&](Size start, auto chunk) LAMBDA_INLINE {
            constexpr Size width = decltype(chunk)::value;
            V* const rows = columns + start;
            V own[width], top[width];
            UNROLL for (Size j = 0; j < width; ++j) own[j] = top[j] = rows[k * stride + j];
            for (Size i = k + 1; i < n; ++i) {
                const Mask<T> here = chosen_row == T(i);
                UNROLL for (Size j = 0; j < width; ++j) {
                    const V entry = rows[i * stride + j];
                    rows[i * stride + j] = here ? own[j] : entry;
                    top[j] = here ? entry : top[j];
                }
            }
            UNROLL for (Size j = 0; j < width; ++j) rows[k * stride + j] = top[j];
        });
    }

    // As `swap`, and eliminates below row k. Stores are the bottleneck, so one pass stores both.
    ALWAYS_INLINE void eliminate(V* columns, Size stride, Size count) const {
        in_chunks(count, [&](Size start, auto chunk) LAMBDA_INLINE {
            constexpr Size width = decltype(chunk)::value;
            V* const rows = columns + start;
            V own[width], top[width];
            UNROLL for (Size j = 0; j < width; ++j) own[j] = top[j] = rows[k * stride + j];
            for (Size i = k + 1; i < n; ++i) {
                const Mask<T> here = chosen_row == T(i);
                UNROLL for (Size j = 0; j < width; ++j) top[j] = here ? rows[i * stride + j] : top[j];
            }
            UNROLL for (Size j = 0; j < width; ++j) rows[k * stride + j] = top[j];
            for (Size i = k + 1; i < n; ++i) {
                const Mask<T> here = chosen_row == T(i);
                const V factor = a[i * n + k];
                UNROLL for (Size j = 0; j < width; ++j)
                    rows[i * stride + j] = (here ? own[j] : rows[i * stride + j]) - factor * top[j];
            }
        });
    }

    // Keeps both factors in `lu`, which is `a`, and in `origins` the row that each row came from.
    ALWAYS_INLINE void apply_to_factors(V* lu, V* origins) const {
        eliminate(lu + k + 1, n, n - k - 1);
        swap(lu, n, k);
        swap(origins, 1, 1);
    }
};

// Forward or back substitution, in tiles that stay in registers: fills x [n, m] with the solution
// for one triangle of a. right(i, j) is the right-hand side, and scale(value, i) divides by a[i, i].
template <class T, bool Lower, class Right, class Scale>
ALWAYS_INLINE void substitute(const Vector<T>* a, Vector<T>* x, Size n, Size m, Right right,
                              Scale scale) {
    using V = Vector<T>;
    const auto row = [n](Size step) LAMBDA_INLINE { return Lower ? step : n - 1 - step; };
    in_chunks<2>(n, [&](Size done, auto rows) LAMBDA_INLINE {
        in_chunks(m, [&](Size start, auto columns) LAMBDA_INLINE {
            constexpr Size height = decltype(rows)::value, width = decltype(columns)::value;
            V rest[height][width];
            UNROLL for (Size r = 0; r < height; ++r)
                UNROLL for (Size j = 0; j < width; ++j) rest[r][j] = right(row(done + r), start + j);
            for (Size step = 0; step < done; ++step) {
                V known[width];
                UNROLL for (Size j = 0; j < width; ++j)
                    known[j] = in_register<T>(x[row(step) * m + start + j]);
                UNROLL for (Size r = 0; r < height; ++r) {
                    const V factor = in_register<T>(a[row(done + r) * n + row(step)]);
                    UNROLL for (Size j = 0; j < width; ++j) rest[r][j] -= factor * known[j];
                }
            }
            UNROLL for (Size r = 0; r < height; ++r) {
                const Size i = row(done + r);
                UNROLL for (Size j = 0; j < width; ++j) {
                    UNROLL for (Size e = 0; e < r; ++e)
                        rest[r][j] -= a[i * n + row(done + e)] * rest[e][j];
                    x[i * m + start + j] = rest[r][j] = scale(rest[r][j], i);
                }
            }
        });
    });
}

// The same in place.
template <class T, bool Lower>
ALWAYS_INLINE void substitute(const Vector<T>* a, Vector<T>* b, Size n, Size m) {
    substitute<T, Lower>(a, b, n, m, [&](Size i, Size j) LAMBDA_INLINE { return b[i * m + j]; },
                         [&](Vector<T> value, Size i) LAMBDA_INLINE { return value / a[i * n + i]; });
}

// x = L^-1 P, for the unit lower triangle L of `a` and the row swaps P that gave `origins`.
template <class T>
ALWAYS_INLINE void invert_lower(const Vector<T>* a, const Vector<T>* origins, Vector<T>* x, Size n) {
    const auto swapped_identity = [&](Size i, Size j) LAMBDA_INLINE {
        return origins[i] == T(j) ? splat<T>(1) : Vector<T>{};
    };
    const auto unscaled = [](Vector<T> value, Size) LAMBDA_INLINE { return value; };
    substitute<T, true>(a, x, n, n, swapped_identity, unscaled);
}

// LU, and then both substitutions for the identity with its rows swapped.
// `Known` is n, to unroll by, or 0 if n is known only at run time.
template <class T, Size Known>
void invert(Size count, Size size, const T* input, T* output, Determinants<T> determinants) {
    using V = Vector<T>;
    constexpr Size kRoom = Known ? Known : kLargest;
    const Size n = Known ? Known : size;
    // The smallest matrices are unrolled completely, and stay in registers.
    constexpr bool kTiny = Known && Known <= 4;
    V local[kTiny ? 2 * Known * Known : 1] = {};
    Scratch<V> scratch(2 * n * n);
    V* const __restrict a = kTiny ? local : scratch;
    V* const __restrict x = a + n * n;
    V origins[kRoom], reciprocals[kRoom];
    for (Size first = 0; first < count; first += kLanes<T>) {
        const Group<T> group(first, count);
        group.gather(input, n * n, a);
        PivotProduct<T> product;
        product.spoilt = not_finite<T>(a, n * n);
        for (Size i = 0; i < n; ++i) origins[i] = splat<T>(i);
        repeat<kTiny ? Known : 0>(n, [&](Size k) LAMBDA_INLINE {
            if (first + 2 * kLanes<T> <= count)
                prefetch(input + (first + kLanes<T>) * n * n, output + first * n * n,
                         k * n * kLanes<T>, n * kLanes<T>);
            const Step<T> step(a, n, k);
            product.multiply(step.signed_pivot);
            reciprocals[k] = 1 / a[k * n + k];
            step.apply_to_factors(a, origins);
        });
        invert_lower<T>(a, origins, x, n);
        substitute<T, false>(
            a, x, n, n, [&](Size i, Size j) LAMBDA_INLINE { return x[i * n + j]; },
            [&](V value, Size i) LAMBDA_INLINE { return value * reciprocals[i]; });
        group.scatter(x, n * n, product.failed(), output);
        product.write(determinants, first, group.count);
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
            if (first + 2 * kLanes<T> <= count)
                prefetch(left + (first + kLanes<T>) * n * n, k * n * kLanes<T>, n * kLanes<T>);
            const Step<T> step(a, n, k);
            product.multiply(step.signed_pivot);
            step.eliminate(a + k + 1, n, n - k - 1);
            step.eliminate(b, m, m);
        }
        substitute<T, false>(a, b, n, m);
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
        lower ? substitute<T, true>(a, b, n, m) : substitute<T, false>(a, b, n, m);
        group.scatter(b, n * m, failed, x);
    }
}

}  // namespace lanes
}  // namespace
}  // namespace glovebox
