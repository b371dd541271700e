// Runs every kernel on arrays of exactly the size it may touch, for the sanitizers to watch.
#include <cmath>
#include <cstdio>
#include <limits>
#include <random>
#include <vector>

#include "kernels.cpp"

using glovebox::Size;

static long checks = 0, failures = 0;

static void expect(bool holds, const char* what, Size n) {
    ++checks;
    if (!holds && failures++ < 10) std::printf("%s failed at n = %td\n", what, n);
}

template <class T>
void test(const glovebox::Kernels<T>& kernels, Size count, Size n, Size m) {
    using Values = std::vector<T>;
    static std::mt19937 random;
    std::uniform_real_distribution<T> uniform(-1, 1);
    // Diagonally dominant, so that every result is well conditioned. `general` needs pivoting.
    Values symmetric(count * n * n), general(count * n * n), b(count * n * m);
    for (T& value : b) value = uniform(random);
    for (Size k = 0; k < count; ++k)
        for (Size i = 0; i < n; ++i)
            for (Size j = 0; j <= i; ++j) {
                const T value = i == j ? T(n + 1) : uniform(random);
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
    kernels.invert(count, n, general.data(), out.data(), determinants);
    expect(solves(entries(general, n), out, n, [](Size, Size i, Size j) { return i == j; }), "invert", n);
    expect(std::isnan(value[0]) && sign[1] == 0, "the failed determinants", n);
    const double first = log.back();
    for (const Size columns : {Size(0), m}) {
        kernels.solve(count, n, columns, general.data(), b.data(), x.data(), determinants);
        expect(std::abs(log.back() - first) < 1e-3, "the determinant", n);
    }
    expect(solves(entries(general, n), x, m, entries(b, m)), "solve", n);

    kernels.cholesky(count, n, symmetric.data(), out.data());
    Values upper(out.size());
    for (Size e = 0; e < count * n * n; ++e) upper[e] = entries(out, n)(e / (n * n), e % n, e / n % n);
    expect(solves(entries(out, n), upper, n, entries(symmetric, n)), "cholesky", n);
    for (const bool lower : {false, true}) {
        kernels.solve_triangular(count, n, m, lower, symmetric.data(), b.data(), x.data());
        const auto triangle = [&](Size k, Size i, Size j) {
            return (lower ? j <= i : j >= i) ? entries(symmetric, n)(k, i, j) : 0;
        };
        expect(solves(triangle, x, m, entries(b, m)), "solve_triangular", n);
    }
}

int main() {
    for (Size n = 1; n <= 130; n += n < 41 ? 1 : n < 127 ? 43 : 1) {
        const Size count = n <= 33 ? 19 : 3, m = n % 3 ? n % 5 + 1 : 35;
        test(glovebox::TARGET.float32, count, n, m);
        test(glovebox::TARGET.float64, count, n, m);
    }
    std::printf("%ld checks, %ld wrong\n", checks, failures);
    return failures != 0;
}
