// Blocked matrix products whose rows and columns each follow any strided Walk through memory.
//
// So a transpose, the heads of an attention layer and the overlapping windows of a convolution are
// all multiplied without being materialised. Only the output's columns must be dense.
#pragma once

#include "thin.h"

namespace glovebox {
namespace {
namespace product {

// A tile of the output stays in registers, a few rows of `a` in the L1 cache, and a block of `b`
// in the L2 cache.
constexpr int kTileRows = 6;
#if VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr Size kBlockRows = 48, kBlockDepth = 288;
template <class T>
constexpr Size kBlockColumns = 1024 / sizeof(T);
template <class T>
constexpr Size kPanel = kTileVectors * kLanes<T>;
static_assert(kBlockDepth * (1024 + 8 * kBlockRows) <= kScratchBytes);

template <class T>
struct Tile {
    const T *a, *b;
    const Size *a_rows, *a_columns, *out_rows;
    T* out;
    Size depth, columns;
    bool add;
};

template <class T, int Rows, int Vectors>
__attribute__((noinline)) void multiply(const Tile<T>& tile) {
    constexpr Size lanes = kLanes<T>;
    Vector<T> sums[Rows][Vectors];
    const T *rows[Rows], *b = tile.b;
    UNROLL for (int i = 0; i < Rows; ++i) {
        rows[i] = tile.a + tile.a_rows[i];
        __builtin_prefetch(tile.out + tile.out_rows[i] + tile.columns - 1, 1, 2);
        UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] = Vector<T>{};
    }
    _Pragma("GCC unroll 4")
    for (const Size *k = tile.a_columns, *end = k + tile.depth; k < end; ++k, b += kPanel<T>) {
        Vector<T> right[Vectors];
        UNROLL for (int j = 0; j < Vectors; ++j) right[j] = in_register<T>(load(b + j * lanes));
        UNROLL for (int i = 0; i < Rows; ++i) {
            const Vector<T> left = splat(rows[i][*k]);
            UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] += left * right[j];
        }
    }
    const bool add = tile.add;
    const Size columns = tile.columns;
    UNROLL for (int i = 0; i < Rows; ++i) {
        T* out = tile.out + tile.out_rows[i];
        UNROLL for (int j = 0; j < Vectors; ++j, out += lanes) {
            if (j < Vectors - 1 || columns == Vectors * lanes) {
                store(out, add ? load(out) + sums[i][j] : sums[i][j]);
                continue;
            }
            T last[lanes];
            store(last, sums[i][j]);
            _Pragma("GCC unroll 1")
            for (Size e = 0; e < columns - j * lanes; ++e) out[e] = add ? out[e] + last[e] : last[e];
        }
    }
}

template <class T, int Rows = kTileRows, int Vectors = kTileVectors>
ALWAYS_INLINE void multiply_any(const Tile<T>& tile, Size rows) {
    if constexpr (Rows > 1 && Vectors == kTileVectors)
        if (rows < Rows) return multiply_any<T, Rows - 1, Vectors>(tile, rows);
    if constexpr (Vectors > 1)
        if (tile.columns <= (Vectors - 1) * kLanes<T>)
            return multiply_any<T, Rows, Vectors - 1>(tile, rows);
    multiply<T, Rows, Vectors>(tile);
}

inline bool is_run(const Size* offsets, Size count) {
    Size i = 1;
    while (i < count && offsets[i] == offsets[0] + i) ++i;
    return i == count;
}

// Copies from[deep[k] + wide[j]] into panels of [depth, Panel]. The last vector is filled with zeros.
template <class T, Size Panel>
void pack(T* to, const T* from, const Size* deep, Size depth, const Size* wide, Size width) {
    constexpr Size lanes = kLanes<T>;
    const auto place = [=](Size k, Size j) LAMBDA_INLINE {
        return to + (j / Panel * depth + k) * Panel + j % Panel;
    };
    // A few rows at a time, so that both source and destination are accessed nearly in order.
    const auto by_rows = [=](Size first, Size last) LAMBDA_INLINE {
        for (Size top = 0; top < depth; top += 8)
            for (Size j = first; j < last; j += lanes) {
                T* out = place(top, j);
                const T* in = from + wide[j];
                for (Size k = top; k < smaller(top + 8, depth); ++k, out += Panel) {
                    __builtin_prefetch(in + deep[smaller(k + 16, depth - 1)]);
                    store(out, load(in + deep[k]));
                }
            }
    };
    const bool transposed = is_run(deep, depth);
    for (Size j = 0; j < width;) {
        Size last = j;
        while (last + lanes <= width && is_run(wide + last, lanes)) last += lanes;
        if (last > j) {
            by_rows(j, last);
            j = last;
            continue;
        }
        const Size count = smaller(lanes, width - j);
        Size k = 0;
        for (; transposed && k + lanes <= depth; k += lanes) {
            Vector<T> square[lanes];
            UNROLL for (Size i = 0; i < lanes; ++i)
                square[i] = i < count ? load(from + wide[j + i] + deep[k]) : Vector<T>{};
            transpose<T>(square);
            UNROLL for (Size i = 0; i < lanes; ++i) store(place(k + i, j), square[i]);
        }
        for (; k < depth; ++k) {
            T* out = place(k, j);
            store(out, Vector<T>{});
            for (Size i = 0; i < count; ++i) out[i] = from[deep[k] + wide[j + i]];
        }
        j += lanes;
    }
}

// The next tile's rows are prefetched one at a time, while this one's are multiplied.
template <class T>
ALWAYS_INLINE void fetch_row(const T* row, const Size* columns, Size depth) {
    for (Size k = 0; k < depth; k += 64 / sizeof(T)) __builtin_prefetch(row + columns[k], 0, 2);
}

// Whether `b` lies in panels already. The planner packs a matrix once if many products use it.
template <class T>
bool is_packed(const Operand& b) {
    const Axis *rows = b.rows.axes, *columns = b.columns.axes;
    return b.rows.rank == 1 && rows->stride == kPanel<T> && b.columns.rank == 2 &&
           columns[1].size == kPanel<T> && columns[1].stride == 1;
}

template <class T>
void block(const Step& step, const Part& part, Size matrix, Range rows, Range columns) {
    const Operand &a = step.operands[0], &b = step.operands[1], &out = step.operands[2];
    const auto origin = [&](const Operand& x) {
        Size offset;
        list_offsets(x.stack, matrix, 1, &offset);
        return start<T>(x, part) + offset;
    };
    const T *left = origin(a), *right = origin(b);
    T *result = origin(out), *packed_b = (T*)part.scratch;
    const bool add = step.kind == kProductAdd;
    if (out.rows.size == 1) {
        const thin::Problem<T> row = {left, right, result, b.rows, b.columns, add};
        if (thin::multiply(row, a.columns, out.columns, columns)) return;
    } else if (out.columns.size == 1) {
        const thin::Problem<T> column = {right, left, result, a.columns, a.rows, add};
        if (thin::multiply(column, b.rows, out.rows, rows)) return;
    }
    T* packed_a = packed_b + kBlockDepth * kBlockColumns<T>;
    const Size depth = a.columns.size, stride = ceiling(depth, ceiling(depth, kBlockDepth));
    // Read along its columns, a transposed matrix would use a fraction of each cache line.
    const bool packs_a = inner_stride(a.columns) != 1 && inner_stride(a.rows) == 1;
    const bool packs_b = !is_packed<T>(b);
    Size a_rows[kBlockRows + kTileRows], out_rows[kBlockRows], packed_rows[kBlockRows];
    Size a_columns[kBlockDepth], b_rows[kBlockDepth], packed_columns[kBlockDepth];
    Size b_columns[kBlockColumns<T>];
    if (packs_a) {
        for (Size i = 0; i < kBlockRows; ++i) packed_rows[i] = i;
        for (Size k = 0; k < stride; ++k) packed_columns[k] = k * kBlockRows;
    }
    Tile<T> tile;
    tile.a = packs_a ? packed_a : left;
    tile.a_columns = packs_a ? packed_columns : a_columns;

    const Size span = columns.last - columns.first;
    const Size breadth = round_up(ceiling(span, ceiling(span, kBlockColumns<T>)), kPanel<T>);
    for (Size column = columns.first; column < columns.last; column += breadth) {
        const Size width = smaller(breadth, columns.last - column);
        if (packs_b) list_offsets(b.columns, column, width, b_columns);
        for (Size k = 0; k < depth; k += stride) {
            tile.depth = smaller(stride, depth - k);
            tile.add = k || add;
            list_offsets(a.columns, k, tile.depth, a_columns);
            const Size between = packs_b ? tile.depth * kPanel<T> : b.columns.axes->stride;
            const T* panels = packs_b ? packed_b : right + column / kPanel<T> * between + k * kPanel<T>;
            if (packs_b) {
                list_offsets(b.rows, k, tile.depth, b_rows);
                pack<T, kPanel<T>>(packed_b, right, b_rows, tile.depth, b_columns, width);
            }
            for (Size row = rows.first; row < rows.last; row += kBlockRows) {
                const Size height = smaller(kBlockRows, rows.last - row);
                const Size extra = smaller(kTileRows, rows.last - row - height);
                list_offsets(a.rows, row, height + extra, a_rows);
                list_offsets(out.rows, row, height, out_rows);
                if (packs_a)
                    pack<T, kBlockRows>(packed_a, left, a_columns, tile.depth, a_rows, height);
                for (Size i = 0, taken; i < height; i += taken) {
                    // Two tiles of four rows keep the processor busier than six rows and two.
                    const Size rest = height - i;
                    taken = rest == 7 || rest == 8 ? 4 : smaller(rest, kTileRows);
                    tile.a_rows = (packs_a ? packed_rows : a_rows) + i;
                    tile.out_rows = out_rows + i;
                    for (Size j = 0, ahead = i + taken; j < width; j += kPanel<T>, ++ahead) {
                        if (!packs_a && ahead < smaller(i + taken + kTileRows, height + extra))
                            fetch_row(left + a_rows[ahead], a_columns, tile.depth);
                        tile.b = panels + j / kPanel<T> * between;
                        tile.out = result + column + j;
                        tile.columns = smaller(kPanel<T>, width - j);
                        multiply_any(tile, taken);
                    }
                }
            }
        }
    }
}

inline Size common_divisor(Size a, Size b) { return b ? common_divisor(b, a % b) : a; }

// The parts form a grid over the stack, the rows and the columns, with cells as square as possible.
template <class T>
void run(const Step& step, const Part& part) {
    const Operand& out = step.operands[2];
    const Size count = out.stack.size, m = out.rows.size, n = out.columns.size;
    const Size layers = count >= 2 * part.count ? part.count : common_divisor(count, part.count);
    const Size cells = part.count / layers, cell = part.index % cells;
    // With nothing to pack, each thread keeps to the rows that it has in the maps before and after.
    const Operand& b = step.operands[1];
    const bool by_rows = is_packed<T>(b) && m >= 8 * cells && b.rows.size * n <= kBlockDepth * kBlockColumns<T>;
    Size across = 1;
    for (Size tried = 2; !by_rows && tried <= smaller(cells, ceiling(n, kPanel<T>)); ++tried)
        if (cells % tried == 0 && m * tried / cells + n / tried < m * across / cells + n / across)
            across = tried;
    const Range matrices = share(count, 1, part.index / cells, layers);
    const Range rows = share(m, by_rows ? 1 : kTileRows, cell / across, cells / across);
    const Range columns = share(n, kPanel<T>, cell % across, across);
    if (rows.first == rows.last || columns.first == columns.last) return;
    for (Size matrix = matrices.first; matrix < matrices.last; ++matrix)
        block<T>(step, part, matrix, rows, columns);
}

}  // namespace product
}  // namespace
}  // namespace glovebox
