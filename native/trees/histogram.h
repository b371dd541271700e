// Histograms of rows by node, column and bin.
//
// Rows are taken in pieces. Empty rows pad each node of a piece to whole blocks, and a network brings
// each node's rows together. Then a block is of one node, so its histogram is summed once, and added
// to every node's under a mask.
#pragma once

#include "binning.h"
#include "grouping.h"

namespace glovebox {
namespace {
namespace trees {

// One pass over the rows takes at most so many nodes, and so many words of each row.
constexpr Size kPassNodes = 32, kPassWords = 8;
// So many rows have their subsets' sums in the first-level cache at once.
constexpr Size kTile = 512;

// How a piece is laid out. Its `slots` hold rows and padding. All sizes are powers of two.
struct Layout {
    Size nodes, slots, block;

    // For the next piece, if so many rows are left.
    Layout(Size nodes, Size rows) : nodes(nodes), slots(nodes <= 8 ? 8192 : 16384) {
        while (slots > kTile && rows < capacity(slots / 2)) slots /= 2;
        block = block_for(slots);
    }

    Size rows() const { return capacity(slots); }
    Size vectors() const { return slots / kWords; }
    int key_bits() const { return nodes == 1 ? 0 : 64 - __builtin_clzll(nodes - 1); }

  private:
    Size capacity(Size size) const { return size - (nodes - 1) * block_for(size); }

    // Long blocks need more padding, and short ones more masked additions.
    Size block_for(Size size) const {
        Size length = kSlice;
        while (length < 256 && 16 * length * nodes <= size) length *= 2;
        return length;
    }
};

// The nodes and the columns of one pass over the rows.
struct Pass {
    Size first_node, nodes, first_column, columns;
    // The vectors of bins that a column has room for.
    Size width;

    Pass(const HistogramShape& shape, Size node, Size column)
        : first_node(node), nodes(smaller(kPassNodes, shape.nodes - node)), first_column(column),
          columns(smaller(4 * kPassWords, shape.columns - column)), width(ceiling(shape.widest, kWords)) {}

    // Of a partial result, which is [columns, nodes, width].
    Size sums() const { return columns * nodes * width; }
};

class Piece {
  public:
    Piece(const Histogram& job, const Pass& pass, const Layout& layout, Words* memory)
        : job_(job), pass_(pass), layout_(layout), vectors_(layout.vectors()), pitch_(pitch(layout)),
          words_(ceiling(pass.columns, 4)), memory_(memory) {}

    static Size bytes(const Layout& layout) {
        const Size planes = kBinned + kPassWords + Grouping::planes_for(layout.key_bits());
        return planes * pitch(layout) * VECTOR_BYTES;
    }

    // Adds the rows from `first`, as many as the layout holds.
    void add(Size first, Sums* partial) const {
        const Size rows = smaller(layout_.rows(), job_.shape.rows - first);
        read_terms(some_rows(job_.node, first, rows), some_rows(job_.terms, first, rows));
        read_planes(some_rows(job_.binned, first, rows), pass_.first_column / 4, words_, vectors_, pitch_,
                    plane(kBinned));
        pad(rows);
        arrange();
        for (Size tile = 0; tile < layout_.slots; tile += kTile)
            add_tile(tile, first + rows + tile, partial);
    }

  private:
    // The planes, which the network's switches follow. Once they are grouped, the terms and the words
    // are listed by place, each in the plane before its own.
    static constexpr Size kKeys = 0, kTerms = 2, kBinned = 4;

    // Planes that were a power of two apart would compete for the same sets of the cache.
    static Size pitch(const Layout& layout) { return layout.vectors() + 1; }
    Words* plane(Size index) const { return memory_ + index * pitch_; }
    const Word* listed(Size index) const { return reinterpret_cast<const Word*>(plane(index - 1)); }

    // A row that is in none of the nodes becomes an empty row of the first.
    void read_terms(const Strided<Word>& nodes, const Strided<float>& terms) const {
        const bool dense = terms.row_stride == 2 && terms.column_stride == 1;
        for (Size v = 0; v < vectors_; ++v) {
            const Size row = v * kWords;
            Bits node = {};
            Sums own = {};
            if (row < nodes.rows) node = Bits(read_column(nodes, row, 0)) - std::uint32_t(pass_.first_node);
            if (dense && row + kWords <= terms.rows)
                own = unzipped(terms.data + 2 * row, std::make_integer_sequence<int, kWords>());
            else if (row < terms.rows) own = {read_column(terms, row, 0), read_column(terms, row, 1)};
            const Words inside = node < std::uint32_t(pass_.nodes);
            plane(kKeys)[v] = Words(node) & inside;
            plane(kTerms)[v] = Words(own.first) & inside;
            plane(kTerms + 1)[v] = Words(own.second) & inside;
        }
    }

    template <int... Lane>
    static ALWAYS_INLINE Sums unzipped(const float* pairs, std::integer_sequence<int, Lane...>) {
        using T = float;
        const Floats a = load(pairs), b = load(pairs + kWords);
        return {SHUFFLE(a, b, (2 * Lane)...), SHUFFLE(a, b, (2 * Lane + 1)...)};
    }

    // The slots after the rows have key 0. This gives each other node as many as fill its last block.
    void pad(Size rows) const {
        Words* keys = plane(kKeys);
        const Size full = ceiling(rows, kWords);
        Word start = Word(full * kWords);
        for (Word node = 1; node < pass_.nodes; ++node) {
            Words minus_count = {};
            for (Size v = 0; v < full; ++v) minus_count += keys[v] == node;
            const Word end = start + (lane_sum<Word>(minus_count) & Word(layout_.block - 1));
            Words slots = lane_numbers<float>(full * kWords);
            for (Size v = full; v < full + node * layout_.block / kWords; ++v, slots += Word(kWords))
                keys[v] |= (slots >= start) & (slots < end) & node;
            start = end;
        }
    }

    // Groups the rows by node. Each slice of a word's list then has the bits of its four columns.
    void arrange() const {
        const Grouping grouping(vectors_, layout_.key_bits(), plane(kBinned + kPassWords));
        grouping.set(plane(kKeys));
        for (Size index = kTerms; index < kBinned + words_; ++index) {
            Words* own = plane(index);
            grouping.move(own);
            if (index >= kBinned)
                for (Size v = 0; v < vectors_; v += kSlice) transpose_bits(own + v);
            list_by_place(own, vectors_, plane(index - 1));
        }
    }

    // Meanwhile it prefetches as many rows of the next piece, from `ahead`.
    void add_tile(Size first, Size ahead, Sums* partial) const {
        Sums subsets[kTile / kSlice * kGroups];
        sum_subsets(listed(kTerms) + first, listed(kTerms + 1) + first, kTile / kSlice, subsets);
        Words nodes[kTile / kSlice];
        for (Size block = 0; block < kTile / layout_.block; ++block) {
            const Size place = first + block * layout_.block;
            nodes[block] = splat(plane(kKeys)[place % vectors_][place / vectors_]);
        }
        for (Size column = 0; column < pass_.columns; ++column) {
            const Size share = kTile / (4 * words_);
            prefetch_rows(job_.binned, ahead + column * share, share);
            prefetch_rows(job_.node, ahead + column * share, share);
            prefetch_rows(job_.terms, ahead + column * share, share);
            const Word* bits = listed(kBinned + column / 4) + first + 8 * (column % 4);
            const Size width = ceiling(job_.bins[pass_.first_column + column], kWords);
            for (Size v = 0; v < width; v += kSlab) {
                Sums* to = partial + column * pass_.nodes * pass_.width + v;
                switch (width - v) {
                    case 1: add_slab<1>(bits, subsets, nodes, v * kWords, to); break;
                    case 2: add_slab<2>(bits, subsets, nodes, v * kWords, to); break;
                    case 3: add_slab<3>(bits, subsets, nodes, v * kWords, to); break;
                    default: add_slab<kSlab>(bits, subsets, nodes, v * kWords, to);
                }
            }
        }
    }

    // Adds some bins of one column, for each block of a tile.
    template <int Count>
    void add_slab(const Word* bits, const Sums* subsets, const Words* nodes, Size first_bin, Sums* to) const {
        const Size slices = layout_.block / kSlice, blocks = kTile / layout_.block;
        const Size count = pass_.nodes, width = pass_.width;
        Sums totals[kTile / kSlice][Count];
        for (Size block = 0; block < blocks; ++block)
            sum_bins<Count>(bits + block * slices * kSlice, subsets + block * slices * kGroups, slices,
                            first_bin, totals[block]);
        for (Word node = 0; node < count; ++node, to += width) {
            Sums sums[Count];
            UNROLL for (int v = 0; v < Count; ++v) sums[v] = to[v];
            for (Size block = 0; block < blocks; ++block) {
                const Words own = nodes[block] == node;
                UNROLL for (int v = 0; v < Count; ++v) {
                    sums[v].first = add_if(own, sums[v].first, totals[block][v].first);
                    sums[v].second = add_if(own, sums[v].second, totals[block][v].second);
                }
            }
            UNROLL for (int v = 0; v < Count; ++v) to[v] = sums[v];
        }
    }

    const Histogram& job_;
    const Pass& pass_;
    const Layout& layout_;
    const Size vectors_, pitch_, words_;
    Words* const memory_;
};

// A task is some pieces, which one thread sums in float32. Its size depends on the shapes alone.
struct Tasks {
    Size rows, count, piece_bytes, bytes;

    Tasks(const Pass& pass, Size all_rows) {
        const Layout layout(pass.nodes, all_rows);
        rows = layout.rows() * smaller(4, 1 + all_rows / (16 * layout.rows()));
        count = ceiling(all_rows, rows);
        piece_bytes = round_up(Piece::bytes(layout), 64);
        bytes = piece_bytes + round_up(pass.sums() * sizeof(Sums), 64);
    }
};

inline void run_task(const Histogram& job, const Pass& pass, Size first, Size last, Words* memory,
                     Sums* partial) {
    for (Size i = 0; i < pass.sums(); ++i) partial[i] = Sums{};
    while (first < last) {
        const Layout layout(pass.nodes, last - first);
        Piece(job, pass, layout, memory).add(first, partial);
        first += layout.rows();
    }
}

inline void add_column(const Histogram& job, const Pass& pass, Size column, const Sums* partial,
                       double* out) {
    const Size bins = job.bins[pass.first_column + column];
    for (Size node = 0; node < pass.nodes; ++node) {
        const Size place = (pass.first_node + node) * job.shape.columns + pass.first_column + column;
        double* to = out + place * job.shape.widest * 2;
        const Sums* from = partial + (column * pass.nodes + node) * pass.width;
        for (Size first = 0; first < bins; first += kWords, ++from, to += 2 * kWords) {
            const Sums sums = *from;
            const auto add = [&](Size count) LAMBDA_INLINE {
                for (Size bin = 0; bin < count; ++bin)
                    to[2 * bin] += sums.first[bin], to[2 * bin + 1] += sums.second[bin];
            };
            if (first + kWords <= bins) add(kWords);
            else add(bins - first);
        }
    }
}

// The threads do a task each, and then add the tasks' sums to `out` in the order of their rows.
inline void run_pass(const Histogram& job, const Pass& pass, double* out, char* workspace, Team team) {
    const Tasks tasks(pass, job.shape.rows);
    const auto partial = [&](Size slot) {
        return reinterpret_cast<Sums*>(workspace + slot * tasks.bytes + tasks.piece_bytes);
    };
    for (Size done = 0; done < tasks.count; done += team.threads) {
        const Size count = smaller(team.threads, tasks.count - done);
        in_parallel(team, count, [&](Size slot) {
            const Size first = (done + slot) * tasks.rows;
            run_task(job, pass, first, smaller(first + tasks.rows, job.shape.rows),
                     reinterpret_cast<Words*>(workspace + slot * tasks.bytes), partial(slot));
        });
        in_parallel(team, count, [&](Size part) {
            for (Size column = part; column < pass.columns; column += count)
                for (Size slot = 0; slot < count; ++slot) add_column(job, pass, column, partial(slot), out);
        });
    }
}

inline Size histogram_bytes(const HistogramShape& shape, int threads) {
    const auto bytes_from = [&](Size node) {
        const Tasks tasks(Pass(shape, node, 0), shape.rows);
        return smaller(threads, tasks.count) * tasks.bytes;
    };
    return larger(bytes_from(0), bytes_from((shape.nodes - 1) / kPassNodes * kPassNodes));
}

inline void histogram(const Histogram& job, double* out, char* workspace, Team team) {
    const HistogramShape& shape = job.shape;
    __builtin_memset(out, 0, shape.nodes * shape.columns * shape.widest * 2 * sizeof(double));
    for (Size node = 0; node < shape.nodes; node += kPassNodes)
        for (Size column = 0; column < shape.columns; column += 4 * kPassWords)
            run_pass(job, Pass(shape, node, column), out, workspace, team);
}

}  // namespace trees
}  // namespace
}  // namespace glovebox
