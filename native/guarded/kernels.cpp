// Picks a constant-time kernel by size, never by the batch. Compiled once for each TARGET.
#include "kernels.h"

#include "../adjugate.h"
#include "../lanes.h"
#include "cholesky.h"
#include "elimination.h"

namespace glovebox {
namespace {
namespace guarded {

bool suits_lanes(Size n, Size m = 0) { return n <= lanes::kLargest && m <= lanes::kLargest; }

template <class T, Size Known = 4>
void invert(Size count, Size n, const T* a, T* inverse, Determinants<T> determinants, Team team) {
    if constexpr (Known > 0)
        if (n != Known) return invert<T, Known - 1>(count, n, a, inverse, determinants, team);
    if (suits_lanes(n)) return lanes::invert<T, Known>(count, n, a, inverse, determinants);
    eliminate_each<T>(count, n, n, a, nullptr, inverse, determinants, team);
}

template <class T>
void adjugate(Size count, Size n, const T* a, T* result, Team team) {
    if (suits_lanes(n)) return lanes::adjugate<T>(count, n, a, result);
    adjugate_each(count, n, a, result, team);
}

template <class T>
void solve(Size count, Size n, Size m, const T* a, const T* b, T* x, Determinants<T> determinants, Team team) {
    if (suits_lanes(n, m)) return lanes::solve<T>(count, n, m, a, b, x, determinants);
    eliminate_each(count, n, m, a, b, x, determinants, team);
}

template <class T>
void cholesky(Size count, Size n, const T* a, T* lower, Team team) {
    if (n >= kSharedSize) return cholesky_each(count, n, a, lower, team);
    (suits_lanes(n) ? lanes::cholesky<T> : blocked::cholesky<T>)(count, n, a, lower);
}

template <class T>
void solve_triangular(Size count, Size n, Size m, bool lower, const T* a, const T* b, T* x, Team team) {
    if (suits_lanes(n, m)) return lanes::solve_triangular(count, n, m, lower, a, b, x);
    if (m == 1) {
        const auto solve = lower ? blocked::solve_vector<T, true> : blocked::solve_vector<T, false>;
        for (Size index = 0; index < count; ++index) solve(n, a + index * n * n, b + index * n, x + index * n);
        return;
    }
    Strips<T> sides(n, m);
    for (Size index = 0; index < count; ++index, a += n * n) {
        sides.read(b + index * n * m);
        in_parallel(team, sides.count, [&](Size side) {
            substitute_in_blocks<T>(lower, {a, n, 1}, n, sides, sides.top(side));
        });
        sides.write(x + index * n * m, everywhere<T>(blocked::is_irregular(n, a, lower)));
    }
}

template <class T>
constexpr Kernels<T> kKernels = {invert<T>, adjugate<T>, solve<T>, cholesky<T>, solve_triangular<T>};

}  // namespace guarded
}  // namespace

const Target guarded_targets::TARGET = {TARGET_NAME, guarded::kKernels<float>, guarded::kKernels<double>};

}  // namespace glovebox
