// The histogram of one column over a block of rows, with a bin in each lane.
//
// A few rows have as many subsets as a vector has lanes, so one vector holds the sums of all their
// subsets. A bin's lane marks which of the rows are in that bin, and one permutation gives every bin
// its subset's sum. All columns share the sums.
#pragma once

#include "planes.h"

namespace glovebox {
namespace {
namespace trees {

// A slice is 32 rows, which is one bit of a word for each. Its rows are summed in groups.
constexpr Size kSlice = 32, kGroupRows = kLaneBits, kGroups = ceiling(kSlice, kGroupRows);
// So many vectors of bins are summed at once.
constexpr Size kSlab = 4;

// A gradient's and a hessian's.
struct Sums {
    Floats first, second;
};

// Transposes 32 x 32 bits in each lane: afterwards vector i has bit i of each of the 32 words.
ALWAYS_INLINE void transpose_bits(Words* x) {
    constexpr std::uint32_t kLow[] = {0x55555555, 0x33333333, 0x0f0f0f0f, 0x00ff00ff, 0x0000ffff};
    UNROLL for (int stage = 0; stage < 5; ++stage)
        UNROLL for (int pair = 0; pair < 16; ++pair) {
            const int side = 1 << stage, low = pair + (pair & -side);
            const Bits a = Bits(x[low]), b = Bits(x[low + side]);
            x[low] = Words((a & kLow[stage]) | (b << side & ~kLow[stage]));
            x[low + side] = Words((a >> side & kLow[stage]) | (b & ~kLow[stage]));
        }
}

// Lists a plane's words in the order of their places. See grouping.h.
inline void list_by_place(const Words* plane, Size vectors, Words* list) {
    for (Size first = 0; first < vectors; first += kWords) {
        Words square[kWords];
        UNROLL for (Size i = 0; i < kWords; ++i) square[i] = plane[first + i];
        transpose<Word>(square);
        UNROLL for (Size lane = 0; lane < kWords; ++lane)
            list[(lane * vectors + first) / kWords] = square[lane];
    }
}

// By a mask, not by a product, so that a NaN stays in its own node and bin.
ALWAYS_INLINE Floats add_if(Words mask, Floats sum, Floats term) {
#ifdef __AVX512F__
    return mask ? sum + term : sum;
#else
    return sum + Floats(mask & Words(term));
#endif
}

ALWAYS_INLINE Floats subset_sums(const Word* terms, Size count) {
    const Words subsets = lane_numbers<float>(0);
    Floats sums = Floats(has_bit(subsets, 0) & terms[0]);
    UNROLL for (int row = 1; row < count; ++row)
        sums = add_if(has_bit(subsets, row), sums, Floats(splat(terms[row])));
    return sums;
}

inline void sum_subsets(const Word* first, const Word* second, Size slices, Sums* subsets) {
    for (Size start = 0; start < slices * kSlice; start += kSlice)
        UNROLL for (Size row = 0; row < kSlice; row += kGroupRows) {
            const Size count = smaller(kGroupRows, kSlice - row);
            *subsets++ = {subset_sums(first + start + row, count),
                          subset_sums(second + start + row, count)};
        }
}

// The sum of the subset that each lane's lowest bits mark.
ALWAYS_INLINE Floats sum_of(Floats subsets, Words marks) {
#ifdef __AVX2__
    return Floats(permuted(Words(subsets), marks));
#else
    Floats sum = Floats(has_bit(marks, 0) & Words(subsets)[1]);
    UNROLL for (int row = 1; row < kGroupRows; ++row)
        sum += Floats(has_bit(marks, row) & Words(subsets)[1 << row]);
    return sum;
#endif
}

// Sums some slices into `Count` vectors of bins from `first_bin`, which starts a slab. The first 8
// words of every 32 in `bits` have the column's bits for a slice.
template <int Count>
ALWAYS_INLINE void sum_bins(const Word* bits, const Sums* subsets, Size slices, Size first_bin,
                            Sums* totals) {
    constexpr int kLow = kLaneBits, kHigh = kLaneBits + 1;  // The bits that choose a vector of the slab.
    const Words bins = lane_numbers<float>(first_bin);
    const Floats one = broadcast(1.0f);
    Sums sums[Count] = {};
    for (Size slice = 0; slice < slices; ++slice, bits += kSlice) {
        Words differs = {}, marks[Count];
        UNROLL for (int bit = 0; bit < 8; ++bit)
            if (bit != kLow && bit != kHigh) differs |= has_bit(bins, bit) ^ bits[bit];
        const Words low = broadcast(bits[kLow]), high = broadcast(bits[kHigh]);
        UNROLL for (int v = 0; v < Count; ++v)
            marks[v] = ~differs & (v & 1 ? low : ~low) & (v & 2 ? high : ~high);
        UNROLL for (Size group = 0; group < kGroups; ++group, ++subsets) {
            const Floats first = in_register<float>(subsets->first);
            const Floats second = in_register<float>(subsets->second);
            // Unless the sums are pinned, GCC does all the permutations first, and spills them.
            // The factor of one gives half of the additions to the multipliers, which are idle.
            UNROLL for (int v = 0; v < Count; ++v) {
                sums[v].first = in_register<float>(sums[v].first + sum_of(first, marks[v]));
                sums[v].second = in_register<float>(sums[v].second + one * sum_of(second, marks[v]));
                marks[v] >>= kGroupRows;
            }
        }
    }
    UNROLL for (int v = 0; v < Count; ++v) totals[v] = sums[v];
}

}  // namespace trees
}  // namespace
}  // namespace glovebox
