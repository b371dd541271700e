// Moves rows down trees, a row in each lane. Every step reads all the nodes of its level.
#pragma once

#include "planes.h"

namespace glovebox {
namespace {
namespace trees {

// So many vectors of rows go down together, which hides each step's latency.
constexpr Size kAbreast = 4, kRowsAbreast = kAbreast * kWords;

// found = table[index], for indices below `size`, or 0 for negative ones. The table may be read up to `end`.
ALWAYS_INLINE void look_up(const Word* table, Size size, const Word* end, const Words* index, Words* found) {
    UNROLL for (Size v = 0; v < kAbreast; ++v) found[v] = Words{};
    for (Size first = 0; first < size; first += kWords) {
        const Word* from = table + first;
        const Words entries = end - from >= kWords ? load(from) : load_first(from, end - from);
        UNROLL for (Size v = 0; v < kAbreast; ++v)
            found[v] = index[v] > Word(first - 1) ? permuted(entries, index[v]) : found[v];
    }
}

// Bits `shift` and up, for shifts below 32.
ALWAYS_INLINE Words shifted_right(Words x, Words shift) {
#ifdef __AVX2__
    return x >> shift;
#else
    UNROLL for (int bit = 0; bit < 5; ++bit) x = by_bit(shift, bit, x >> (1 << bit), x);
    return x;
#endif
}

// Each row's bin in its own column.
ALWAYS_INLINE void read_bins(const Words* planes, Size words, const Words* column, Words* bin) {
    UNROLL for (Size v = 0; v < kAbreast; ++v) bin[v] = Words{};
    for (Size word = 0; word < words; ++word)
        UNROLL for (Size v = 0; v < kAbreast; ++v)
            bin[v] = column[v] >> 2 == Word(word) ? planes[word * kAbreast + v] : bin[v];
    UNROLL for (Size v = 0; v < kAbreast; ++v) bin[v] = shifted_right(bin[v], (column[v] & 3) * 8) & 255;
}

ALWAYS_INLINE void descend(const Forest& forest, Size tree, const Words* planes, Words* leaf) {
    const auto [rows, words, trees, depth, set_words] = forest.shape;
    const Size inner = (Size(1) << depth) - 1;
    Words place[kAbreast] = {};  // Within the level.
    for (Size width = 1; width <= inner; width *= 2) {
        const Size first = tree * inner + width - 1;
        Words column[kAbreast], bin[kAbreast], index[kAbreast], set[kAbreast];
        look_up(forest.columns + first, width, forest.columns + trees * inner, place, column);
        read_bins(planes, words, column, bin);
        UNROLL for (Size v = 0; v < kAbreast; ++v)
            index[v] = bin[v] < Word(32 * set_words) ? place[v] * Word(set_words) + (bin[v] >> 5) : -1;
        look_up(forest.sets + first * set_words, width * set_words,
                forest.sets + trees * inner * set_words, index, set);
        UNROLL for (Size v = 0; v < kAbreast; ++v)
            place[v] += place[v] + (shifted_right(set[v], bin[v] & 31) & 1);
    }
    look_up(forest.leaves + (tree << depth), inner + 1, forest.leaves + (trees << depth), place, leaf);
}

inline Size leaves_bytes(Size words, int threads) { return threads * words * kAbreast * VECTOR_BYTES; }

inline void find_leaves(const Forest& forest, Word* out, char* workspace, Team team) {
    const ForestShape& shape = forest.shape;
    const double cost = 0.5 * shape.rows * shape.trees * (shape.depth + 1);
    const Size parts = oblivious::threads_worth(cost, team.threads);
    const Size groups = ceiling(shape.rows, kRowsAbreast);
    in_parallel(team, parts, [&](Size part) {
        Words* planes = reinterpret_cast<Words*>(workspace) + part * shape.words * kAbreast;
        for (Size group = groups * part / parts; group < groups * (part + 1) / parts; ++group) {
            const Size first = group * kRowsAbreast, count = smaller(kRowsAbreast, shape.rows - first);
            const Strided<Word> rest = some_rows(forest.binned, first, shape.rows);
            read_planes(rest, 0, shape.words, kAbreast, kAbreast, planes);
            for (Size tree = 0; tree < shape.trees; ++tree) {
                Words leaf[kAbreast];
                descend(forest, tree, planes, leaf);
                Word* to = out + first * shape.trees + tree;
                if (shape.trees == 1 && count == kRowsAbreast) __builtin_memcpy(to, leaf, sizeof leaf);
                else
                    for (Size row = 0; row < count; ++row)
                        to[row * shape.trees] = leaf[row / kWords][row % kWords];
            }
        }
    });
}

}  // namespace trees
}  // namespace
}  // namespace glovebox
