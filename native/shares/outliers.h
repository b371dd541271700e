// Chooses the terms of a product that stay in the enclave, and copies them out of an operand.
// Which terms those are is secret, so neither a branch nor an address depends on it.
#pragma once

#include "../simd.h"
#include "passes.h"

namespace glovebox {
namespace {

// 1 if a < b, and else 0. Neither is negative.
ALWAYS_INLINE std::int64_t is_below(std::int64_t a, std::int64_t b) { return std::uint64_t(a - b) >> 63; }

// Hides a value from the compiler, which could otherwise branch on it if it is 0 or 1.
ALWAYS_INLINE std::int64_t hidden(std::int64_t x) {
    __asm__("" : "+r"(x));
    return x;
}

// The least number that `rank` of the distinct keys are below. Each pass over them finds one bit.
std::int64_t bound_of_rank(const std::int64_t* keys, Size size, std::int64_t rank) {
    std::int64_t found = 0;
    for (int bit = 62; bit >= 0; --bit) {
        const std::int64_t tried = found | ((std::int64_t(1) << bit) - 1);
        std::int64_t below = 0;
        for (Size k = 0; k < size; ++k) below += is_below(keys[k], tried);
        found |= hidden(is_below(below, rank)) << bit;
    }
    return found;
}

// Marks exactly `count` of the sizes, none of which is negative or NaN: the largest, and for a
// quarter of them the smallest that are not 0.
void mark_extremes(const double* sizes, Size size, Size count, std::uint8_t* marks) {
    // A key is a size with its index in the lowest bits, so no two are equal.
    std::int64_t index_bits = 0, zeros = 0;
    while (index_bits < size) index_bits = 2 * index_bits + 1;
    Scratch<std::int64_t> keys(size);
    __builtin_memcpy(keys, sizes, size * sizeof(double));
    for (Size k = 0; k < size; ++k) {
        zeros += hidden(is_below(keys[k], 1));
        keys[k] = (keys[k] & ~index_bits) | k;
    }
    const std::int64_t start = zeros - ((zeros - (size - count)) & -hidden(is_below(size - count, zeros)));
    const std::int64_t low = bound_of_rank(keys, size, start);
    const std::int64_t middle = bound_of_rank(keys, size, start + count / 4);
    const std::int64_t high = bound_of_rank(keys, size, size - count + count / 4);
    for (Size k = 0; k < size; ++k)
        marks[k] = 1 - is_below(keys[k], high) + is_below(keys[k], middle) - is_below(keys[k], low);
}

// The n-th marked term goes to slot n. Those among kMostLocal consecutive terms have consecutive
// slots, so a butterfly network takes them there without a collision: stage s settles bit s.
struct Butterfly {
    static constexpr Size kStages = 6;
    static_assert(kMostLocal == 1 << kStages);

    // Masks: whether a place is exchanged with the one that has bit s set, and whether a slot is filled.
    std::int32_t exchanged[kStages][kMostLocal], filled[kMostLocal];

    // Returns the next free slot.
    std::int32_t route(const std::uint8_t* marks, Size count, std::int32_t next) {
        std::int32_t slots[kMostLocal];
        for (Size p = 0; p < kMostLocal; ++p) {
            const std::int32_t marked = p < count ? hidden(marks[p] & 1) : 0;
            filled[p] = -marked, slots[p] = next, next += marked;
        }
        for (Size s = 0; s < kStages; ++s)
            for (Size p = 0; p < kMostLocal; ++p) {
                const Size q = p | 1 << s;
                if (p == q) continue;
                const std::int32_t moves = (filled[p] & slots[p]) | (filled[q] & ~slots[q]);
                const std::int32_t mask = exchanged[s][p] = hidden(-(moves >> s & 1));
                exchange(mask, slots[p], slots[q]), exchange(mask, filled[p], filled[q]);
            }
        return next;
    }

    // Three stages, from `First` on, for the eight places that they connect to `place`.
    template <Size First>
    ALWAYS_INLINE void pass(Size place, Mask<float>* eight) const {
        UNROLL for (Size s = 0; s < 3; ++s)
            UNROLL for (Size e = 0; e < 8; ++e)
                if (!(e >> s & 1))
                    exchange(exchanged[First + s][place + (e << First)], eight[e], eight[e | 1 << s]);
    }

    template <class Bits>
    static ALWAYS_INLINE void exchange(std::int32_t mask, Bits& a, Bits& b) {
        const Bits difference = (a ^ b) & mask;
        a ^= difference, b ^= difference;
    }
};

// Copies up to kMostLocal terms of `lines` lines into `tile`, which has a row for each term.
ALWAYS_INLINE void read_terms(Rows<const float> x, bool down, Size first_term, Size first_line,
                              Rows<float> tile) {
    constexpr Size W = kLanes<float>;
    if (down) {
        for (Size p = 0; p < tile.rows; ++p)
            __builtin_memcpy(tile.data + p * tile.stride, x.data + (first_term + p) * x.stride + first_line,
                             tile.columns * sizeof(float));
        return;
    }
    for (Size j = 0; j < tile.columns; j += W)
        for (Size p = 0; p < tile.rows; p += W) {
            Vector<float> square[W];
            UNROLL for (Size w = 0; w < W; ++w) {
                const Size line = first_line + smaller(j + w, tile.columns - 1);
                const float* const from = x.data + line * x.stride + first_term + p;
                square[w] = p + W <= tile.rows ? load(from) : load_first(from, tile.rows - p);
            }
            transpose<float>(square);
            UNROLL for (Size w = 0; w < W; ++w) store(tile.data + (p + w) * tile.stride + j, square[w]);
        }
}

void take(Rows<const float> x, bool down, const std::uint8_t* marks, Rows<float> out) {
    using Bits = Mask<float>;
    constexpr Size W = kLanes<float>;
    const Size terms = down ? x.rows : x.columns, chunks = (terms + kMostLocal - 1) / kMostLocal;
    const auto filled = [&](Size chunk) LAMBDA_INLINE { return smaller(kMostLocal, terms - chunk * kMostLocal); };
    Scratch<Butterfly> networks(chunks);
    for (Size chunk = 0, next = 0; chunk < chunks; ++chunk)
        next = networks[chunk].route(marks + chunk * kMostLocal, filled(chunk), next);

    // So many lines at a time that x is read in long runs, and from few places at once.
    const Size span = down ? 1024 : 16, stride = span + 16;
    Scratch<float> tile(kMostLocal * stride), slots(kMostLocal * stride);
    for (Size first = 0; first < out.columns; first += span) {
        const Size lines = smaller(span, out.columns - first);
        __builtin_memset(slots, 0, kMostLocal * stride * sizeof(float));
        for (Size chunk = 0; chunk < chunks; ++chunk) {
            const Butterfly& network = networks[chunk];
            read_terms(x, down, chunk * kMostLocal, first, {tile, filled(chunk), lines, stride});
            Bits eight[8];
            for (Size p = 0; p < kMostLocal; p += 8)
                for (Size j = 0; j < lines; j += W) {
                    UNROLL for (Size e = 0; e < 8; ++e) eight[e] = (Bits)load<float>(tile + (p + e) * stride + j);
                    network.pass<0>(p, eight);
                    UNROLL for (Size e = 0; e < 8; ++e) store<float>(tile + (p + e) * stride + j, (Vector<float>)eight[e]);
                }
            for (Size p = 0; p < 8; ++p)
                for (Size j = 0; j < lines; j += W) {
                    UNROLL for (Size e = 0; e < 8; ++e) eight[e] = (Bits)load<float>(tile + (p + 8 * e) * stride + j);
                    network.pass<3>(p, eight);
                    UNROLL for (Size e = 0; e < 8; ++e) {
                        float* const slot = slots + (p + 8 * e) * stride + j;
                        store(slot, (Vector<float>)((Bits)load(slot) | (eight[e] & network.filled[p + 8 * e])));
                    }
                }
        }
        for (Size p = 0; p < out.rows; ++p)
            __builtin_memcpy(out.data + p * out.stride + first, slots + p * stride, lines * sizeof(float));
    }
}

}  // namespace
}  // namespace glovebox
