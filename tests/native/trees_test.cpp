// The kernels of boosted trees against plain loops, on buffers of exactly the size they may touch.
#include <algorithm>

#include "driver.h"
#include "oblivious/team.h"
#include "trees/kernels.cpp"

using namespace glovebox;
using Ints = std::vector<std::int32_t>;

const TreeKernels& kernels = tree_kernels::TARGET;

// From 0 to `limit`, but for some awkward ones.
Ints below(Size count, std::uint64_t limit) {
    Ints found(count);
    for (auto& value : found) value = generator() % 9 ? generator() % limit : awkward<std::int32_t>();
    return found;
}

Ints any_bits(Size count) { return below(count, std::uint64_t(1) << 32); }

template <class T>
Strided<T> matrix(const std::vector<T>& cells, Size rows, Size columns, bool transposed) {
    return {cells.data(), rows, columns, transposed ? 1 : columns, transposed ? rows : 1};
}

template <class T>
T cell(const Strided<T>& x, Size row, Size column) {
    return x.data[row * x.row_stride + column * x.column_stride];
}

int bin_of(const Strided<std::int32_t>& binned, Size row, Size column) {
    if (column < 0 || column >= 4 * binned.columns) return 0;
    return cell(binned, row, column / 4) >> column % 4 * 8 & 255;
}

void test_histogram(Size rows, Size nodes, const std::vector<int>& bins, bool transposed) {
    const Size columns = bins.size(), words = (columns + 3) / 4;
    const Size widest = *std::max_element(bins.begin(), bins.end());
    const Ints binned = any_bits(rows * words), node = below(rows, nodes + 1);
    std::vector<float> terms = values<float>(2 * rows, 0);  // Their sums are exact.
    const Histogram job = {{rows, nodes, columns, widest}, matrix(binned, rows, words, transposed),
                           matrix(node, rows, 1, false), matrix(terms, rows, 2, transposed), bins.data()};
    std::vector<double> expected(nodes * columns * widest * 2), found(expected.size(), -1), again = found;
    for (Size row = 0; row < rows; ++row)
        for (Size column = 0; column < columns; ++column) {
            const int bin = bin_of(job.binned, row, column);
            if (node[row] < 0 || node[row] >= nodes || bin >= bins[column]) continue;
            double* sums = &expected[((node[row] * columns + column) * widest + bin) * 2];
            sums[0] += cell(job.terms, row, 0), sums[1] += cell(job.terms, row, 1);
        }
    const auto run = [&](std::vector<double>& out, int threads) {
        const Poisoned workspace(kernels.histogram_bytes(job.shape, threads));
        kernels.histogram(job, out.data(), workspace.data, team_of(threads));
    };
    run(found, 3);
    expect(found == expected, "histogram", rows);
    for (float& term : terms) term = generator() % 99 ? term / 7 : awkward<float>();
    run(found, 1), run(again, 2);
    expect(same_bits(found, again), "histogram's threads", rows);
}

void test_leaves(const ForestShape& shape, bool transposed) {
    const auto [rows, words, trees, depth, set_words] = shape;
    const Size inner = (1 << depth) - 1;
    const Ints binned = any_bits(rows * words), columns = below(trees * inner, 4 * words + 1);
    const Ints sets = any_bits(trees * inner * set_words), leaves = any_bits(trees << depth);
    const Forest forest = {shape, matrix(binned, rows, words, transposed), columns.data(), sets.data(),
                           leaves.data()};
    Ints expected, found(rows * trees);
    for (Size row = 0; row < rows; ++row)
        for (Size tree = 0; tree < trees; ++tree) {
            Size node = 0;
            while (node < inner) {
                const int bin = bin_of(forest.binned, row, columns[tree * inner + node]);
                const Size word = (tree * inner + node) * set_words + bin / 32;
                node = 2 * node + 1 + (bin < 32 * set_words && sets[word] >> bin % 32 & 1);
            }
            expected.push_back(leaves[(tree << depth) + node - inner]);
        }
    const Poisoned workspace(round_up(kernels.leaves_bytes(words, 3), 64));
    kernels.leaves(forest, found.data(), workspace.data, team_of(3));
    expect(found == expected, "leaves", rows);
}

int main() {
    flush_denormals();
    for (const bool transposed : {false, true}) {
        test_histogram(0, 17, {1}, transposed), test_histogram(1, 1, {256}, transposed);
        test_histogram(511, 1, {3, 9, 17, 33, 49}, transposed), test_histogram(8192, 1, {8}, transposed);
        test_histogram(300, 34, std::vector<int>(37, 6), transposed);
        test_histogram(17001, 5, {16}, transposed), test_histogram(16001, 32, {4}, transposed);
        for (const ForestShape shape : {ForestShape{0, 1, 1, 1, 1}, {1, 1, 2, 0, 1}, {64, 8, 1, 1, 2},
                                        {67, 3, 3, 4, 7}, {130, 17, 2, 7, 8}, {9, 1, 0, 2, 1},
                                        {9001, 1, 3, 3, 8}})
            test_leaves(shape, transposed);
    }
    return report();
}
