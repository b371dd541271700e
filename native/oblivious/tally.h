// Scatter-add of very many ids into a small, narrow table, as when rows are summed by category.
//
// Each lane keeps totals of its own, and ids are dealt to the lanes in turn, so no work crosses
// lanes. In a table of a few rows, every id is compared with every row. Otherwise a lane sorts a
// batch of ids as long as the table, adds along the runs, and routes each run's sum to its row.
// The ids are cut into pieces by their number alone, so the sums do not depend on the threads.
#pragma once

#include "scan.h"
#include "sort.h"

namespace glovebox {
namespace {
namespace oblivious {

struct TallyShape {
    static constexpr Size kPieceIds = 1 << 16, kMostPieces = 8, kMostColumns = 4, kMostScanned = 48;
    // A scan adds to this many rows at once.
    static constexpr Size kAbreast = 4;

    bool suits, scans;
    // Of a piece: the records in a batch and in its totals, and the planes of each.
    Size pieces, batch, totals, planes;

    TallyShape(Size rows, Size ids, Size columns, Element element)
        : suits(element != Element::kBool && ids >= kPieceIds && rows <= kStepRows &&
                columns <= kMostColumns),
          scans(rows <= kMostScanned), pieces(smaller(kMostPieces, 2 * (ids / kPieceIds))),
          batch(scans ? 128 : power_above(rows)), totals(round_up(rows, kAbreast)),
          planes(1 + columns) {}

    Size piece_vectors() const { return (batch + totals) * planes; }
};

inline Size tally_bytes(Size rows, Size ids, Size columns, Element element) {
    const TallyShape shape(rows, ids, columns, element);
    return shape.suits ? round_up(shape.pieces * shape.piece_vectors() * VECTOR_BYTES, 64) : 0;
}

// A lane is as wide as T, and plane 0 has the same key in each of a lane's words. In the totals,
// plane 0 marks the rows that an id has named. Updates are negated and then subtracted, since
// subtracting the zero bits of a masked lane changes nothing, not even -0.0.
template <class T>
class Tally {
  public:
    Tally(const Lookup& lookup, const TallyShape& shape, char* workspace, Size piece)
        : lookup_(lookup), shape_(shape), height_(lookup.table.rows.size),
          batch_{(Words*)workspace + piece * shape.piece_vectors(), shape.batch, shape.planes},
          totals_{batch_[shape.batch], shape.totals, shape.planes} {}

    void add(Range ids) const {
        for (Size row = 0; row < totals_.count; ++row) {
            totals_[row][0] = Words{};
            for (Size plane = 1; plane < shape_.planes; ++plane)
                totals_[row][plane] = (Words)splat(T(-0.0));
        }
        for (Size first = ids.first; first < ids.last; first += batch_.count * kLanes<T>) {
            for (Size at = 0; at < batch_.count; at += kScanned / kLanes<T>)
                read(at, first + at * kLanes<T>, ids.last);
            if (shape_.scans) scan();
            else sort_and_route();
        }
    }

    // A row that no id has named keeps its bits.
    void add_to_table() const {
        using Bits = Integer<T>;
        T* cell = (T*)lookup_.table.data;
        for (Size row = 0; row < height_; ++row) {
            Word named = 0;
            UNROLL for (Size i = 0; i < kWords; ++i) named |= totals_[row][0][i];
            for (Size plane = 1; plane < shape_.planes; ++plane, ++cell) {
                const Vector<T> lanes = (Vector<T>)totals_[row][plane];
                T sum = *cell;
                UNROLL for (Size i = 0; i < kLanes<T>; ++i) sum += lanes[i];
                const Bits bits = blend(opaque(Bits(named)), bits_as<Bits>(sum), bits_as<Bits>(*cell));
                *cell = bits_as<T>(bits);
            }
        }
    }

  private:
    static ALWAYS_INLINE Words minus(Words a, Words b) { return (Words)((Vector<T>)a - (Vector<T>)b); }

    // One id for each lane. Any that is out of range becomes the number of rows.
    ALWAYS_INLINE Words keys_of(const Word* ids) const {
        Words keys;
        if constexpr (sizeof(T) == 4) {
            keys = load(ids);
        } else {
            using Half = typename VectorOf<std::uint32_t, VECTOR_BYTES / 2>::Type;
            const Half narrow = read_at<Half>((const char*)ids);
            const auto wide = __builtin_convertvector(narrow, Vector<std::uint64_t>);
            keys = (Words)(wide | wide << 32);
        }
        return blend((keys >= 0) & (keys < Word(height_)), keys, splat(Word(height_)));
    }

    // Up to kScanned ids from `first` on, into the records from `at` on. Those past `end` name no row.
    void read(Size at, Size first, Size end) const {
        const Size count = larger(0, smaller(kScanned, end - first));
        const Size records = smaller(kScanned / kLanes<T>, batch_.count - at);
        Word own[kScanned];
        const Word* ids = own;
        if (count == kScanned && lookup_.ids.element == Element::kInt32) {
            ids = fetch(own, (const Word*)lookup_.ids.data, lookup_.ids.rows, first, count);
        } else {
            if (count) read_ids(lookup_, first, count, own);
            for (Size i = count; i < kScanned; ++i) own[i] = -1;
        }
        const Records batch = {batch_[at], records, batch_.planes};
        for (Size i = 0; i < records; ++i) batch[i][0] = keys_of(ids + i * kLanes<T>);
        for (Size plane = 1; plane < batch.planes; ++plane) {
            T buffer[kScanned];
            const T* column = (const T*)lookup_.rows.data + offset_of(lookup_.rows.columns, plane - 1);
            const T* updates = buffer;
            if (count == kScanned) {
                updates = fetch(buffer, column, lookup_.rows.rows, first, count);
            } else {
                for (Size i = 0; i < kScanned; ++i)
                    buffer[i] = i < count ? column[offset_of(lookup_.rows.rows, first + i)] : 0;
            }
            for (Size i = 0; i < records; ++i) batch[i][plane] = (Words)-load(updates + i * kLanes<T>);
        }
    }

    void scan() const {
        constexpr Size abreast = TallyShape::kAbreast;
        const Records batch = batch_;
        for (Size top = 0; top < totals_.count; top += abreast)
            for (Size plane = 1; plane < batch.planes; ++plane) {
                Words sums[abreast], named[abreast] = {};
                UNROLL for (Size i = 0; i < abreast; ++i) sums[i] = totals_[top + i][plane];
                for (Size at = 0; at < batch.count; ++at)
                    UNROLL for (Size i = 0; i < abreast; ++i) {
                        const Words hit = batch[at][0] == Word(top + i);
                        named[i] |= hit, sums[i] = minus(sums[i], batch[at][plane] & hit);
                    }
                UNROLL for (Size i = 0; i < abreast; ++i)
                    totals_[top + i][0] |= named[i], totals_[top + i][plane] = sums[i];
            }
    }

    // While a sum is routed, its key has kSign, then its id from kIdBit up, then its moves.
    void sort_and_route() const {
        constexpr int kIdBit = 16;
        static_assert(kStepRows * kWords <= 1 << kIdBit && kStepRows < 1 << (31 - kIdBit));
        const Records batch = batch_;
        // With its position in its key, a row's terms keep their order whatever the others hold.
        for (Size at = 0; at < batch.count; ++at) batch[at][0] = batch[at][0] << kIdBit | Word(at);
        sort_records<1>(batch, false, kAlone);
        Words rank = {}, continues = {};
        for (Size at = 0; at < batch.count; ++at) {
            const Words ids = batch[at][0] >> kIdBit;
            for (Size plane = 1; at && plane < batch.planes; ++plane) {
                const Words before = (Words)-(Vector<T>)batch[at - 1][plane];
                batch[at][plane] = minus(batch[at][plane], before & continues);
            }
            continues = at + 1 < batch.count ? ids == batch[at + 1][0] >> kIdBit : Words{};
            const Words counts = ~continues & (ids < Word(height_));
            batch[at][0] = counts & (kSign | ids << kIdBit | (rank ^ Word(at)) * Word(kWords));
            rank -= counts;
        }
        Network<Routing<true>>{batch, false}.butterfly(0, batch.count);
        for (Size at = 0; at < batch.count; ++at) {
            const Words key = batch[at][0], ids = (key & ~kSign) >> kIdBit;
            batch[at][0] = (key >> 31) & (kSign | (ids ^ Word(at)) * Word(kWords));
        }
        Network<Routing<false>>{batch, false}.butterfly(0, batch.count);
        for (Size row = 0; row < height_; ++row) {
            const Words arrived = batch[row][0] >> 31;
            totals_[row][0] |= arrived;
            for (Size plane = 1; plane < batch.planes; ++plane)
                totals_[row][plane] = minus(totals_[row][plane], batch[row][plane] & arrived);
        }
    }

    const Lookup& lookup_;
    const TallyShape& shape_;
    const Size height_;
    const Records batch_, totals_;
};

inline void tally(const Lookup& lookup, char* workspace, Team team) {
    const Size ids = lookup.ids.rows.size;
    const TallyShape shape(lookup.table.rows.size, ids, lookup.table.columns.size, lookup.table.element);
    with_addend(lookup.table.element, [&](auto zero) {
        using T = decltype(zero);
        if constexpr (sizeof(T) > 1) {
            in_parallel(team, shape.pieces, [&](Size piece) {
                const Range own = share(ids, shape.batch * kLanes<T>, piece, shape.pieces);
                Tally<T>(lookup, shape, workspace, piece).add(own);
            });
            for (Size piece = 0; piece < shape.pieces; ++piece)
                Tally<T>(lookup, shape, workspace, piece).add_to_table();
        }
    });
}

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
