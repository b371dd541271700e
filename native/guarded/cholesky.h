// The Cholesky factor of a large matrix, in strips that threads share.
#pragma once

#include "../cholesky.h"
#include "strips.h"

namespace glovebox {
namespace {
namespace guarded {

// Overwrites the upper triangle of the block at row `top` with its factor. `lower` gets the
// transpose of that, contiguous, or NaN.
template <class T>
void factor_corner(Matrix<T>& u, Size top, Size depth, T* corner, T* lower) {
    for (Size i = 0; i < depth; ++i)
        for (Size j = 0; j <= i; ++j) corner[i * depth + j] = u[top + j][i];
    blocked::cholesky<T>(1, depth, corner, lower);
    for (Size i = 0; i < depth; ++i)
        for (Size j = 0; j <= i; ++j) u[top + j][i] = lower[i * depth + j];
}

// Right-looking, on the transpose.
template <class T>
void cholesky_each(Size count, Size n, const T* input, T* output, Team team) {
    Strips<T> u(n, n);
    const Size side = u.columns;
    Scratch<T> corner(side * side), lower(side * side);
    for (Size index = 0; index < count; ++index, input += n * n, output += n * n) {
        in_parallel(team, u.count, [&](Size strip) {
            blocked::read_lower(input, u, n, u.top(strip), strip * side);
        });
        for (Size strip = 0; strip < u.count; ++strip) {
            const Size first = strip * side, depth = u.filled(strip), next = strip + 1;
            factor_corner<T>(u, u.top(strip) + first, depth, corner, lower);
            in_parallel(team, u.count - next, [&](Size part) {
                substitute<T>(Triangle::kLower, {lower, depth, 1}, depth, u, u.top(next + part) + first);
            });
            in_parallel(team, u.count - next, [&](Size part) {
                const Size top = u.top(next + part);
                for (Size block = next; block <= next + part; ++block) {
                    const Size start = top + block * side;
                    const Strided<T> factors = u.transposed().from(0, u.top(block) + first);
                    u.subtract_tall(start, start + u.filled(block), factors, depth, u[top + first]);
                }
            });
        }
        // A failure anywhere has spread to the last corner.
        const Mask<T> failed = everywhere<T>(lower[0] != lower[0]);
        in_parallel(team, u.count, [&](Size strip) {
            blocked::write_lower(u, failed, output, n, u.top(strip), strip * side);
        });
    }
}

}  // namespace guarded
}  // namespace
}  // namespace glovebox
