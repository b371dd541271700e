// The adjugate, det(A) A^-1, which a singular matrix has too.
//
// With P A = L U it is det(P) det(U) U^-1 L^-1 P. Let each zero pivot be e, and let e tend to 0.
// det(U) has a factor e for each, so all that is left of U^-1 is what divides by every one of them.
// That is found by an ordinary back substitution, with 1 for each zero pivot, after clearing
//   - an entry (i, j) of U, if there is a zero pivot between i and j;
//   - row i of L^-1 P, if there is one after i;
// and then row i of the result, if there is one before i.
#pragma once

#include "blocked.h"
#include "lanes.h"

namespace glovebox {
namespace {

namespace lanes {

template <class T>
void adjugate(Size count, Size n, const T* input, T* output) {
    using V = Vector<T>;
    Scratch<V> a(n * n), x(n * n), origins(n);
    Scratch<Mask<T>> zero(n);
    const auto clear = [n](V* row, Mask<T> where) {
        for (Size j = 0; j < n; ++j) row[j] = blend<T>(where, V{}, row[j]);
    };
    for (Size first = 0; first < count; first += kLanes<T>) {
        const Group<T> group(first, count);
        group.gather(input, n * n, a);
        PivotProduct<T> product;
        product.spoilt = not_finite<T>(a, n * n);
        for (Size i = 0; i < n; ++i) origins[i] = splat<T>(i);
        for (Size k = 0; k < n; ++k) {
            const Step<T> step(a, n, k);
            step.apply_to_factors(a, origins);
            // A zero pivot ties with all below it, so no rows were swapped.
            zero[k] = step.signed_pivot == 0;
            a[k * n + k] = blend<T>(zero[k], splat<T>(1), a[k * n + k]);
            product.multiply(blend<T>(zero[k], splat<T>(1), step.signed_pivot));
        }
        invert_lower<T>(a, origins, x, n);
        for (Size i = 0; i < n; ++i) {
            Mask<T> passed = {};
            for (Size j = i + 1; j < n; passed |= zero[j++])
                a[i * n + j] = blend<T>(passed, V{}, a[i * n + j]);
            clear(x + i * n, passed);
        }
        substitute<T, false>(a, x, n, n);
        Mask<T> passed = {};
        for (Size i = 0; i < n; passed |= zero[i++]) clear(x + i * n, passed);
        for (Size e = 0; e < n * n; ++e) x[e] = product.times(x[e]);
        group.scatter(x, n * n, product.spoilt, output);
    }
}

}  // namespace lanes

namespace blocked {

template <class T>
void adjugate(Size count, Size n, const T* input, T* output) {
    Matrix<T> a(n, n), x(n, n);
    Panel<T> panel(n);
    for (Size index = 0; index < count; ++index, input += n * n, output += n * n) {
        const bool finite = a.read(input);
        for (Size i = 0; i < n; ++i) {
            for (Size j = 0; j < x.width; j += kLanes<T>) store(x[i] + j, Vector<T>{});
            x[i][i] = 1;
        }
        eliminate(a, x, panel);
        PivotProduct<T> product;
        Size next_zero = n;
        for (Size i = n - 1; i >= 0; --i) {
            for (Size j = next_zero + 1; j < n; ++j) a[i][j] = 0;
            for (Size j = 0; j < n && next_zero < n; ++j) x[i][j] = 0;
            if (panel.pivots[i] == 0) next_zero = i, a[i][i] = 1;
            else product.multiply(splat(panel.pivots[i]));
        }
        substitute(a.strided(), x, false);
        for (Size i = 0; i < n; ++i)
            for (Size j = 0; j < x.width; j += kLanes<T>)
                store(x[i] + j, i > next_zero ? Vector<T>{} : product.times(load(x[i] + j)));
        x.write(output, !finite || product.spoilt[0]);
    }
}

}  // namespace blocked
}  // namespace
}  // namespace glovebox
