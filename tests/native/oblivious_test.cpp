// Sorts, lookups and reductions against plain loops, on buffers of exactly the size they may touch.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "driver.h"
#include "oblivious/arithmetic.cpp"
#include "oblivious/networks.cpp"
#include "oblivious/team.h"

using namespace glovebox;

const Networks& nets = networks::TARGET;
const Arithmetic& sums = arithmetic::TARGET;

template <class T>
constexpr Element kElement =
    sizeof(T) == 1                ? Element::kBool
    : std::is_floating_point_v<T> ? (sizeof(T) == 4 ? Element::kFloat32 : Element::kFloat64)
                                  : (sizeof(T) == 4 ? Element::kInt32 : Element::kInt64);

// A dense stack of matrices.
template <class T>
struct Dense {
    std::vector<T> cells;
    Axis axes[3];

    Dense(Size stack, Size rows, Size columns, unsigned rarity = 3)
        : cells(values<T>(stack * rows * columns, rarity)),
          axes{{stack, rows * columns}, {rows, columns}, {columns, 1}} {
        if constexpr (sizeof(T) == 1) for (T& cell : cells) cell = generator() % 2;
    }
    Walk walk(int axis) const { return {axes + axis, 1, axes[axis].size}; }
    Tensor tensor() const { return {(char*)cells.data(), kElement<T>, walk(0), walk(1), walk(2)}; }
};

template <class T>
bool precedes(T a, T b) { return a < b || (a == a && b != b); }

template <class T>
void test_sort(Size lanes, Size length, Size width) {
    const Dense<T> keys(lanes, length, 1), carried(lanes, length, width);
    Dense<T> expected(lanes, length, width);
    std::vector<std::int64_t> order(lanes * length);
    for (Size first = 0; first < lanes * length; first += length) {
        std::int64_t* own = order.data() + first;
        std::iota(own, own + length, 0);
        std::stable_sort(own, own + length, [&](Size a, Size b) {
            return precedes(keys.cells[first + a], keys.cells[first + b]);
        });
        for (Size i = 0; i < length; ++i)
            std::copy_n(&carried.cells[(first + own[i]) * width], width,
                        &expected.cells[(first + i) * width]);
    }
    for (const bool secret : {true, false}) {
        const Dense<T> out(lanes, length, width);
        const Dense<std::int64_t> numbers(lanes, length, 1);
        const Tensor rows = carried.tensor();
        const Poisoned wide(
            nets.sort_bytes(lanes, length, kElement<T>, width * words_of(kElement<T>), secret, 3));
        nets.sort(keys.tensor(), &rows, out.tensor(), secret, wide.data, team_of(3));
        const Poisoned narrow(nets.sort_bytes(lanes, length, kElement<T>, 0, secret, 1));
        nets.sort(keys.tensor(), nullptr, numbers.tensor(), secret, narrow.data, team_of(1));
        expect(same_bits(out.cells, expected.cells) && numbers.cells == order, "sort", length);
    }
}

// Word `keys - 1` leaves no ties. Each `run` records are sorted beforehand.
void test_lexsort(Size matrices, Size length, Size words, Size keys, Size run) {
    Dense<std::int32_t> x(matrices, length, words);
    std::vector<std::int32_t> expected(x.cells.size()), found(x.cells.size());
    for (Size matrix = 0; matrix < matrices; ++matrix) {
        std::vector<std::vector<std::int32_t>> rows(length);
        std::int32_t* own = &x.cells[matrix * length * words];
        for (Size i = 0; i < length; ++i)
            rows[i].assign(own + i * words, own + (i + 1) * words), rows[i][keys - 1] = i * 7919 % length;
        for (Size i = 0; i < length; i += run) std::sort(&rows[i], rows.data() + std::min(i + run, length));
        for (Size i = 0; i < length; ++i) std::copy_n(rows[i].data(), words, own + i * words);
        std::sort(rows.begin(), rows.end());
        for (Size i = 0; i < length * words; ++i)
            expected[matrix * length * words + i] = rows[i % length][i / length];
    }
    const Poisoned workspace(nets.lexsort_bytes(matrices, length, words, 2));
    nets.lexsort(x.tensor(), (char*)found.data(), keys, run, workspace.data, team_of(2));
    expect(found == expected, "lexsort", length);
}

template <class T>
void test_scans(Size lanes, Size length) {
    const Dense<T> x(lanes, length, 1, 0), out(lanes, length, 1);
    const Dense<std::uint8_t> starts(lanes, length, 1);
    for (const Scan scan : {Scan::kFirst, Scan::kSum, Scan::kMax}) {
        std::vector<T> expected = x.cells;
        for (Size i = 0; i < lanes * length; ++i) {
            if (i % length == 0 || starts.cells[i]) continue;
            const T a = expected[i - 1], b = expected[i];
            expected[i] = scan == Scan::kSum ? oblivious::plus<T>(a, b) : scan == Scan::kMax && a < b ? b : a;
        }
        nets.scan_segments(scan, x.tensor(), starts.tensor(), out.tensor(), team_of(2));
        expect(out.cells == expected, "scan", length);
    }
}

template <class T>
void test_lookups(Size height, Size width, Size count) {
    const Dense<T> table(1, height, width, 0), updates(1, count, width, 0);
    Dense<std::int64_t> ids(1, count, 1);
    for (std::int64_t& id : ids.cells)
        id = generator() % 8 ? generator() % height : awkward<std::int64_t>();
    std::vector<T> picked(count * width), added = table.cells;
    for (Size i = 0; i < count; ++i)
        for (Size j = 0, id = ids.cells[i]; id >= 0 && id < height && j < width; ++j) {
            T& sum = added[id * width + j];
            picked[i * width + j] = table.cells[id * width + j];
            sum = oblivious::plus<T>(sum, updates.cells[i * width + j]);
        }
    const Size words = width * words_of(kElement<T>);
    for (const Size parts : {0, 1, 3}) {  // With none, the kernels for public ids.
        const Dense<T> rows(1, count, width), total = table;
        const Lookup reading = {table.tensor(), ids.tensor(), rows.tensor()};
        const Lookup adding = {total.tensor(), ids.tensor(), updates.tensor()};
        if (!parts) sums.take_rows(reading), sums.add_rows(adding.table, adding.rows, &adding.ids);
        for (Size part = 0; part < parts; ++part) {
            const Poisoned workspace(nets.lookup_bytes(height, count, words));
            nets.gather(reading, part, parts, workspace.data, team_of(2));
            nets.scatter_add(adding, part, parts, workspace.data, team_of(2));
        }
        expect(same_bits(rows.cells, picked) && same_bits(total.cells, added), "lookup", height);
    }
}

// The updates are quarters, whose sums have the same bits in any order.
template <class T, class Id>
void test_tally(Size height, Size width, Size count) {
    const Dense<T> updates(1, count, width, 0), total(1, height, width, 0);
    Dense<Id> ids(1, count, 1);
    for (Id& id : ids.cells) id = generator() % 8 ? generator() % height : awkward<Id>();
    std::vector<T> added = total.cells;
    for (Size i = 0; i < count; ++i)
        for (Size j = 0, id = ids.cells[i]; id >= 0 && id < height && j < width; ++j)
            added[id * width + j] += updates.cells[i * width + j];
    const Poisoned workspace(nets.tally_bytes(height, count, width, kElement<T>));
    nets.tally({total.tensor(), ids.tensor(), updates.tensor()}, workspace.data, team_of(2));
    expect(same_bits(total.cells, added), "tally", height);
}

template <class T>
void test_reductions(Size lanes, Size length) {
    const Dense<T> x(lanes, length, 1, 2 * length), small(lanes, length, 1, 0),
        running(lanes, length, 1);
    std::vector<T> largest(lanes), totals(lanes);
    std::vector<std::int64_t> places(lanes);
    sums.reduce(Reducer::kMax, x.tensor(), (char*)largest.data(), team_of(2));
    sums.reduce(Reducer::kArgmax, x.tensor(), (char*)places.data(), team_of(2));
    sums.reduce(Reducer::kSum, x.tensor(), (char*)totals.data(), team_of(2));
    sums.reduce(Reducer::kSum, small.tensor(), (char*)totals.data(), team_of(2));
    if (sizeof(T) > 1) sums.cumsum(small.tensor(), running.tensor(), team_of(2));
    bool right = true;
    for (Size lane = 0; lane < lanes; ++lane) {
        const T *own = &x.cells[lane * length],
                *best = std::max_element(own, own + length, precedes<T>);
        right &= places[lane] == best - own && !precedes(*best, largest[lane]) &&
                 !precedes(largest[lane], *best);
        right &= sizeof(T) == 1 || totals[lane] == running.cells[(lane + 1) * length - 1];
    }
    expect(right, "reduction", length);
}

template <class T>
void test_product(Size height, Size depth, Size width) {
    const Dense<T> a(2, height, depth), b(2, depth, width);
    std::vector<T> found(2 * height * width), expected(found.size());
    sums.multiply(a.tensor(), b.tensor(), (char*)found.data(), team_of(2));
    for (Size i = 0; i < 2 * height; ++i)
        for (Size j = 0; j < width; ++j)
            for (Size k = 0; k < depth; ++k)
                expected[i * width + j] +=
                    a.cells[i * depth + k] * b.cells[(i / height * depth + k) * width + j];
    expect(found == expected, "product", width);
}

template <class T>
void test_all() {
    for (const Size length : {1, 3, 16, 33, 100, 257, 1025}) {
        test_sort<T>(1, length, 35), test_sort<T>(15, length, 1);
        test_reductions<T>(1, length), test_reductions<T>(37, length);
    }
    test_sort<T>(1, 20001, 1);
    test_scans<T>(1, 1), test_scans<T>(41, 1000);
    test_lookups<T>(1, 1, 1), test_lookups<T>(7, 35, 300), test_lookups<T>(701, 35, 130);
    test_lookups<T>(3000, 2, 1), test_lookups<T>(500, 9, 1100), test_lookups<T>(2049, 17, 2049);
}

int main() {
    flush_denormals();
    test_all<std::uint8_t>(), test_all<std::int32_t>(), test_all<std::int64_t>();
    test_all<float>(), test_all<double>();
    test_tally<float, std::int32_t>(1, 1, 65536), test_tally<double, std::int64_t>(47, 3, 65537);
    test_tally<std::int32_t, std::int64_t>(49, 4, 70001), test_tally<float, std::int32_t>(64, 1, 66000);
    test_tally<double, std::int32_t>(2048, 2, 66000), test_tally<std::int64_t, std::int32_t>(99, 1, 140000);
    for (const Size width : {1, 16, 41})
        test_product<std::uint32_t>(5, 33, width), test_product<std::uint64_t>(5, 33, width);
    for (const Size keys : {1, 2, 3, 5, 7}) {
        test_lexsort(1, 1, keys, keys, 1), test_lexsort(9, 37, keys + 2, keys, 2);
        test_lexsort(1, 1000, 8, keys, 64), test_lexsort(1, 5003, 8, keys, keys == 2 ? 4096 : 1);
    }
    return report();
}
