// Runs every pass on arrays of exactly the size it may touch, for the sanitizers to watch.
#include <cmath>

#include "driver.h"
#include "shares/passes.cpp"

using namespace glovebox;
using std::int32_t, std::int64_t, std::uint64_t;

template <class T>
bool adds_checksums(AddChecksums<T> pass, Rows<const int32_t> x, bool down) {
    const Size inner = down ? x.rows : x.columns, outer = down ? x.columns : x.rows;
    const auto weights = values<T>(2 * inner, 2);
    std::vector<uint64_t> sums(2 * outer, 7), expected = sums;
    pass(x, down, {weights.data(), 2, inner, inner}, {sums.data(), 2, outer, outer});
    for (Size v = 0; v < 2; ++v)
        for (Size i = 0; i < x.rows; ++i)
            for (Size j = 0; j < x.columns; ++j)
                expected[v * outer + (down ? j : i)] +=
                    uint64_t(x.data[i * x.stride + j]) * weights[v * inner + (down ? i : j)];
    return sums == expected;
}

bool close(double found, double expected) {
    return found == expected || std::abs(found - expected) <= 1e-12 * std::abs(expected) ||
           (std::isnan(found) && std::isnan(expected));
}

void test(Size rows, Size columns, Size stride, unsigned rarity) {
    const Passes& passes = passes::TARGET;
    const Size size = (rows - 1) * stride + columns;
    const auto floats = values<float>(size, rarity);
    const auto integers = values<int32_t>(size, rarity);
    const auto by_row = values<double>(rows, rarity), by_column = values<double>(columns, rarity);
    const Rows<const float> x = {floats.data(), rows, columns, stride};
    const Rows<const int32_t> whole = {integers.data(), rows, columns, stride};

    for (const bool down : {false, true}) {
        expect(adds_checksums(passes.add_narrow_checksums, whole, down), "narrow checksums", columns);
        expect(adds_checksums(passes.add_wide_checksums, whole, down), "wide checksums", columns);
        const auto &weights = down ? by_row : by_column, &units = down ? by_column : by_row;
        const Size count = units.size();
        for (const int options : {0, 1, 2, 3}) {
            const bool squared = options & 1, skip_nan = options & 2;
            std::vector<double> sums(count, 7), expected = sums;
            add_powers(x, down, squared, skip_nan, weights.data(), sums.data());
            for (Size i = 0; i < rows; ++i)
                for (Size j = 0; j < columns; ++j) {
                    const double term = std::abs(floats[i * stride + j] * weights[down ? i : j]);
                    if (!skip_nan || !std::isnan(term)) expected[down ? j : i] += squared ? term * term : term;
                }
            expect(std::equal(sums.begin(), sums.end(), expected.begin(), close), "powers", columns);
        }

        // tests/shares/ compares the bounds with NumPy's. The peak is what rules out an overflow.
        std::vector<double> bounds(kBounds * count);
        double peak = 0;
        for (Size i = 0; i < rows; ++i)
            for (Size j = 0; j < columns; ++j) {
                const double row = down ? weights[i] : 1 / units[i], column = down ? 1 / units[j] : weights[j];
                const double size = std::abs(floats[i * stride + j] * row * column);
                if (size < 0x1p30) peak = std::max(peak, size);
            }
        const double found = bound(x, down, weights.data(), units.data(), units.data(), 3,
                                   {bounds.data(), kBounds, count, count});
        expect(close(found, peak + 0.5), "peak", columns);
        const auto finite = [](double value) { return std::isfinite(value); };
        expect(std::all_of(bounds.begin() + count, bounds.end(), finite), "bounds", columns);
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

    // The odd rows have more noise than any result, but the even columns' terms outweigh it.
    std::vector<double> left(kBounds * rows), right(kBounds * columns);
    for (Size i = 0; i < rows; ++i) left[i] = by_row[i], left[kNoise * rows + i] = i % 2 * 1e60;
    for (Size j = 0; j < columns; ++j)
        right[j] = by_column[j], right[kNorm * columns + j] = 1, right[kMass * columns + j] = j % 2 ? 0 : 1e70;
    const std::vector<float> local(size, 0);
    for (const bool add : {false, true}) {
        std::vector<float> out(size, 7), scaled = out;
        passes.to_floats(whole, {left.data(), kBounds, rows, rows}, {right.data(), kBounds, columns, columns},
                         {local.data(), rows, columns, stride}, add, {out.data(), rows, columns, stride});
        for (Size i = 0; i < rows; ++i)
            for (Size j = 0; j < columns; ++j) {
                const double unit = by_row[i] * by_column[j], value = integers[i * stride + j] * unit;
                const bool drowned = i % 2 && j % 2 && 1e60 * unit > std::abs(value);
                scaled[i * stride + j] = drowned ? NAN : value + 7 * add;
            }
        expect(std::equal(out.begin(), out.end(), scaled.begin(), close), "to_floats", columns);
    }
}

// The local terms of a matrix with `lines` rows, or of its transpose.
void test_local_terms(Size lines, Size terms, bool down, unsigned rarity) {
    const Passes& passes = passes::TARGET;
    const auto floats = values<float>(lines * terms, rarity);
    const Rows<const float> x = {floats.data(), down ? terms : lines, down ? lines : terms, down ? lines : terms};
    std::vector<double> balance(terms, -1), factors(terms, -1), scales(lines), bounds(kBounds * lines);
    passes.equilibrate(x, down, balance.data(), factors.data());
    expect(std::all_of(factors.begin(), factors.end(), [](double f) { return f >= 0; }), "factors", terms);

    const Size count = std::min(kMostLocal, terms / 2);
    std::vector<std::uint8_t> local(terms, 7);
    passes.choose(x, down, balance.data(), count, local.data());
    std::vector<float> taken(count * lines, 7), expected;
    passes.take(x, down, local.data(), {taken.data(), count, lines, lines});
    for (Size k = 0; k < terms; ++k)
        for (Size i = 0; local[k] && i < lines; ++i) expected.push_back(floats[down ? k * lines + i : i * terms + k]);
    expect(same_bits(taken, expected), "take", terms);

    const double peak = 100;
    std::vector<double> weights(terms, 1);
    passes.measure(x, down, weights.data(), local.data(), 0, rarity ? &peak : nullptr, scales.data(),
                   {bounds.data(), kBounds, lines, lines});
    const auto opposite = [](double weight, int mark) { return weight == 1 - mark; };
    expect(std::equal(weights.begin(), weights.end(), local.begin(), opposite), "measure", terms);
}

int main() {
    flush_denormals();
    for (Size columns = 1; columns <= 35; ++columns)
        for (const unsigned rarity : {0, 20, 1}) test(1 + columns % 10, columns, columns + columns % 3, rarity);
    for (const Size terms : {1, 7, 63, 64, 65, 200})
        for (const Size lines : {1, 17, 1025})
            for (const bool down : {false, true})
                for (const unsigned rarity : {0, 20, 1}) test_local_terms(lines, terms, down, rarity);
    return report();
}
