// Python bindings of the kernels of boosted trees. They check the shapes of their arrays.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <vector>

#include "../oblivious/team.h"
#include "trees.h"

namespace nb = nanobind;

namespace glovebox {
namespace {

template <class T, int Rank>
using In = nb::ndarray<const T, nb::ndim<Rank>, nb::device::cpu>;
template <class T, int Rank>
using Dense = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Word = std::int32_t;

void require(bool holds) {
    if (!holds) throw nb::value_error("the operands do not fit each other");
}

template <class Array>
bool has_shape(const Array& x, std::initializer_list<Size> shape) {
    return std::equal(shape.begin(), shape.end(), x.shape_ptr());
}

template <class T>
Strided<T> strided(const In<T, 2>& x) {
    return {x.data(), Size(x.shape(0)), Size(x.shape(1)), x.stride(0), x.stride(1)};
}

void bind_histogram(nb::module_& module, const TreeKernels& kernels) {
    const auto exact = nb::arg().noconvert();
    module.def("tree_histogram_bytes", [&kernels](Size rows, Size nodes, Size columns, Size widest,
                                                  int threads) {
        require(rows >= 0 && nodes > 0 && columns > 0 && widest > 0 && threads > 0);
        const Size counts = columns * sizeof(int);
        return counts + kernels.histogram_bytes({rows, nodes, columns, widest}, threads);
    });
    module.def("tree_histogram", [&kernels](In<Word, 2> binned, In<Word, 1> node, In<float, 2> terms,
                                            nb::tuple counts, Dense<double, 4> out, int threads) {
        const HistogramShape shape = {Size(binned.shape(0)), Size(out.shape(0)), Size(out.shape(1)),
                                      Size(out.shape(2))};
        require(has_shape(node, {shape.rows}) && has_shape(terms, {shape.rows, 2}) && out.shape(3) == 2);
        require(out.size() && shape.nodes < kTooLong && shape.widest <= 256 && threads > 0);
        require(Size(counts.size()) == shape.columns && shape.columns <= 4 * Size(binned.shape(1)));
        std::vector<int> bins(shape.columns);
        for (Size column = 0; column < shape.columns; ++column) {
            bins[column] = nb::cast<int>(counts[column]);
            require(0 < bins[column] && bins[column] <= shape.widest);
        }
        const Strided<Word> nodes = {node.data(), shape.rows, 1, node.stride(0), 0};
        const nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        const Workspace workspace(kernels.histogram_bytes(shape, threads));
        kernels.histogram({shape, strided(binned), nodes, strided(terms), bins.data()}, out.data(),
                          workspace.data, team_of(threads));
    }, exact, exact, exact, exact, exact, exact);
}

void bind_leaves(nb::module_& module, const TreeKernels& kernels) {
    const auto exact = nb::arg().noconvert();
    module.def("tree_leaves_bytes", kernels.leaves_bytes);
    module.def("tree_leaves", [&kernels](In<Word, 2> binned, Dense<const Word, 2> columns,
                                         Dense<const Word, 3> sets, Dense<const Word, 2> leaves,
                                         Dense<Word, 2> out, int threads) {
        const Size trees = leaves.shape(0), count = leaves.shape(1), set_words = sets.shape(2);
        require(0 < count && count <= 1 << 20 && !(count & (count - 1)) && set_words <= 8 && threads > 0);
        const ForestShape shape = {Size(binned.shape(0)), Size(binned.shape(1)), trees,
                                   __builtin_ctzll(count), set_words};
        require(has_shape(columns, {trees, count - 1}) && has_shape(sets, {trees, count - 1}));
        require(has_shape(out, {shape.rows, trees}) && 0 < shape.words && shape.words < kTooLong);
        const nb::gil_scoped_release released;
        const Workspace workspace(kernels.leaves_bytes(shape.words, threads));
        kernels.leaves({shape, strided(binned), columns.data(), sets.data(), leaves.data()}, out.data(),
                       workspace.data, team_of(threads));
    }, exact, exact, exact, exact, exact, exact);
}

}  // namespace

void bind_trees(nb::module_& module, const TreeKernels& kernels) {
    bind_histogram(module, kernels);
    bind_leaves(module, kernels);
}

}  // namespace glovebox
