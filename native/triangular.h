// Triangular systems of medium size, one at a time.
#pragma once

#include "masks.h"
#include "matrix.h"

namespace glovebox {
namespace {
namespace blocked {

// Forward or back substitution: overwrites b with the solution for one triangle of a.
template <class T>
void substitute(Strided<T> a, Matrix<T>& b, bool lower) {
    const Size n = b.rows;
    for (Size done = 0; done < n; done += kBlock<T>) {
        const Size depth = smaller(kBlock<T>, n - done), first = lower ? done : n - done - depth;
        const Size last = first + depth;
        for (Size step = 0; step < depth; ++step) {
            const Size k = lower ? first + step : last - 1 - step, known = lower ? first : k + 1;
            if (step) b.subtract_product(k, k + 1, a.from(k, known), step, b[known]);
            b.divide_row(k, a(k, k));
        }
        const Size top = lower ? last : 0, bottom = lower ? n : first;
        if (top < bottom) b.subtract_product(top, bottom, a.from(top, first), depth, b[first]);
    }
}

// A single right-hand side would use only one lane. So for kLanes rows at a time, the known unknowns
// are taken out by dot products, and the square on the diagonal is then solved by columns.
// No branch or address depends on a value.
template <class T, bool Lower>
void solve_vector(Size n, const T* a, const T* b, T* x) {
    using V = Vector<T>;
    constexpr Size W = kLanes<T>, kRows = smaller(W, 4);
    V checks[4] = {};  // They stay 0 while every entry is finite.
    bool singular = false;
    for (Size done = 0; done < n; done += W) {
        const Size depth = smaller(W, n - done), first = Lower ? done : n - done - depth;
        const auto row = [&](Size w) LAMBDA_INLINE { return a + (first + smaller(w, depth - 1)) * n; };
        const auto part = [&](const T* from) LAMBDA_INLINE {
            return depth == W ? load(from + first) : load_first(from + first, depth);
        };
        V square[W] = {};
        // A few rows at a time: reading many at once is slower.
        UNROLL for (Size top = 0; top < W; top += kRows) {
            for (Size j = Lower ? 0 : n - done, end = j + done; j < end; j += W) {
                const V known = load(x + j);
                UNROLL for (Size w = top; w < top + kRows; ++w) {
                    const V entries = in_register<T>(load(row(w) + j));
                    square[w] += entries * known;
                    checks[w % 4] += entries * 0;
                }
            }
        }
        transpose<T>(square);
        V rest = part(b);
        UNROLL for (Size w = 0; w < W; ++w) {
            rest -= square[w];
            const auto lane = lane_numbers<T>(0), diagonal = splat(Integer<T>(w));
            square[w] = (Lower ? lane <= diagonal : lane >= diagonal) ? part(row(w)) : V{};
            checks[w % 4] += square[w] * 0;
        }
        transpose<T>(square);
        UNROLL for (Size step = 0; step < W; ++step) {
            const Size k = Lower ? step : W - 1 - step;
            if (k >= depth) continue;
            const T pivot = row(k)[first + k], unknown = rest[k] / pivot;
            singular |= pivot == 0;
            x[first + k] = unknown;
            rest -= unknown * square[k];
        }
    }
    spoil(singular | (lane_sum<T>(checks[0] + checks[1] + checks[2] + checks[3]) != 0), x, n);
}

// Whether one triangle of a is singular or not finite. It reads all of it, whatever it finds.
template <class T>
bool is_irregular(Size n, const T* a, bool lower) {
    int found = 0;
    for (Size i = 0; i < n; ++i) {
        const T* const row = a + i * n;
        found |= row[i] == 0;
        for (Size j = lower ? 0 : i; j < (lower ? i + 1 : n); ++j) found |= row[j] - row[j] != 0;
    }
    return found;
}

template <class T>
void solve_triangular(Size count, Size n, Size m, bool lower, const T* left, const T* right, T* x) {
    Matrix<T> b(n, m);
    for (Size index = 0; index < count; ++index, left += n * n) {
        if (m == 1) {
            const auto solve = lower ? solve_vector<T, true> : solve_vector<T, false>;
            solve(n, left, right + index * n, x + index * n);
            continue;
        }
        const bool failed = is_irregular(n, left, lower);
        b.read(right + index * n * m);
        substitute<T>({left, n, 1}, b, lower);
        b.write(x + index * n * m, failed);
    }
}

}  // namespace blocked
}  // namespace
}  // namespace glovebox
