// Picks a kernel by size. Compiled once for each TARGET, with that target's VECTOR_BYTES.
//
// The choice never depends on the batch, so a matrix gives the same bits at any place in any batch.
#include "blocked.h"
#include "lanes.h"

namespace glovebox {
namespace {

// Up to this size a group of matrices fits in the L1 cache, and one matrix per lane is faster.
template <class T>
constexpr Size kLaneSize = smaller(4 * kLanes<T>, 24);

template <class T, Size Known = 8>
void invert(Size count, Size n, const T* a, T* inverse, Determinants<T> determinants) {
    if (n > kLaneSize<T>) return blocked::invert(count, n, a, inverse, determinants);
    if constexpr (Known > 0)
        if (n != Known) return invert<T, Known - 1>(count, n, a, inverse, determinants);
    lanes::invert<T, Known>(count, n, a, inverse, determinants);
}

// A wide right-hand side fills vectors by itself, so it goes to the blocked kernels.
template <class T>
bool suits_lanes(Size n, Size m) {
    return n <= kLaneSize<T> && m <= lanes::kLargest;
}

template <class T>
void solve(Size count, Size n, Size m, const T* a, const T* b, T* x, Determinants<T> determinants) {
    (suits_lanes<T>(n, m) ? lanes::solve<T> : blocked::solve<T>)(count, n, m, a, b, x, determinants);
}

template <class T>
void cholesky(Size count, Size n, const T* a, T* lower) {
    (n <= lanes::kLargest ? lanes::cholesky<T> : blocked::cholesky<T>)(count, n, a, lower);
}

template <class T>
void solve_triangular(Size count, Size n, Size m, bool lower, const T* a, const T* b, T* x) {
    if (suits_lanes<T>(n, m)) return lanes::solve_triangular(count, n, m, lower, a, b, x);
    blocked::solve_triangular(count, n, m, lower, a, b, x);
}

template <class T>
constexpr Kernels<T> kKernels = {invert<T>, solve<T>, cholesky<T>, solve_triangular<T>};

}  // namespace

const Target TARGET = {TARGET_NAME, kKernels<float>, kKernels<double>};

}  // namespace glovebox
