// The values of the random ops, for dropout and the like, in the layout of TensorFlow's stateless
// ops. The seed decides no branch or address, since it may have been computed from a table.
#pragma once

#include "rows.h"
#include "trigonometry.h"

namespace glovebox {
namespace {
namespace uniform {

using Word = std::uint32_t;
using Wide = std::uint64_t;
using lanewise::Longs;

// Philox-4x32-10 on `Ways` vectors of counters. A word is the low half of a lane, and the high half
// is ignored.
template <int Ways>
ALWAYS_INLINE void philox(Longs (&words)[Ways][4], const Longs (&keys)[10][2]) {
    _Pragma("GCC unroll 2") for (const auto& key : keys)
        UNROLL for (int i = 0; i < Ways; ++i) {
            Longs* w = words[i];
            const Longs a = lanewise::low_product(w[0], splat<Wide>(0xD2511F53));
            const Longs b = lanewise::low_product(w[2], splat<Wide>(0xCD9E8D57));
            w[0] = b >> 32 ^ (w[1] ^ key[0]), w[1] = b;
            w[2] = a >> 32 ^ (w[3] ^ key[1]), w[3] = a;
        }
}

inline void round_keys(Longs (&keys)[10][2], Word first, Word second) {
    for (auto& key : keys) {
        key[0] = splat<Wide>(first), key[1] = splat<Wide>(second);
        first += 0x9E3779B9, second += 0xBB67AE85;
    }
}

// The bits of two floats, or of one double, from two words. Each value is in [1, 2).
template <class T>
ALWAYS_INLINE Longs one_to_two(Longs first, Longs second) {
    if constexpr (sizeof(T) == 4) return (first & 0x7FFFFF) | (second & 0x7FFFFF) << 32 | 0x3F8000003F800000;
    else return (first & 0xFFFFF) << 32 | (second & 0xFFFFFFFF) | 0x3FF0000000000000;
}

// a[First], b[First], a[First + 1], b[First + 1], ...
template <int First, class T = Wide, int... Lane>
ALWAYS_INLINE Longs interleave(Longs a, Longs b, std::integer_sequence<int, Lane...>) {
    return SHUFFLE(a, b, (Lane % 2 * kLanes<T> + First + Lane / 2)...);
}

// The Box-Muller transform of each pair of neighbours.
template <Size Count, class T>
void make_normal(T (&values)[Count], Size used) {
    using namespace functions;
    constexpr Size lanes = kLanes<T>;
    for (T* pairs = values; pairs < values + used; pairs += 2 * lanes) {
        T first[lanes], second[lanes];
        for (Size i = 0; i < lanes; ++i) first[i] = pairs[2 * i], second[i] = pairs[2 * i + 1];
        const Vector<T> radius = square_root(-2 * functions::log(at_least(load(first), 1e-7)));
        const Vector<T> angle = T(6.283185307179586) * load(second);
        store(first, radius * functions::sin(angle));
        store(second, radius * functions::cos(angle));
        for (Size i = 0; i < lanes; ++i) pairs[2 * i] = first[i], pairs[2 * i + 1] = second[i];
    }
}

template <class T>
void run(const Step& step, const Part& part) {
    constexpr int lanes = kLanes<Wide>, ways = 3;
    constexpr Size each = 16 / sizeof(T), turn = each * ways * lanes, block = 8 * turn;
    const Longs low = splat<Wide>(rows::integer(step.operands[0], part, 0));
    const Longs high = splat<Wide>(rows::integer(step.operands[0], part, 1));
    Longs keys[10][2], mixed[1][4] = {{low, low >> 32, high, high >> 32}};
    round_keys(keys, 0x3EC8F720, 0x02461E29);
    philox(mixed, keys);
    round_keys(keys, mixed[0][0][0], mixed[0][1][0]);
    const Range range = share(step.operands[1].columns.size, block, part.index, part.count);
    for (Size first = range.first; first < range.last; first += block) {
        T values[block];
        for (Size done = 0; done < block; done += turn) {
            Longs words[ways][4];
            UNROLL for (int i = 0; i < ways; ++i) {
                words[i][0] = (Longs)lane_numbers<Wide>((first + done) / each + i * lanes);
                words[i][1] = words[i][0] >> 32, words[i][2] = mixed[0][2], words[i][3] = mixed[0][3];
            }
            philox(words, keys);
            UNROLL for (int i = 0; i < ways; ++i) {
                const Longs a = one_to_two<T>(words[i][0], words[i][1]);
                const Longs b = one_to_two<T>(words[i][2], words[i][3]);
                const auto order = std::make_integer_sequence<int, lanes>();
                T* to = values + done + 2 * i * kLanes<T>;
                store(to, (Vector<T>)interleave<0>(a, b, order) - 1);
                store(to + kLanes<T>, (Vector<T>)interleave<lanes / 2>(a, b, order) - 1);
            }
        }
        const Size count = smaller(block, range.last - first);
        if (step.kind == kNormal) make_normal(values, count);
        copy_run(start<T>(step.operands[1], part) + first, values, count);
    }
}

}  // namespace uniform
}  // namespace
}  // namespace glovebox
