// Runs every pass on arrays of exactly the size it may touch, for the sanitizers to watch.
#include <cmath>

#include "driver.h"
#include "shares/passes.cpp"

using std::int32_t, std::int64_t, std::uint64_t;

template <class T>
bool adds_products(glovebox::AddProducts<T> pass, glovebox::Rows<const int32_t> x, bool down) {
    const auto weights = values<T>(down ? x.rows : x.columns, 2);
    std::vector<uint64_t> sums(down ? x.columns : x.rows, 7), expected = sums;
    pass(x, down, weights.data(), sums.data());
    for (Size i = 0; i < x.rows; ++i)
        for (Size j = 0; j < x.columns; ++j)
            expected[down ? j : i] += uint64_t(x.data[i * x.stride + j]) * weights[down ? i : j];
    return sums == expected;
}

bool close(double found, double expected) {
    return found == expected || std::abs(found - expected) <= 1e-12 * std::abs(expected) ||
           (std::isnan(found) && std::isnan(expected));
}

void test(Size rows, Size columns, Size stride, unsigned rarity) {
    const glovebox::Passes& passes = glovebox::passes::TARGET;
    const Size size = (rows - 1) * stride + columns;
    const auto floats = values<float>(size, rarity);
    const auto integers = values<int32_t>(size, rarity);
    const auto by_row = values<double>(rows, rarity), by_column = values<double>(columns, rarity);
    const glovebox::Rows<const float> x = {floats.data(), rows, columns, stride};
    const glovebox::Rows<const int32_t> whole = {integers.data(), rows, columns, stride};

    for (const bool down : {false, true}) {
        expect(adds_products(passes.add_narrow_products, whole, down), "narrow products", columns);
        expect(adds_products(passes.add_wide_products, whole, down), "wide products", columns);
        for (const bool skip_nan : {false, true}) {
            std::vector<double> sums(down ? columns : rows, 7), expected = sums;
            passes.add_squares(x, down, skip_nan, (down ? by_row : by_column).data(), sums.data());
            for (Size i = 0; i < rows; ++i)
                for (Size j = 0; j < columns; ++j) {
                    const double term = floats[i * stride + j] * (down ? by_row[i] : by_column[j]);
                    if (!skip_nan || !std::isnan(term)) expected[down ? j : i] += term * term;
                }
            expect(std::equal(sums.begin(), sums.end(), expected.begin(), close), "squares", columns);
        }
    }

    // What lies between the rows must stay.
    std::vector<int32_t> rounded(size, 7), expected = rounded;
    passes.to_integers(x, by_row.data(), by_column.data(), {rounded.data(), rows, columns, stride});
    for (Size i = 0; i < rows; ++i)
        for (Size j = 0; j < columns; ++j) {
            const double value = floats[i * stride + j] * by_row[i] * by_column[j];
            expected[i * stride + j] = std::abs(value) < 0x1p30 ? std::nearbyint(value) : 0;
        }
    expect(rounded == expected, "to_integers", columns);
    for (const bool add : {false, true}) {
        std::vector<float> out(size, 7), scaled = out;
        passes.to_floats(whole, by_row.data(), by_column.data(), add, {out.data(), rows, columns, stride});
        for (Size i = 0; i < rows; ++i)
            for (Size j = 0; j < columns; ++j)
                scaled[i * stride + j] = integers[i * stride + j] * by_row[i] * by_column[j] + 7 * add;
        expect(std::equal(out.begin(), out.end(), scaled.begin(), close), "to_floats", columns);
    }
}

int main() {
    flush_denormals();
    for (Size columns = 1; columns <= 35; ++columns)
        for (const unsigned rarity : {0, 20, 1}) test(1 + columns % 4, columns, columns + columns % 3, rarity);
    return report();
}
