// Binned rows as planes. A plane has one word of every row, so a vector has it for several rows.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../oblivious/masks.h"
#include "trees.h"

namespace glovebox {
namespace {
namespace trees {

using oblivious::kWords;
using oblivious::larger;
using oblivious::Word;
using oblivious::Words;
using Bits = Vector<std::uint32_t>;
using Floats = Vector<float>;

constexpr int kLaneBits = __builtin_ctz(kWords);

constexpr Size ceiling(Size a, Size b) { return (a + b - 1) / b; }

ALWAYS_INLINE Words shifted_left(Words x, int count) { return Words(Bits(x) << count); }

// All ones in the lanes that have this bit.
ALWAYS_INLINE Words has_bit(Words x, int bit) { return shifted_left(x, 31 - bit) >> 31; }

ALWAYS_INLINE Words by_bit(Words x, int bit, Words if_set, Words if_clear) {
#if VECTOR_BYTES == 64 && defined(__AVX512F__)
    const __mmask16 mask = _mm512_test_epi32_mask(__m512i(x), _mm512_set1_epi32(1 << bit));
    return Words(_mm512_mask_blend_epi32(mask, __m512i(if_clear), __m512i(if_set)));
#else
    return shifted_left(x, 31 - bit) < 0 ? if_set : if_clear;
#endif
}

// Each lane gets the lane of `table` that the low bits of its index name.
ALWAYS_INLINE Words permuted(Words table, Words index) {
#if VECTOR_BYTES == 64 && defined(__AVX512F__)
    return Words(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(index), __m512i(table)));
#elif VECTOR_BYTES == 32 && defined(__AVX2__)
    return Words(_mm256_permutevar8x32_epi32(__m256i(table), __m256i(index)));
#else
    // The compiler's own shuffle would go through memory, at addresses that show the indices.
    Words found = {};
    UNROLL for (Word lane = 0; lane < kWords; ++lane)
        found |= ((index & Word(kWords - 1)) == lane) & table[lane];
    return found;
#endif
}

// One column of the rows from `first`. Lanes beyond the last row get zeros.
template <class T>
ALWAYS_INLINE Vector<T> read_column(const Strided<T>& x, Size first, Size column) {
    const T* from = x.data + first * x.row_stride + column * x.column_stride;
    if (x.row_stride == 1 && first + kWords <= x.rows) return load(from);
    T found[kWords] = {};
    for (Size row = 0; row < smaller(kWords, x.rows - first); ++row) found[row] = from[row * x.row_stride];
    return load(found);
}

template <class T>
Strided<T> some_rows(Strided<T> x, Size first, Size count) {
    x.data += first * x.row_stride, x.rows = smaller(count, x.rows - first);
    return x;
}

// Only narrow rows that lie end to end are worth it.
template <class T>
ALWAYS_INLINE void prefetch_rows(const Strided<T>& x, Size first, Size count) {
    if (x.row_stride == x.columns && x.columns <= 16 && first + count <= x.rows)
        prefetch(x.data, first * x.columns, count * x.columns);
}

// How many words of a row are transposed at once.
constexpr Size kTransposed = smaller(kWords, 8);

// Fills `vectors` vectors of the planes of `count` words from `first`, which start `pitch` apart.
inline void read_planes(const Strided<Word>& rows, Size first, Size count, Size vectors, Size pitch,
                        Words* planes) {
    // Where rows lie end to end, a whole vector can be read from any but the last few.
    const bool dense = rows.column_stride == 1 && rows.row_stride == rows.columns;
    const Size whole = dense ? larger(0, rows.rows - ceiling(kWords, rows.columns)) / kWords : 0;
    for (Size v = 0; v < smaller(whole, vectors); ++v)
        for (Size done = 0; done < count; done += kTransposed) {
            const Word* from = rows.data + v * kWords * rows.columns + first + done;
            Words square[kWords];
            UNROLL for (Size row = 0; row < kWords; ++row) square[row] = load(from + row * rows.columns);
            transpose<Word>(square);
            UNROLL for (Size word = 0; word < kTransposed; ++word)
                if (done + word < count) planes[(done + word) * pitch + v] = square[word];
        }
    for (Size word = 0; word < count; ++word)
        for (Size v = whole; v < vectors; ++v)
            planes[word * pitch + v] =
                v * kWords < rows.rows ? read_column(rows, v * kWords, first + word) : Words{};
}

}  // namespace trees
}  // namespace
}  // namespace glovebox
