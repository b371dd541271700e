// Blocked matrix products whose rows and columns each follow any strided Walk through memory.
//
// So a transpose, the heads of an attention layer and the overlapping windows of a convolution are
// all multiplied without being materialised. Only the output's columns must be dense.
#pragma once

#include "packing.h"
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
    // If not null, what is packed next. Each step of the depth prefetches ahead[ahead_offsets[k]].
    const T* ahead;
    const Size* ahead_offsets;
};

template <class T, int Rows, int Vectors, bool Prefetches = false>
__attribute__((noinline)) void multiply(const Tile<T>& tile) {
    constexpr Size lanes = kLanes<T>;
    Vector<T> sums[Rows][Vectors];
    const T *rows[Rows], *b = tile.b;
    UNROLL for (int i = 0; i < Rows; ++i) {
        rows[i] = tile.a + tile.a_rows[i];
        const T* end = tile.out + tile.out_rows[i] + tile.columns - 1;
        UNROLL for (Size j = 0; j < Vectors * lanes; j += 64 / sizeof(T)) prefetch_to_write(end - j);
        UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] = Vector<T>{};
    }
    [[maybe_unused]] const Size* ahead = tile.ahead_offsets;
    _Pragma("GCC unroll 4")
    for (const Size *k = tile.a_columns, *end = k + tile.depth; k < end; ++k, b += kPanel<T>) {
        if constexpr (Prefetches) __builtin_prefetch(tile.ahead + *ahead++, 0, 2);
        Vector<T> right[Vectors];
        UNROLL for (int j = 0; j < Vectors; ++j) right[j] = in_register<T>(load(b + j * lanes));
        UNROLL for (int i = 0; i < Rows; ++i) {
            const Vector<T> left = splat(rows[i][*k]);
            UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] += left * right[j];
        }
    }
    const bool add = tile.add;
    const Size columns = tile.columns, *out_rows = tile.out_rows;
    T* const corner = tile.out;
    if (columns == Vectors * lanes && !add) {
        UNROLL for (int i = 0; i < Rows; ++i) {
            T* out = corner + out_rows[i];
            UNROLL for (int j = 0; j < Vectors; ++j) store(out + j * lanes, sums[i][j]);
        }
        return;
    }
    UNROLL for (int i = 0; i < Rows; ++i) {
        T* out = corner + out_rows[i];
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
    if constexpr (Rows == kTileRows && Vectors == kTileVectors)
        if (tile.ahead) return multiply<T, Rows, Vectors, true>(tile);
    multiply<T, Rows, Vectors>(tile);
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

// Such an `a` is packed. Read along its columns, it would use a fraction of each cache line.
inline bool is_transposed(const Operand& a) {
    return inner_stride(a.columns) != 1 && inner_stride(a.rows) == 1;
}

// Multiplies some rows and columns of one matrix of a stack after another, a block at a time.
// Whatever is packed has been prefetched during the arithmetic before it.
template <class T>
class Blocks {
    static constexpr Size kLine = 64 / sizeof(T);

    const Operand &a_, &b_, &out_;
    const Part& part_;
    const Range rows_, columns_;
    const bool adds_;
    const bool packs_a_ = is_transposed(a_), packs_b_ = !is_packed<T>(b_);
    const Size depth_ = a_.columns.size, stride_ = ceiling(depth_, ceiling(depth_, kBlockDepth));
    const Size span_ = columns_.last - columns_.first;
    const Size breadth_ = round_up(ceiling(span_, ceiling(span_, kBlockColumns<T>)), kPanel<T>);
    T* const packed_b_ = (T*)part_.scratch;
    T* const packed_a_ = packed_b_ + kBlockDepth * kBlockColumns<T>;

    // The block in hand. `next_a_` and `next_b_` are where the offsets of its depth lead into the next.
    const T *left_, *right_, *panels_, *next_a_, *next_b_;
    T* result_;
    Size width_, between_;
    bool transposed_;
    Tile<T> tile_;
    Size a_rows_[2 * kBlockRows], a_columns_[kBlockDepth], out_rows_[kBlockRows];
    Size b_rows_[kBlockDepth], b_columns_[kBlockColumns<T>], b_lines_[kBlockDepth];
    Size packed_rows_[kTileRows], packed_columns_[kBlockDepth];

    T* origin(const Operand& x, Size matrix) const {
        return start<T>(x, part_) + offset_of(x.stack, matrix);
    }

    // Two tiles of four rows keep the processor busier than six rows and two.
    Size tile_height(Size rest) const {
        return !packs_a_ && (rest == 7 || rest == 8) ? 4 : smaller(rest, kTileRows);
    }

    ALWAYS_INLINE void multiply_tile(Size i, Size height, Size j, const T* ahead, const Size* offsets) {
        tile_.a = packs_a_ ? packed_a_ + i * tile_.depth : left_;
        tile_.a_rows = packs_a_ ? packed_rows_ : a_rows_ + i;
        tile_.out_rows = out_rows_ + i;
        tile_.b = panels_ + j / kPanel<T> * between_;
        tile_.out = result_ + j;
        tile_.columns = smaller(kPanel<T>, width_ - j);
        tile_.ahead = ahead, tile_.ahead_offsets = offsets;
        multiply_any(tile_, height);
    }

    // The cache line that a tile should prefetch for the next packing of `a`, or null.
    const T* line_of_a(Size line, Size height, Size extra) const {
        if (!packs_a_ || line * kLine >= (extra ? extra : kBlockRows) + kLine) return nullptr;
        return extra ? left_ + a_rows_[height + smaller(line * kLine, extra - 1)] : next_a_ + line * kLine;
    }

    // The first rows go a panel at a time, packing each as it is needed. Where no other rows
    // follow, all panels take the same place, which stays in the L1 cache.
    void multiply_first(Size height, Size extra) {
        constexpr Size lines = ceiling(kPanel<T>, kLine);
        if (!extra) between_ = 0;
        for (Size j = 0, a_line = 0; j < width_; j += kPanel<T>) {
            pack_panel<T, kPanel<T>>(packed_b_ + j / kPanel<T> * between_, right_, b_rows_, tile_.depth,
                                     transposed_, b_columns_ + j, smaller(kPanel<T>, width_ - j));
            const T* next = j + kPanel<T> < width_ ? right_ + b_columns_[j + kPanel<T>] : next_b_;
            const Size pitch = transposed_ ? kLine * inner_stride(b_.columns) : kLine;
            for (Size i = 0, line = 0, taken; i < height; i += taken, ++line) {
                taken = tile_height(height - i);
                if (line >= lines) multiply_tile(i, taken, j, line_of_a(a_line++, height, extra), a_columns_);
                else if (transposed_) multiply_tile(i, taken, j, next + line * pitch, b_lines_);
                else multiply_tile(i, taken, j, next + line * pitch + kLine - 1, b_rows_);
            }
        }
    }

    void multiply_later(Size height, Size extra) {
        for (Size i = 0, line = 0, taken; i < height; i += taken, ++line) {
            taken = tile_height(height - i);
            for (Size j = 0, ahead = i + taken; j < width_; j += kPanel<T>, ++ahead) {
                if (!packs_a_ && ahead < smaller(i + taken + kTileRows, height + extra))
                    fetch_row(left_ + a_rows_[ahead], a_columns_, tile_.depth);
                multiply_tile(i, taken, j, j ? nullptr : line_of_a(line, height, extra), a_columns_);
            }
        }
    }

    void multiply_block() {
        for (Size row = rows_.first; row < rows_.last; row += kBlockRows) {
            const Size height = smaller(kBlockRows, rows_.last - row);
            const Size extra = smaller(packs_a_ ? kBlockRows : kTileRows, rows_.last - row - height);
            list_offsets(a_.rows, row, height + extra, a_rows_);
            list_offsets(out_.rows, row, height, out_rows_);
            if (packs_a_) pack_rows<T, kTileRows>(packed_a_, left_, a_columns_, tile_.depth, a_rows_, height);
            packs_b_ && row == rows_.first ? multiply_first(height, extra) : multiply_later(height, extra);
        }
    }

    // Lists the offsets of the block that begins at depth `k`.
    void enter(Size column, Size k) {
        tile_.depth = smaller(stride_, depth_ - k);
        tile_.add = k || adds_;
        list_offsets(a_.columns, k, tile_.depth, a_columns_);
        between_ = packs_b_ ? tile_.depth * kPanel<T> : b_.columns.axes->stride;
        panels_ = packs_b_ ? packed_b_ : right_ + column / kPanel<T> * between_ + k * kPanel<T>;
        if (!packs_b_) return;
        list_offsets(b_.rows, k, tile_.depth, b_rows_);
        transposed_ = inner_stride(b_.columns) != 1 && is_run(b_rows_, tile_.depth);
        // There are as many cache lines in kLine columns as there are steps in the depth.
        for (Size i = 0, pitch = inner_stride(b_.columns); transposed_ && i < tile_.depth; ++i)
            b_lines_[i] = b_rows_[0] + (i & (kLine - 1)) * pitch + (i | (kLine - 1));
    }

  public:
    Blocks(const Step& step, const Part& part, Range rows, Range columns)
        : a_(step.operands[0]), b_(step.operands[1]), out_(step.operands[2]), part_(part), rows_(rows),
          columns_(columns), adds_(step.kind == kProductAdd) {
        for (Size i = 0; i < kTileRows; ++i) packed_rows_[i] = i;
        for (Size k = 0; packs_a_ && k < stride_; ++k) packed_columns_[k] = k * kTileRows;
        tile_.a_columns = packs_a_ ? packed_columns_ : a_columns_;
    }

    void multiply_matrix(Size matrix) {
        left_ = origin(a_, matrix), right_ = origin(b_, matrix);
        T* const result = origin(out_, matrix);
        if (out_.rows.size == 1) {
            const thin::Problem<T> row = {left_, right_, result, b_.rows, b_.columns, adds_};
            if (thin::multiply(row, a_.columns, out_.columns, columns_)) return;
        } else if (out_.columns.size == 1) {
            const thin::Problem<T> column = {right_, left_, result, a_.columns, a_.rows, adds_};
            if (thin::multiply(column, b_.rows, out_.rows, rows_)) return;
        }
        for (Size column = columns_.first; column < columns_.last; column += breadth_) {
            width_ = smaller(breadth_, columns_.last - column), result_ = result + column;
            if (packs_b_) list_offsets(b_.columns, column, width_, b_columns_);
            for (Size k = 0; k < depth_; k += stride_) {
                enter(column, k);
                const bool deeper = k + stride_ < depth_, wider = column + breadth_ < columns_.last;
                const Size next_k = deeper ? k + stride_ : 0;
                const Size next_column = deeper ? column : wider ? column + breadth_ : columns_.first;
                const Size next = deeper || wider ? matrix : smaller(matrix + 1, out_.stack.size - 1);
                if (packs_a_)
                    next_a_ = origin(a_, next) + (offset_of(a_.rows, rows_.first) +
                                                  offset_of(a_.columns, next_k) - a_columns_[0]);
                if (packs_b_)
                    next_b_ = origin(b_, next) + (offset_of(b_.columns, next_column) +
                                                  offset_of(b_.rows, next_k) - b_rows_[0]);
                multiply_block();
            }
        }
    }
};

inline Size common_divisor(Size a, Size b) { return b ? common_divisor(b, a % b) : a; }

// The parts form a grid over the stack, the rows and the columns, with cells that read least.
template <class T>
void run(const Step& step, const Part& part) {
    const Operand& out = step.operands[2];
    const Size count = out.stack.size, m = out.rows.size, n = out.columns.size;
    const Size layers = count >= 2 * part.count ? part.count : common_divisor(count, part.count);
    const Size cells = part.count / layers, cell = part.index % cells;
    // With little to pack, each thread keeps to the rows that it has in the maps before and after.
    const Operand& b = step.operands[1];
    const bool widens = m >= 128 * cells && 4 * b.rows.size <= n;
    const bool by_rows = (widens || (is_packed<T>(b) && m >= 8 * cells)) &&
                         b.rows.size * n <= kBlockDepth * kBlockColumns<T>;
    // A part packs its columns of `b`. Its rows of `a` cost less, unless they are packed too. The
    // next step will most likely go by rows, so results that are split otherwise change cores.
    const double row_cost = is_transposed(step.operands[0]) ? 1.5 : 0.4;
    const auto traffic = [&](Size across) {
        const double read = b.rows.size * (row_cost * m * across / cells + double(n) / across);
        return across == 1 ? read : read + double(m) * n / cells;
    };
    Size across = 1;
    for (Size tried = 2; !by_rows && tried <= smaller(cells, ceiling(n, kPanel<T>)); ++tried)
        if (cells % tried == 0 && traffic(tried) < traffic(across)) across = tried;
    const Range matrices = share(count, 1, part.index / cells, layers);
    const Range rows = share(m, by_rows ? 1 : kTileRows, cell / across, cells / across);
    const Range columns = share(n, kPanel<T>, cell % across, across);
    if (rows.first == rows.last || columns.first == columns.last) return;
    Blocks<T> blocks(step, part, rows, columns);
    for (Size matrix = matrices.first; matrix < matrices.last; ++matrix) blocks.multiply_matrix(matrix);
}

}  // namespace product
}  // namespace
}  // namespace glovebox
