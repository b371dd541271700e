// Lookups in a small table: every id is compared with the number of every row.
#pragma once

#include "strip.h"

namespace glovebox {
namespace {
namespace oblivious {

// Some ids as words. One that is out of range becomes the number of rows, which names none.
inline void read_ids(const Lookup& lookup, Size first, Size count, Word* to) {
    const Tensor& ids = lookup.ids;
    const std::int64_t rows = lookup.table.rows.size;
    const Size stride = inner_stride(ids.rows);
    runs(ids.rows, first, count, [&](Size offset, Size done, Size length) {
        for (Size i = 0; i < length; ++i, offset += stride) {
            const std::int64_t id = ids.element == Element::kInt32
                                        ? read_at<Word>(ids.data + 4 * offset)
                                        : read_at<std::int64_t>(ids.data + 8 * offset);
            const std::int64_t inside = opaque(std::int64_t((std::uint64_t(id) - rows) & ~id) >> 63);
            to[done + i] = Word(blend(inside, id, rows));
        }
    });
}

constexpr Size kScanned = 256;

// Each lane has an id. Ors `Planes` words of some rows into the lanes that name them.
template <int Planes>
ALWAYS_INLINE void pick_rows(Words* planes, const Word* table, Size stride, Size count, Words ids) {
    Words found[Planes];
    UNROLL for (int p = 0; p < Planes; ++p) found[p] = planes[p];
    for (Size row = 0; row < count; ++row, ids -= 1, table += stride) {
        const Words hit = ids == 0;
        UNROLL for (int p = 0; p < Planes; ++p) found[p] |= hit & table[p];
    }
    UNROLL for (int p = 0; p < Planes; ++p) planes[p] = found[p];
}

// `copy` has room for the strip of the whole table.
inline void gather_by_scan(const Lookup& lookup, Range ids, Size first, Size words, Word* copy) {
    const Strip from(lookup.table, first, words), to(lookup.rows, first, words);
    const Size count = lookup.table.rows.size;
    for (Size row = 0; row < count; ++row) {
        const Size offset = offset_of(lookup.table.rows, row);
        for (Size word = 0; word < words; ++word) {
            const char* at = from.at(offset, word);
            copy[row * words + word] = from.width == 1 ? std::uint8_t(*at) : read_at<Word>(at);
        }
    }
    for (Size top = ids.first; top < ids.last; top += kScanned) {
        Word own[kScanned] = {};
        const Size end = smaller(top + kScanned, ids.last);
        read_ids(lookup, top, end - top, own);
        for (Size at = top; at < end; at += kWords) {
            const Words wanted = load(own + (at - top));
            Words planes[Strip::kMost];
            for (Size word = 0; word < words; ++word) planes[word] = Words{};
            Size word = 0;
            for (; word + 8 <= words; word += 8)
                pick_rows<8>(planes + word, copy + word, words, count, wanted);
            for (; word < words; ++word) pick_rows<1>(planes + word, copy + word, words, count, wanted);
            const RecordRows rows(lookup.rows.rows, at, end);
            to.write(planes, rows.offsets, rows.count);
        }
    }
}

// Each lane has a row of the table, from `top` on, and adds `Columns` of the updates that name it.
// Any other update adds -0.0, and a row that none names keeps its bits.
template <class T, int Columns>
ALWAYS_INLINE void add_to_lanes(const Strip& table, const Strip& updates, Size word, Size stride,
                                Size top, Size rows, const Word* ids, const Size* offsets,
                                Size count) {
    using Lane = std::conditional_t<sizeof(T) == 1, std::uint32_t, T>;
    constexpr Size each = sizeof(Lane) / 4;
    const Words numbers = (lane_numbers<Word>(0) >> (each - 1)) + Word(top);
    const Words nothing = (Words)splat(Lane(-0.0));
    Vector<Lane> before[Columns] = {}, sums[Columns];
    UNROLL for (int c = 0; c < Columns; ++c) {
        for (Size i = 0; i < rows; ++i)
            before[c][i] = read_at<T>(table.at((top + i) * stride, word + c * each));
        sums[c] = before[c];
    }
    Words named = {};
    for (Size i = 0; i < count; ++i) {
        const Words hit = numbers == ids[i];
        named |= hit;
        UNROLL for (int c = 0; c < Columns; ++c) {
            const Words update =
                (Words)splat<Lane>(read_at<T>(updates.at(offsets[i], word + c * each)));
            sums[c] = plus<T>(sums[c], (Vector<Lane>)blend(hit, update, nothing));
        }
    }
    UNROLL for (int c = 0; c < Columns; ++c) {
        const Vector<Lane> after = (Vector<Lane>)blend(named, (Words)sums[c], (Words)before[c]);
        for (Size i = 0; i < rows; ++i)
            write_at(table.at((top + i) * stride, word + c * each), T(after[i]));
    }
}

template <class T>
void scatter_by_scan(const Lookup& lookup, Size first, Size words) {
    constexpr Size each = sizeof(T) == 8 ? 2 : 1, lanes = kWords / each;
    const Strip table(lookup.table, first, words), updates(lookup.rows, first, words);
    const Size height = lookup.table.rows.size, stride = lookup.table.columns.size;
    for (Size done = 0; done < lookup.ids.rows.size; done += kScanned) {
        Word ids[kScanned];
        Size offsets[kScanned];
        const Size count = smaller(kScanned, lookup.ids.rows.size - done);
        read_ids(lookup, done, count, ids);
        list_offsets(lookup.rows.rows, done, count, offsets);
        for (Size top = 0; top < height; top += lanes) {
            const Size rows = smaller(lanes, height - top);
            Size word = 0;
            for (; word + 4 * each <= words; word += 4 * each)
                add_to_lanes<T, 4>(table, updates, word, stride, top, rows, ids, offsets, count);
            for (; word < words; word += each)
                add_to_lanes<T, 1>(table, updates, word, stride, top, rows, ids, offsets, count);
        }
    }
}

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
