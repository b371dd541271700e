// The kernels of boosted trees. Their branches and addresses depend on shapes alone.
//
// They write all their output, and give the same bits for any number of threads. Their callers
// check that the operands fit each other. Column c of a binned row is byte c % 4 of word c / 4.
#pragma once

#include "../oblivious/oblivious.h"

namespace glovebox {

// Strides count elements.
template <class T>
struct Strided {
    const T* data;
    Size rows, columns, row_stride, column_stride;
};

struct HistogramShape {
    Size rows, nodes, columns, widest;
};

// `node` has one column and `terms` two. `bins` has each column's count, from 1 to `widest`.
struct Histogram {
    HistogramShape shape;
    Strided<std::int32_t> binned, node;
    Strided<float> terms;
    const int* bins;
};

struct ForestShape {
    Size rows, words, trees, depth, set_words;
};

// Each table is dense, has a row for each tree, and lists its nodes in heap order.
struct Forest {
    ForestShape shape;
    Strided<std::int32_t> binned;
    const std::int32_t *columns, *sets, *leaves;
};

// A `workspace` is aligned to 64 bytes, and need not be initialised.
struct TreeKernels {
    Size (*histogram_bytes)(const HistogramShape&, int threads);
    // `out` is [nodes, columns, widest, 2]. A node or a bin that is out of range adds nothing.
    void (*histogram)(const Histogram&, double* out, char* workspace, Team);

    Size (*leaves_bytes)(Size words, int threads);
    // `out` is [rows, trees]. A column that is out of range reads bin 0, and a bin that is beyond
    // its set goes left.
    void (*leaves)(const Forest&, std::int32_t* out, char* workspace, Team);
};

// kernels.cpp is compiled once for each instruction set.
namespace tree_kernels {
extern const TreeKernels baseline, avx2, avx512;
}

}  // namespace glovebox
