// Sorts, lookups and reductions whose branches and addresses depend on shapes alone.
//
// They know nothing of Python, write all their output, and give the same bits for any number of
// threads. Their callers check that the operands fit each other.
#pragma once

#include "../steps/step.h"

namespace glovebox {

enum class Element { kBool, kInt32, kInt64, kFloat32, kFloat64 };

static constexpr int bytes_of(Element element) {
    if (element == Element::kBool) return 1;
    return element == Element::kInt32 || element == Element::kFloat32 ? 4 : 8;
}

static constexpr Size words_of(Element element) { return bytes_of(element) == 8 ? 2 : 1; }

// A stack of matrices. Strides count elements. None is empty.
struct Tensor {
    char* data;
    Element element;
    Walk stack, rows, columns;
};

// Networks hold positions in 32 bits: no sorted axis and no table may be this long.
constexpr Size kTooLong = (Size(1) << 31) - 1;
// If its table or its ids have at most this many rows, a lookup fits in a step's scratch.
constexpr Size kStepRows = 2048;

// One matrix each. `ids` is a column, with a row for each of `rows`.
struct Lookup {
    Tensor table, ids, rows;
};

enum class Scan { kFirst, kSum, kMax };

// A `workspace` is aligned to 64 bytes, and need not be initialised. `words` counts a row's 32-bit
// words, where a boolean takes one.
struct Networks {
    Size (*sort_bytes)(Size lanes, Size length, Element keys, Size words, bool secret, int threads);
    // Orders each matrix's rows by a column of `keys`. Stable, with NaN last. Without `values`,
    // `out` gets the rows' numbers as int64. Unless the keys are `secret`, its time may show them.
    void (*sort)(const Tensor& keys, const Tensor* values, const Tensor& out, bool secret,
                 char* workspace, Team);

    // The bytes for each part, the most parts, and about how many nanoseconds one core takes.
    Size (*lookup_bytes)(Size table_rows, Size ids, Size words);
    Size (*lookup_parts)(Size table_rows, Size ids, Size words, bool adds);
    double (*lookup_cost)(Size table_rows, Size ids, Size words);
    // Part `index` of `count`. An id that is out of range reads zeros, or adds nothing. Both write
    // dense matrices.
    void (*gather)(const Lookup&, Size index, Size count, char* workspace, Team);
    void (*scatter_add)(const Lookup&, Size index, Size count, char* workspace, Team);

    Size (*lexsort_bytes)(Size matrices, Size length, Size words, int threads);
    // Orders each int32 matrix's rows by their first `keys` columns, in which they must differ. Each
    // `run` rows, a power of two, are in order already. `out` is dense: [stack, columns, rows].
    void (*lexsort)(const Tensor& x, char* out, Size keys, Size run, char* workspace, Team);
    // Along the rows, for each of the stack. It begins again at each row that `starts` marks.
    void (*scan_segments)(Scan, const Tensor& x, const Tensor& starts, const Tensor& out, Team);

    // A scatter-add for very many ids and a small table. No bytes means that it does not suit.
    Size (*tally_bytes)(Size table_rows, Size ids, Size columns, Element);
    void (*tally)(const Lookup&, char* workspace, Team);
};

enum class Reducer { kSum, kMax, kMin, kArgmax, kArgmin };

// Integers wrap around, and booleans add up by "or".
struct Arithmetic {
    // One result for each of x's stack, from its rows, of which there is at least one.
    void (*reduce)(Reducer, const Tensor& x, char* out, Team);
    // Along the rows, for each of the stack.
    void (*cumsum)(const Tensor& x, const Tensor& out, Team);
    // With `ids`, which must be public, row i goes to the row that they name, if there is one.
    void (*add_rows)(const Tensor& total, const Tensor& rows, const Tensor* ids);
    // A gather at public ids, into a dense matrix.
    void (*take_rows)(const Lookup&);
    // Of integers, into dense matrices.
    void (*multiply)(const Tensor& a, const Tensor& b, char* out, Team);
};

// networks.cpp and arithmetic.cpp are compiled once for each instruction set.
namespace networks {
extern const Networks baseline, avx2, avx512;
}
namespace arithmetic {
extern const Arithmetic baseline, avx2, avx512;
}

}  // namespace glovebox
