// Moves some columns of a tensor between its rows and the planes of records.
#pragma once

#include "masks.h"

namespace glovebox {
namespace {
namespace oblivious {

// Up to kMost consecutive words of every row. It begins and ends with a whole element.
struct Strip {
    static constexpr Size kMost = 32;

    char* data;
    Size width, words;
    // The words before this one lie in whole vectors, which are transposed.
    Size whole;
    // In bytes, from the start of a row.
    Size offsets[kMost];

    Strip(const Tensor& x, Size first, Size words)
        : data(x.data), width(bytes_of(x.element)), words(words) {
        const Size each = words_of(x.element);
        Size columns[kMost];
        list_offsets(x.columns, first / each, words / each, columns);
        for (Size word = 0; word < words; ++word)
            offsets[word] = columns[word >> (each - 1)] * width + (word & (each - 1)) * 4;
        whole = width > 1 && is_dense(x.columns) ? words / kWords * kWords : 0;
    }

    char* at(Size row, Size word) const { return data + (row * width + offsets[word]); }

    // `rows` has the offsets of `count` rows from `shift`. The other lanes get zeros.
    ALWAYS_INLINE void read(Words* planes, const Size* rows, Size count, Size shift = 0) const {
        Size word = 0;
        for (; count == kWords && word < whole; word += kWords) {
            Words square[kWords];
            UNROLL for (Size i = 0; i < kWords; ++i) square[i] =
                read_at<Words>(at(shift + rows[i], word));
            transpose<Word>(square);
            UNROLL for (Size i = 0; i < kWords; ++i) planes[word + i] = square[i];
        }
        for (; word < words; ++word) {
            const char* from = at(shift, word);
            Words plane = {};
            if (width == 1) {
                for (Size i = 0; i < count; ++i) plane[i] = std::uint8_t(from[rows[i]]);
            } else if (count == kWords) {
                UNROLL for (Size i = 0; i < kWords; ++i) plane[i] =
                    read_at<Word>(from + rows[i] * width);
            } else {
                for (Size i = 0; i < count; ++i) plane[i] = read_at<Word>(from + rows[i] * width);
            }
            planes[word] = plane;
        }
    }

    ALWAYS_INLINE void write(const Words* planes, const Size* rows, Size count, Size shift = 0) const {
        Size word = 0;
        for (; count == kWords && word < whole; word += kWords) {
            Words square[kWords];
            UNROLL for (Size i = 0; i < kWords; ++i) square[i] = planes[word + i];
            transpose<Word>(square);
            UNROLL for (Size i = 0; i < kWords; ++i) write_at(at(shift + rows[i], word), square[i]);
        }
        for (const Size size = width; word < words; ++word) {
            char* to = at(shift, word);
            if (size == 1) for (Size i = 0; i < count; ++i) to[rows[i]] = char(planes[word][i]);
            else for (Size i = 0; i < count; ++i) write_at<Word>(to + rows[i] * size, planes[word][i]);
        }
    }
};

// The offsets of the rows in one record.
struct RecordRows {
    Size offsets[kWords], count;

    // Rows from `first` on, and before `end`.
    ALWAYS_INLINE RecordRows(const Walk& walk, Size first, Size end)
        : count(larger(0, smaller(kWords, end - first))) {
        if (walk.rank == 1) {
            const Size stride = walk.axes->stride;
            UNROLL for (Size i = 0; i < kWords; ++i) offsets[i] = (first + i) * stride;
        } else if (count) {
            list_offsets(walk, first, count, offsets);
        }
    }
};

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
