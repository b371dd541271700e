// Gather and scatter-add at secret ids, by a scan or by sorting the ids.
//
// Sorted ids name rows in the table's own order, so a butterfly can route between the two. A gather
// packs the rows that are named, spreads each to the end of its run of equal ids, copies it along
// the run, and sorts the rows back into the ids' order. A scatter takes the same steps backwards,
// and adds along each run. The table passes through in blocks, once for each batch of ids, and a
// batch is as long as the table if there are that many. So n ids and m rows take about
// (n log k + m) log k swaps, where k is the smaller of n and m.
#pragma once

#include "scan.h"
#include "sort.h"

namespace glovebox {
namespace {
namespace oblivious {

struct LookupShape {
    // The rows of a batch and of a block, and the words of a strip.
    Size block, strip;
    bool scans;
    double cost;

    LookupShape(Size rows, Size ids, Size words) : block(block_for(smaller(rows, ids))) {
        strip = smaller(words, block <= kStepRows / 2 ? Strip::kMost : Strip::kMost / 2);
        // In nanoseconds with 8 lanes. The choice must not follow the processor or the parts.
        const double levels = __builtin_ctzll(block), batches = ceiling(ids, block);
        const double swaps = ids * (levels * (levels + 3) / 4 + 20) + batches * rows * (levels / 2 + 8);
        const double sorting = 0.07 * swaps * (words + 5),
                     scanning = 0.04 * ids * (rows + 24.0) * (words + 1);
        scans = rows <= kStepRows && scanning < sorting;
        cost = scans ? scanning : sorting;
    }

    static Size block_for(Size ids) { return larger(32, power_above(ids)); }
};

inline Size lookup_bytes(Size rows, Size ids, Size words) {
    const LookupShape shape(rows, ids, words);
    return round_up(shape.scans ? 4 * rows * shape.strip : 4 * shape.block * (2 * shape.strip + 9), 64);
}

// Parts divide the columns in units of this many words. Those of a gather may divide the ids.
constexpr Size kPartWords = 16;

inline Size lookup_parts(Size rows, Size ids, Size words, bool adds) {
    return larger(ceiling(words, kPartWords),
                  adds ? 1 : ids / larger(kScanned, LookupShape::block_for(rows)));
}

inline double lookup_cost(Size rows, Size ids, Size words) {
    return LookupShape(rows, ids, words).cost;
}

// An element from one lane of its planes, as an integer of its width, and back.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;

template <class T>
ALWAYS_INLINE Bits<T> get_lane(const Words* planes, Size lane) {
    const Bits<T> low = std::uint32_t(planes[0][lane]);
    if constexpr (sizeof(T) == 8) return low | Bits<T>(planes[1][lane]) << 32;
    else return low;
}

template <class T>
ALWAYS_INLINE void set_lane(Words* planes, Size lane, Bits<T> x) {
    planes[0][lane] = Word(x);
    if constexpr (sizeof(T) == 8) planes[1][lane] = Word(x >> 32);
}

// The sum of the elements that have these bits: one of each, or a vector of them.
template <class T, class X>
ALWAYS_INLINE X add_bits(X a, X b) {
    if constexpr (sizeof(T) == 1) {
        return a | b;
    } else {
        using As = std::conditional_t<std::is_same_v<X, Words>, Vector<T>, T>;
        return bits_as<X>(bits_as<As>(a) + bits_as<As>(b));
    }
}

// One batch of ids. Plane 0 of a record that is routed has kSign set in the rows that count.
class Batch {
  public:
    Batch(const Lookup& lookup, Range ids, Size strip, char* workspace, Team team)
        : lookup_(lookup), first_(ids.first), end_(ids.last), team_(team),
          size_(LookupShape::block_for(end_ - first_)), count_(size_ / kWords),
          used_(ceiling(end_ - first_, kWords)) {
        Words* next = (Words*)workspace;
        const auto take = [&](Size planes) { return (next += planes * count_) - planes * count_; };
        work_ = take(strip + 2), block_ = take(strip + 1);
        ids_ = take(1), order_ = take(1), ends_ = take(1), moves_ = take(1), wanted_ = take(1),
        keys_ = take(1);
        for (Size at = 0; at < count_; ++at) ids_[at] = splat(kLargest);
        read_ids(lookup, first_, end_ - first_, (Word*)ids_);
    }

    // Must come before `gather`, and serves all its strips.
    void sort_ids() {
        const Records records = {work_, count_, 2};
        sort_with_ids(records);
        for (Size at = 0; at < used_; ++at) order_[at] = records[at][1];
        pack_runs(records);
        for (Size at = 0; at < count_; ++at) moves_[at] = records[at][0];
    }

    void gather(Size first, Size words) {
        const Strip from(lookup_.table, first, words), to(lookup_.rows, first, words);
        const Records work = {work_, count_, words + 1}, block = {block_, count_, words + 1};
        __builtin_memset((void*)work_, 0, count_ * work.planes * sizeof(Words));
        for (Size top = 0; top < height(); top += size_) {
            for (Size at = 0; at < count_; ++at) keys_[at] = moves_to_block(at, top);
            route<false>({keys_, count_, 1}, team_);
            for (Size at = 0; at < count_; ++at) {
                const RecordRows rows(lookup_.table.rows, top + at * kWords, height());
                block[at][0] = keys_[at];
                from.read(block[at] + 1, rows.offsets, rows.count);
            }
            route<true>(block, team_);
            for (Size at = 0; at < used_; ++at) {
                const Words arrived = block[at][0] >> 31;
                for (Size plane = 1; plane <= words; ++plane)
                    work[at][plane] |= block[at][plane] & arrived;
            }
        }
        for (Size at = 0; at < count_; ++at) work[at][0] = moves_[at];
        route<false>(work, team_);
        copy_along_runs(work, words);
        for (Size at = 0; at < used_; ++at) work[at][0] = order_[at];
        sort_records<1>({work_, used_, work.planes}, true, team_);
        for (Size at = 0; at < used_; ++at) {
            const RecordRows rows(lookup_.rows.rows, first_ + at * kWords, end_);
            to.write(work[at] + 1, rows.offsets, rows.count);
        }
    }

    template <class T>
    void scatter_add(Size first, Size words) {
        const Strip from(lookup_.rows, first, words), to(lookup_.table, first, words);
        const Records work = {work_, count_, words + 2}, block = {block_, count_, words + 1};
        for (Size at = 0; at < count_; ++at) {
            const RecordRows rows(lookup_.rows.rows, first_ + at * kWords, end_);
            from.read(work[at] + 2, rows.offsets, rows.count);
        }
        sort_with_ids(work);
        add_along_runs<T>(work, words);
        pack_runs(work);
        for (Size top = 0; top < height(); top += size_) {
            for (Size at = 0; at < count_; ++at) {
                block[at][0] = moves_to_block(at, top);
                for (Size word = 0; word < words; ++word) block[at][1 + word] = work[at][2 + word];
            }
            route<false>(block, team_);
            for (Size at = 0; at < count_ && top + at * kWords < height(); ++at)
                add_to_table<T>(to, block[at], top + at * kWords);
        }
    }

  private:
    Size height() const { return lookup_.table.rows.size; }

    // Leaves the sorted ids in plane 0 and their first positions in plane 1, and marks the last of
    // each run in `ends_`.
    void sort_with_ids(Records records) {
        for (Size at = 0; at < count_; ++at)
            records[at][0] = ids_[at], records[at][1] = lane_numbers<Word>(at * kWords);
        sort_records<2>({records.data, used_, records.planes}, true, team_);
        for (Size at = 0; at < count_; ++at) keys_[at] = records[at][0];
        for (Size at = 0; at < count_ - 1; ++at) ends_[at] = keys_[at] != load((Word*)(keys_ + at) + 1);
        Word last[kWords + 1];
        store(last, keys_[count_ - 1]), last[kWords] = -1;
        ends_[count_ - 1] = load(last) != load(last + 1);
    }

    // Routes the end of each run of an id in range to the front. Lists those ids in `wanted_`.
    void pack_runs(Records records) {
        Word rank = 0;
        for (Size at = 0; at < count_; ++at) {
            const Words ids = records[at][0], counts = ends_[at] & (ids < Word(height()));
            Words ranks = {};
            UNROLL for (Size i = 0; i < kWords; ++i) ranks[i] = rank, rank -= opaque(counts[i]);
            records[at][0] = counts & ((lane_numbers<Word>(at * kWords) ^ ranks) | kSign);
            records[at][1] = ids;
        }
        route<true>(records, team_);
        for (Size at = 0; at < count_; ++at) wanted_[at] = records[at][1] | ~(records[at][0] >> 31);
    }

    // The keys that route between a packed record and the table's block that starts at `top`.
    Words moves_to_block(Size at, Size top) const {
        const Word low = Word(size_ - 1);
        const Words inside = (wanted_[at] & ~low) == Word(top);
        return inside & (((wanted_[at] ^ lane_numbers<Word>(at * kWords)) & low) | kSign);
    }

    // From the end of each run. An end that no row has reached holds zeros.
    void copy_along_runs(Records work, Size words) const {
        Size word = 0;
        for (; word + kWords <= words; word += kWords) {
            Words row = {}, square[kWords];
            for (Size at = used_; at--;) {
                Words* planes = work[at] + 1 + word;
                UNROLL for (Size i = 0; i < kWords; ++i) square[i] = planes[i];
                transpose<Word>(square);
                UNROLL for (Size i = kWords - 1; i >= 0; --i)
                    square[i] = row = blend(splat(ends_[at][i]), square[i], row);
                transpose<Word>(square);
                UNROLL for (Size i = 0; i < kWords; ++i) planes[i] = square[i];
            }
        }
        for (; word < words; ++word) {
            Word x = 0;
            for (Size at = used_; at--;) {
                Words& plane = work[at][1 + word];
                UNROLL for (Size i = kWords - 1; i >= 0; --i)
                    plane[i] = x = blend<Word>(opaque(ends_[at][i]), plane[i], x);
            }
        }
    }

    // One term after another, so that a sum's rounding does not depend on where its run lies.
    template <class T>
    void add_along_runs(Records work, Size words) const {
        Size word = 0;
        for (; word + kWords <= words; word += kWords) {
            Words sum = {}, starts = ~sum, square[kWords];
            for (Size at = 0; at < used_; ++at) {
                Words* planes = work[at] + 2 + word;
                UNROLL for (Size i = 0; i < kWords; ++i) square[i] = planes[i];
                transpose<Word>(square);
                UNROLL for (Size i = 0; i < kWords; ++i) {
                    square[i] = sum = blend(starts, square[i], add_bits<T>(sum, square[i]));
                    starts = splat(ends_[at][i]);
                }
                transpose<Word>(square);
                UNROLL for (Size i = 0; i < kWords; ++i) planes[i] = square[i];
            }
        }
        for (; word < words; word += sizeof(Bits<T>) / 4) {
            Bits<T> sum = 0, starts = ~sum;
            for (Size at = 0; at < used_; ++at)
                for (Size i = 0; i < kWords; ++i) {
                    const Bits<T> x = get_lane<T>(work[at] + 2 + word, i);
                    sum = blend(opaque(starts), x, add_bits<T>(sum, x));
                    set_lane<T>(work[at] + 2 + word, i, sum);
                    starts = Bits<T>(ends_[at][i]);
                }
        }
    }

    template <class T>
    ALWAYS_INLINE void add_to_table(const Strip& to, const Words* record, Size top) const {
        const Size rows = smaller(kWords, height() - top), stride = lookup_.table.columns.size;
        const Words arrived = record[0] >> 31;
        Size word = 0;
        for (; word < to.whole; word += kWords) {
            Words square[kWords];
            UNROLL for (Size i = 0; i < kWords; ++i) square[i] = record[1 + word + i];
            transpose<Word>(square);
            char* at = to.at(top * stride, word);
            UNROLL for (Size i = 0; i < kWords; ++i) {
                if (i >= rows) break;
                char* row = at + i * stride * Size(sizeof(T));
                const Words old = read_at<Words>(row);
                write_at(row, blend(splat(arrived[i]), add_bits<T>(old, square[i]), old));
            }
        }
        using Stored = std::conditional_t<sizeof(T) == 1, std::uint8_t, Bits<T>>;
        for (; word < to.words; word += sizeof(Bits<T>) / 4)
            for (Size i = 0; i < rows; ++i) {
                char* at = to.at((top + i) * stride, word);
                const Bits<T> old = read_at<Stored>(at),
                              sum = add_bits<T>(old, get_lane<T>(record + 1 + word, i));
                write_at(at, Stored(blend(opaque(Bits<T>(arrived[i])), sum, old)));
            }
    }

    const Lookup& lookup_;
    const Size first_, end_;
    const Team team_;
    // The rows of a block, its records, and the records that hold ids.
    const Size size_, count_, used_;
    Words *work_, *block_, *ids_, *order_, *ends_, *moves_, *wanted_, *keys_;
};

inline Size row_words(const Lookup& lookup) {
    return lookup.table.columns.size * words_of(lookup.table.element);
}

template <class Visit>
ALWAYS_INLINE void each_piece(Range range, Size most, Visit visit) {
    for (Size first = range.first; first < range.last; first += most)
        visit(first, smaller(most, range.last - first));
}

inline void gather(const Lookup& lookup, Size index, Size count, char* workspace, Team team) {
    const Size total = lookup.ids.rows.size, width = row_words(lookup);
    const LookupShape shape(lookup.table.rows.size, total, width);
    const bool by_ids = count > ceiling(width, kPartWords) || total >= 4 * count * shape.block;
    const Range ids = by_ids ? share(total, shape.block, index, count) : Range{0, total};
    const Range columns = by_ids ? Range{0, width} : share(width, kPartWords, index, count);
    if (shape.scans) {
        return each_piece(columns, shape.strip, [&](Size first, Size words) {
            gather_by_scan(lookup, ids, first, words, (Word*)workspace);
        });
    }
    each_piece(ids, shape.block, [&](Size top, Size size) {
        Batch batch(lookup, {top, top + size}, shape.strip, workspace, team);
        batch.sort_ids();
        each_piece(columns, shape.strip, [&](Size first, Size words) { batch.gather(first, words); });
    });
}

inline void scatter_add(const Lookup& lookup, Size index, Size count, char* workspace, Team team) {
    const Size total = lookup.ids.rows.size, width = row_words(lookup);
    const LookupShape shape(lookup.table.rows.size, total, width);
    with_addend(lookup.table.element, [&](auto zero) {
        using T = decltype(zero);
        each_piece(share(width, kPartWords, index, count), shape.strip, [&](Size first, Size words) {
            if (shape.scans) return scatter_by_scan<T>(lookup, first, words);
            each_piece({0, total}, shape.block, [&](Size top, Size size) {
                Batch(lookup, {top, top + size}, shape.strip, workspace, team)
                    .scatter_add<T>(first, words);
            });
        });
    });
}

static_assert(4 * kStepRows * (Strip::kMost + 9) <= kScratchBytes &&
              4 * kStepRows * Strip::kMost <= kScratchBytes);

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
