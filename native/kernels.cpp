// Picks a kernel by size. Compiled once for each TARGET, with that target's VECTOR_BYTES.
//
// The choice never depends on the batch, so a matrix gives the same bits at any place in any batch.
// These kernels give a matrix one thread. Large ones are faster in those of guarded/.
#include "adjugate.h"
#include "blocked.h"
#include "cholesky.h"
#include "columns.h"
#include "lanes.h"
#include "triangular.h"

namespace glovebox {
namespace {

// Up to this size, one matrix per lane is faster than blocks.
template <class T>
constexpr Size kLaneSize = smaller(4 * kLanes<T>, 24);
// Whole columns are faster than both, from past the first of these sizes and up to the second.
template <class T>
constexpr Size kBeforeColumns = VECTOR_BYTES == 64   ? (sizeof(T) == 4 ? 20 : 17)
                                : VECTOR_BYTES == 32 ? (sizeof(T) == 4 ? 11 : 6)
                                                     : kLaneSize<T>;
template <class T>
constexpr Size kColumnSize = columns::kLongest * kLanes<T>;

template <class T, Size Known = 8>
void invert_in_lanes(Size count, Size n, const T* a, T* inverse, Determinants<T> determinants) {
    if constexpr (Known > 0)
        if (n != Known) return invert_in_lanes<T, Known - 1>(count, n, a, inverse, determinants);
    lanes::invert<T, Known>(count, n, a, inverse, determinants);
}

template <class T>
void invert(Size count, Size n, const T* a, T* inverse, Determinants<T> determinants, Team) {
    // A column that nearly fills the widest vector wastes too little to lose.
    const bool fills_vector = kLanes<T> == 16 && 13 <= n && n <= 16;
    if (n <= kBeforeColumns<T> && !fills_vector)
        return invert_in_lanes(count, n, a, inverse, determinants);
    if constexpr (columns::kLongest > 0)
        if (n <= kColumnSize<T>) return columns::invert(count, n, a, inverse, determinants);
    blocked::invert(count, n, a, inverse, determinants);
}

template <class T>
void adjugate(Size count, Size n, const T* a, T* result, Team) {
    (n <= kLaneSize<T> ? lanes::adjugate<T> : blocked::adjugate<T>)(count, n, a, result);
}

// A wide right-hand side fills vectors by itself, so it goes to the blocked kernels.
template <class T>
bool suits_lanes(Size n, Size m) {
    return n <= kLaneSize<T> && m <= lanes::kLargest;
}

template <class T>
void solve(Size count, Size n, Size m, const T* a, const T* b, T* x, Determinants<T> determinants, Team) {
    // Each column of the right-hand side costs less in lanes.
    const bool in_lanes = suits_lanes<T>(n, m) && n <= kBeforeColumns<T> + 2 * m;
    if (in_lanes) return lanes::solve(count, n, m, a, b, x, determinants);
    if constexpr (columns::kLongest > 0)
        if (n <= kColumnSize<T> && m <= columns::kWidest)
            return columns::solve(count, n, m, a, b, x, determinants);
    blocked::solve(count, n, m, a, b, x, determinants);
}

template <class T>
void cholesky(Size count, Size n, const T* a, T* lower, Team) {
    (n <= lanes::kLargest ? lanes::cholesky<T> : blocked::cholesky<T>)(count, n, a, lower);
}

template <class T>
void solve_triangular(Size count, Size n, Size m, bool lower, const T* a, const T* b, T* x, Team) {
    if (suits_lanes<T>(n, m)) return lanes::solve_triangular(count, n, m, lower, a, b, x);
    blocked::solve_triangular(count, n, m, lower, a, b, x);
}

template <class T>
constexpr Kernels<T> kKernels = {invert<T>, adjugate<T>, solve<T>, cholesky<T>, solve_triangular<T>};

}  // namespace

const Target TARGET = {TARGET_NAME, kKernels<float>, kKernels<double>};

}  // namespace glovebox
