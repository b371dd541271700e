// Runs every kernel on arrays of exactly the size it may touch, for the sanitizers to watch.
#include <cmath>

#include "driver.h"

#ifndef KERNELS
#define KERNELS_FILE "kernels.cpp"
#define KERNELS glovebox::TARGET
#endif
#include KERNELS_FILE

using glovebox::kAlone;

template <class T>
void test(const glovebox::Kernels<T>& kernels, Size count, Size n, Size m) {
    using Values = std::vector<T>;
    std::uniform_real_distribution<T> uniform(-1, 1);
    // Diagonally dominant, so that every result is well conditioned. `general` needs pivoting.
    Values symmetric(count * n * n), general(count * n * n), b(count * n * m);
    for (T& value : b) value = uniform(generator);
    for (Size k = 0; k < count; ++k)
        for (Size i = 0; i < n; ++i)
            for (Size j = 0; j <= i; ++j) {
                const T value = i == j ? T(n + 1) : uniform(generator);
                symmetric[(k * n + i) * n + j] = symmetric[(k * n + j) * n + i] = value;
                general[(k * n + (i + k) % n) * n + j] = general[(k * n + (j + k) % n) * n + i] = value;
            }
    // The first matrix is not finite, and the second is singular.
    for (Values* a : {&symmetric, &general}) {
        (*a)[(n - 1) * n] = std::numeric_limits<T>::quiet_NaN();
        (*a)[n - 1] = std::numeric_limits<T>::infinity();
        for (Size e = 0; e < n * n; ++e) (*a)[n * n + e] = 0;
    }

    // Whether left(k, i, l) * x[k] equals right(k, i, j), apart from two matrices of NaN.
    const auto solves = [&](auto left, const Values& x, Size columns, auto right) {
        bool good = true;
        for (Size e = 0; e < 2 * n * columns; ++e) good &= std::isnan(x[e]);
        for (Size k = 2; k < count; ++k)
            for (Size i = 0; i < n; ++i)
                for (Size j = 0; j < columns; ++j) {
                    double sum = -right(k, i, j);
                    for (Size l = 0; l < n; ++l) sum += left(k, i, l) * x[(k * n + l) * columns + j];
                    good &= std::abs(sum) < 100 * n * std::numeric_limits<T>::epsilon();
                }
        return good;
    };
    const auto entries = [n](const Values& values, Size columns) {
        return [&values, n, columns](Size k, Size i, Size j) { return values[(k * n + i) * columns + j]; };
    };

    Values out(count * n * n), x(count * n * m), sign(count), log(count), value(count);
    const glovebox::Determinants<T> determinants = {sign.data(), log.data(), value.data()};
    kernels.invert(count, n, general.data(), out.data(), determinants, kAlone);
    expect(solves(entries(general, n), out, n, [](Size, Size i, Size j) { return i == j; }), "invert", n);
    expect(std::isnan(value[0]) && sign[1] == 0, "the failed determinants", n);
    const double first = log.back();
    if (n <= 16) {  // Beyond, the determinant is out of range.
        kernels.adjugate(count, n, general.data(), out.data(), kAlone);
        for (Size e = 0; e < count * n * n; ++e) out[e] /= value[e / (n * n)];
        if (n == 1) out[1] = std::numeric_limits<T>::quiet_NaN();  // It was 1 / 0.
        expect(solves(entries(general, n), out, n, [](Size, Size i, Size j) { return i == j; }), "adjugate", n);
    }
    for (const Size columns : {Size(0), m}) {
        kernels.solve(count, n, columns, general.data(), b.data(), x.data(), determinants, kAlone);
        expect(std::abs(log.back() - first) < 1e-3, "the determinant", n);
    }
    expect(solves(entries(general, n), x, m, entries(b, m)), "solve", n);

    kernels.cholesky(count, n, symmetric.data(), out.data(), kAlone);
    Values upper(out.size());
    for (Size e = 0; e < count * n * n; ++e) upper[e] = entries(out, n)(e / (n * n), e % n, e / n % n);
    expect(solves(entries(out, n), upper, n, entries(symmetric, n)), "cholesky", n);
    for (const bool lower : {false, true}) {
        kernels.solve_triangular(count, n, m, lower, symmetric.data(), b.data(), x.data(), kAlone);
        const auto triangle = [&](Size k, Size i, Size j) {
            return (lower ? j <= i : j >= i) ? entries(symmetric, n)(k, i, j) : 0;
        };
        expect(solves(triangle, x, m, entries(b, m)), "solve_triangular", n);
    }
}

// Whatever the values, every output is written, and no matrix affects the next.
template <class T>
void test_awkward(const glovebox::Kernels<T>& kernels, Size n, Size m) {
    using Values = std::vector<T>;
    using Limits = std::numeric_limits<T>;
    Values a = values<T>(n * n, 1);
    const auto append = [&](auto entry) {
        for (Size e = 0; e < n * n; ++e) a.push_back(entry(e));
    };
    append([n](Size e) { return e % (n + 1) == 0 && e + 1 < n * n; });
    append([](Size e) { return e % 3 ? Limits::denorm_min() : Limits::min() / 2; });
    append([](Size) { return Limits::min() * (1 + T(generator() % 64) / 64); });
    append([](Size) { return Limits::max() * (1 - T(generator() % 64) / 32); });
    append([n](Size e) { return e % (n + 1) ? T(generator() % 64) / 64 : T(n); });
    const Size count = a.size() / (n * n);
    const Values b = values<T>(count * n * m, 50);

    // Each kernel's results, for the matrices from `first` on, written over `stale`.
    const auto results = [&](Size first, T stale) {
        const Size k = count - first;
        const Values left(a.begin() + first * n * n, a.end()), right(b.begin() + first * n * m, b.end());
        std::vector<Values> out;
        for (const Size size : {n * n, n * n, n * m, n * m, n * m, Size(1), Size(1), Size(1), Size(1), n * n})
            out.emplace_back(k * size, stale);
        kernels.invert(k, n, left.data(), out[0].data(), {nullptr, out[5].data(), nullptr}, kAlone);
        kernels.adjugate(k, n, left.data(), out[9].data(), kAlone);
        kernels.cholesky(k, n, left.data(), out[1].data(), kAlone);
        kernels.solve(k, n, m, left.data(), right.data(), out[2].data(),
                      {out[6].data(), out[7].data(), out[8].data()}, kAlone);
        for (const bool lower : {false, true})
            kernels.solve_triangular(k, n, m, lower, left.data(), right.data(), out[3 + lower].data(), kAlone);
        return out;
    };
    const auto all = results(0, 1234), again = results(0, 5678), last = results(count - 1, 1234);
    for (size_t i = 0; i < all.size(); ++i) {
        expect(same_bits(all[i], again[i]), "writing every output", n);
        const Values tail(all[i].end() - last[i].size(), all[i].end());
        expect(same_bits(tail, last[i]), "leaving neighbours alone", n);
    }
    expect(all[8][1] == 0, "the determinant with a last pivot of zero", n);
    Values corner(n * n);
    corner.back() = 1;
    expect(Values(&all[9][n * n], &all[9][2 * n * n]) == corner, "the adjugate with a last pivot of zero", n);
}

// Arrays are computed in the caller's own mode, and Secrets with denormals flushed.
int main() {
    const glovebox::Target& target = KERNELS;
    for (const bool flushed : {false, true}) {
        if (flushed) flush_denormals();
        for (const Size n : {1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 25, 32, 33, 48, 65, 129}) {
            test_awkward(target.float32, n, n % 3 ? n % 4 + 1 : 33);
            test_awkward(target.float64, n, n % 3 ? n % 4 + 1 : 33);
        }
    }
    for (Size n = 1; n <= 130; n += n < 41 ? 1 : n < 127 ? 43 : 1) {
        const Size count = n <= 33 ? 19 : 3, m = n % 3 ? n % 5 + 1 : 35;
        test(target.float32, count, n, m);
        test(target.float64, count, n, m);
    }
#ifdef CHOLESKY_IN_STRIPS  // At the size from which it is chosen, these checks would take minutes.
    glovebox::Kernels<float> large = target.float32;
    large.cholesky = CHOLESKY_IN_STRIPS<float>;
    test(large, 3, 197, 3);
#endif
    return report();
}
