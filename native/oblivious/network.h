// Two networks of conditional swaps: Batcher's bitonic sort, and a butterfly that routes rows.
//
// Both work on records. A record holds kWords rows, one in each lane, as a vector for each of their
// 32-bit words: a plane. The first planes are keys, which decide the swaps, and the others follow.
// One pass over memory does three levels of a network, and passes recurse depth first, so that
// most of them stay in the cache whatever its size.
#pragma once

#include "masks.h"

namespace glovebox {
namespace {
namespace oblivious {

struct Records {
    Words* data;
    Size count, planes;

    Words* operator[](Size record) const { return data + record * planes; }
};

// Ascending order of `Keys` signed words, the most significant first. Rows must differ in their
// keys, or one may be copied over another. With 0, the network is told their number when it runs.
template <int Keys>
struct Ascending {
    static constexpr int kKeys = Keys;
    static constexpr bool kUpwards = false;

    static ALWAYS_INLINE Words swaps(const Words* low, const Words* high, Word) {
        Words greater = low[Keys - 1] > high[Keys - 1];
        UNROLL for (int k = Keys - 2; k >= 0; --k)
            greater = (low[k] > high[k]) | ((low[k] == high[k]) & greater);
        return greater;
    }
    static ALWAYS_INLINE Words takes(const Words* own, const Words* other, Words is_high, Word) {
        return swaps(own, other, 0) ^ is_high;
    }
};

// A row's key has the bits in which its position must change. Going `Upwards` from the lowest bit,
// no two rows collide if they keep their order and end next to each other. Going down undoes that.
template <bool Upwards>
struct Routing {
    static constexpr int kKeys = 1;
    static constexpr bool kUpwards = Upwards;

    static ALWAYS_INLINE Words swaps(const Words* low, const Words* high, Word bit) {
        return ((*low | *high) & bit) == bit;
    }
    static ALWAYS_INLINE Words takes(const Words* own, const Words* other, Words, Word bit) {
        return swaps(own, other, bit);
    }
};

template <int Xor, int... Lane>
ALWAYS_INLINE Words partners(Words x, std::integer_sequence<int, Lane...>) {
    using T [[maybe_unused]] = Word;
    return SHUFFLE(x, x, (Lane ^ Xor)...);
}

template <int Xor>
ALWAYS_INLINE Words partners(Words x) {
    return partners<Xor>(x, std::make_integer_sequence<int, kWords>());
}

// Levels within one record. In each, lane i meets lane i ^ Xor. Any that is too wide is left out.
template <class Rule, int... Xor>
ALWAYS_INLINE void exchange_lanes(Words* record, Size planes) {
    constexpr int keys = Rule::kKeys;
    Words own[keys], masks[sizeof...(Xor)], *mask = masks;
    UNROLL for (int k = 0; k < keys; ++k) own[k] = record[k];
    const auto decide = [&](auto pattern) LAMBDA_INLINE {
        if constexpr (constexpr int bits = decltype(pattern)::value; bits < kWords) {
            Words other[keys];
            UNROLL for (int k = 0; k < keys; ++k) other[k] = partners<bits>(own[k]);
            const Words lanes = lane_numbers<Word>(0);
            *mask = Rule::takes(own, other, (lanes ^ bits) < lanes, bits);
            UNROLL for (int k = 0; k < keys; ++k) own[k] = blend(*mask, other[k], own[k]);
            ++mask;
        }
    };
    (decide(std::integral_constant<int, Xor>()), ...);
    UNROLL for (int k = 0; k < keys; ++k) record[k] = own[k];
    for (Size plane = keys; plane < planes; ++plane) {
        Words x = record[plane];
        mask = masks;
        const auto follow = [&](auto pattern) LAMBDA_INLINE {
            if constexpr (constexpr int bits = decltype(pattern)::value; bits < kWords)
                x = blend(*mask++, partners<bits>(x), x);
        };
        (follow(std::integral_constant<int, Xor>()), ...);
        record[plane] = x;
    }
}

ALWAYS_INLINE void swap_where(Words mask, Words& a, Words& b) {
    const Words difference = (a ^ b) & mask;
    a ^= difference, b ^= difference;
}

// Calls `visit(number, low, high, distance)` for each swap of some levels among 2^Levels records.
// If `Mirrored`, the first level pairs them from both ends.
template <int Levels, bool Upwards, bool Mirrored, class Visit>
ALWAYS_INLINE void each_swap(Visit visit) {
    constexpr int half = 1 << (Levels - 1);
    UNROLL for (int number = 0; number < Levels * half; ++number) {
        const int level = number / half, pair = number % half;
        const int distance = Upwards ? 1 << level : half >> level;
        const int low = pair / distance * 2 * distance + pair % distance;
        visit(number, low, Mirrored && !level ? 2 * half - 1 - low : low + distance, distance);
    }
}

// `bit` is the distance in rows between neighbours of `group`. With `reverses`, the lanes of the
// upper records are reversed first. They may stay so, as a bitonic sequence is one backwards too.
template <class Rule, int Levels, bool Mirrored>
ALWAYS_INLINE void exchange(Words* const* group, Size planes, Word bit, bool reverses) {
    constexpr int size = 1 << Levels, keys = Rule::kKeys;
    const auto fetch = [=](int member, Size plane) LAMBDA_INLINE {
        const Words x = group[member][plane];
        return Mirrored && member >= size / 2 && reverses ? partners<kWords - 1>(x) : x;
    };
    Words own[size][keys], masks[Levels * size / 2];
    UNROLL for (int i = 0; i < size; ++i)
        UNROLL for (int k = 0; k < keys; ++k) own[i][k] = fetch(i, k);
    each_swap<Levels, Rule::kUpwards, Mirrored>([&](int swap, int a, int b, int far) LAMBDA_INLINE {
        masks[swap] = Rule::swaps(own[a], own[b], bit * far);
        UNROLL for (int k = 0; k < keys; ++k) swap_where(masks[swap], own[a][k], own[b][k]);
    });
    UNROLL for (int i = 0; i < size; ++i)
        UNROLL for (int k = 0; k < keys; ++k) group[i][k] = own[i][k];
    for (Size plane = keys; plane < planes; ++plane) {
        Words x[size];
        UNROLL for (int i = 0; i < size; ++i) x[i] = fetch(i, plane);
        each_swap<Levels, Rule::kUpwards, Mirrored>([&](int swap, int a, int b, int) LAMBDA_INLINE {
            swap_where(masks[swap], x[a], x[b]);
        });
        UNROLL for (int i = 0; i < size; ++i) group[i][plane] = x[i];
    }
}

// Whether the keys in `low` come after those in `high`. `move` is applied to each of the latter.
template <class Move>
ALWAYS_INLINE Words follows(const Words* low, const Words* high, Size keys, Move move) {
    Words greater = {};
    for (Size k = keys; k--;) {
        const Words other = move(high[k]);
        greater = (low[k] > other) | ((low[k] == other) & greater);
    }
    return greater;
}

// As `exchange_lanes` and `exchange`, for any number of keys. They take one level at a time.
template <int... Xor>
ALWAYS_INLINE void order_lanes(Words* record, Size planes, Size keys) {
    const auto level = [&](auto pattern) LAMBDA_INLINE {
        if constexpr (constexpr int bits = decltype(pattern)::value; bits < kWords) {
            const auto move = [](Words x) LAMBDA_INLINE { return partners<bits>(x); };
            const Words lanes = lane_numbers<Word>(0);
            const Words takes = follows(record, record, keys, move) ^ ((lanes ^ bits) < lanes);
            for (Size plane = 0; plane < planes; ++plane)
                record[plane] = blend(takes, move(record[plane]), record[plane]);
        }
    };
    (level(std::integral_constant<int, Xor>()), ...);
}

inline void order_pair(Words* low, Words* high, Size planes, Size keys, bool reverses) {
    for (Size plane = 0; reverses && plane < planes; ++plane)
        high[plane] = partners<kWords - 1>(high[plane]);
    const Words swaps = follows(low, high, keys, [](Words x) LAMBDA_INLINE { return x; });
    for (Size plane = 0; plane < planes; ++plane) swap_where(swaps, low[plane], high[plane]);
}

constexpr Size power_above(Size count) {
    return count > 1 ? Size(1) << (64 - __builtin_clzll(count - 1)) : 1;
}

// Blocks have a power of two of records. Those past the end count as the largest, and never move.
template <class Rule>
struct Network {
    Records records;
    // Whether the lanes hold one sequence between them. Otherwise each holds its own.
    bool joined;
    // The words of a key, and the size of the blocks that are in order already.
    Size keys = Rule::kKeys, sorted = 0;

    // The top levels of the block at `first`, for some of its groups of records `gap` apart.
    template <int Levels, bool Mirrored>
    __attribute__((noinline)) void pass(Size first, Size gap, Range groups) const {
        constexpr int size = 1 << Levels;
        const Records all = records;
        for (Size at = groups.first; at < groups.last; ++at) {
            Size places[size];
            UNROLL for (int i = 0; i < size; ++i)
                places[i] = first + i * gap + (Mirrored && i >= size / 2 ? gap - 1 - at : at);
            if constexpr (Rule::kKeys > 0) {
                if (places[size - 1] < all.count) {
                    Words* group[size];
                    UNROLL for (int i = 0; i < size; ++i) group[i] = all[places[i]];
                    exchange<Rule, Levels, Mirrored>(group, all.planes, Word(gap * kWords), joined);
                    continue;
                }
            }
            if constexpr (std::is_same_v<Rule, Ascending<Rule::kKeys>>) {
                each_swap<Levels, false, Mirrored>([&](int swap, int a, int b, int) {
                    if (places[b] >= all.count) return;
                    pair(places[a], places[b], Mirrored && joined && swap < size / 2);
                });
            }
        }
    }

    __attribute__((noinline)) void pair(Size low, Size high, bool reverses) const {
        Words* const group[] = {records[low], records[high]};
        if constexpr (Rule::kKeys > 0) exchange<Rule, 1, true>(group, records.planes, 0, reverses);
        else order_pair(group[0], group[1], records.planes, keys, reverses);
    }

    template <int... Xor>
    ALWAYS_INLINE void in_lanes(Words* record, Size planes) const {
        if constexpr (Rule::kKeys > 0) exchange_lanes<Rule, Xor...>(record, planes);
        else order_lanes<Xor...>(record, planes, keys);
    }

    // The blocks that remain after one pass over a block. The last passes get three levels each.
    static Size gap_in(Size size) { return Size(1) << (__builtin_ctzll(size) - 1) / 3 * 3; }

    template <bool Mirrored>
    void pass(Size first, Size size, Range groups) const {
        const Size gap = gap_in(size);
        if (size == 8 * gap) pass<3, Mirrored>(first, gap, groups);
        else if (size == 4 * gap) pass<2, Mirrored>(first, gap, groups);
        else pass<1, Mirrored>(first, gap, groups);
    }

    void within_records(Size first, Size size) const {
        const Records all = records;
        for (Size at = first; joined && at < smaller(first + size, all.count); ++at) {
            if constexpr (Rule::kUpwards) in_lanes<1, 2, 4, 8>(all[at], all.planes);
            else in_lanes<8, 4, 2, 1>(all[at], all.planes);
        }
    }

    // All levels of a block. A block of over `alone` records is divided among the team.
    template <bool Mirrored = false>
    void butterfly(Size first, Size size, Team team = kAlone, Size alone = 0) const {
        if (size == 1) return within_records(first, 1);
        const Size gap = gap_in(size);
        const bool shared = team.threads > 1 && size > alone;
        const auto top = [&] {
            if (!shared) return pass<Mirrored>(first, size, {0, gap});
            in_parallel(team, team.threads, [&](Size part) {
                pass<Mirrored>(first, size, share(gap, 1, part, team.threads));
            });
        };
        if (!Rule::kUpwards) top();
        const Size end = smaller(first + size, records.count);
        if (gap == 1) {
            within_records(first, size);
        } else if (shared && gap <= alone) {
            in_parallel(team, ceiling(end - first, gap),
                        [&](Size i) { butterfly(first + i * gap, gap); });
        } else {
            for (Size at = first; at < end; at += gap)
                butterfly(at, gap, shared ? team : kAlone, alone);
        }
        if (Rule::kUpwards) top();
    }

    void sort_block(Size first, Size size) const {
        if (size <= sorted) return;
        if (size == 1) {
            if (joined) sort_lanes(records[first]);
            return;
        }
        sort_block(first, size / 2);
        if (first + size / 2 >= records.count) return;
        sort_block(first + size / 2, size / 2);
        butterfly<true>(first, size);
    }

    void sort_lanes(Words* record) const {
        in_lanes<1, 3, 1>(record, records.planes);
        if constexpr (kWords > 4) in_lanes<7, 2, 1>(record, records.planes);
        if constexpr (kWords > 8) in_lanes<15, 4, 2, 1>(record, records.planes);
    }
};

// The largest block that one thread takes: at least 64 KiB, and a few for each thread.
inline Size block_alone(Records records, Team team) {
    const Size least = ceiling((64 << 10) / VECTOR_BYTES, records.planes);
    return power_above(larger(least, records.count / (8 * team.threads)));
}

// Each block of `sorted` records, which is 0 or a power of two, must be in order already.
template <int Keys>
void merge_records(Records records, bool joined, Size keys, Size sorted, Team team) {
    const Network<Ascending<Keys>> network = {records, joined, keys, sorted};
    const Size whole = power_above(records.count), alone = block_alone(records, team);
    if (team.threads == 1 || whole <= alone) return network.sort_block(0, whole);
    in_parallel(team, ceiling(records.count, alone),
                [&](Size i) { network.sort_block(i * alone, alone); });
    for (Size size = 2 * larger(alone, sorted); size <= whole; size *= 2)
        for (Size first = 0; first + size / 2 < records.count; first += size)
            network.template butterfly<true>(first, size, team, alone);
}

template <int Keys>
void sort_records(Records records, bool joined, Team team) {
    merge_records<Keys>(records, joined, Keys, 0, team);
}

// The number of records must be a power of two.
template <bool Upwards>
void route(Records records, Team team) {
    const Size alone = team.threads > 1 ? block_alone(records, team) : 0;
    Network<Routing<Upwards>>{records, true}.butterfly(0, records.count, team, alone);
}

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
