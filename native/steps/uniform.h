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

// Philox-4x32-10 on `Count` counters side by side, in loops that the compiler vectorises.
template <Size Count>
void philox(Word (&words)[4][Count], Word first_key, Word second_key) {
    for (int round = 0; round < 10; ++round, first_key += 0x9E3779B9, second_key += 0xBB67AE85)
        for (Size i = 0; i < Count; ++i) {
            const Word a = words[0][i], b = words[2][i];
            words[0][i] = Word(Wide(b) * 0xCD9E8D57u >> 32) ^ words[1][i] ^ first_key;
            words[1][i] = b * 0xCD9E8D57u;
            words[2][i] = Word(Wide(a) * 0xD2511F53u >> 32) ^ words[3][i] ^ second_key;
            words[3][i] = a * 0xD2511F53u;
        }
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
    constexpr Size counters = 64, each = 16 / sizeof(T), block = each * counters;
    const Wide low = rows::integer(step.operands[0], part, 0);
    const Wide high = rows::integer(step.operands[0], part, 1);
    Word mixed[4][1] = {{Word(low)}, {Word(low >> 32)}, {Word(high)}, {Word(high >> 32)}};
    philox(mixed, 0x3EC8F720, 0x02461E29);
    const Range range = share(step.operands[1].columns.size, block, part.index, part.count);
    for (Size first = range.first; first < range.last; first += block) {
        Word words[4][counters];
        T values[block];
        for (Size i = 0; i < counters; ++i) {
            const Wide counter = first / each + i;
            words[0][i] = Word(counter), words[1][i] = Word(counter >> 32);
            words[2][i] = mixed[2][0], words[3][i] = mixed[3][0];
        }
        philox(words, mixed[0][0], mixed[1][0]);
        for (Size i = 0; i < counters; ++i)
            for (Size j = 0; j < each; ++j)
                if constexpr (sizeof(T) == 4) {
                    values[4 * i + j] = std::int32_t(words[j][i] & 0x7FFFFF) * 0x1p-23f;
                } else {
                    const Wide digits = Wide(words[2 * j][i] & 0xFFFFF) << 32 | words[2 * j + 1][i];
                    values[2 * i + j] = std::int64_t(digits) * 0x1p-52;
                }
        const Size count = smaller(block, range.last - first);
        if (step.kind == kNormal) make_normal(values, count);
        copy_run(start<T>(step.operands[1], part) + first, values, count);
    }
}

}  // namespace uniform
}  // namespace
}  // namespace glovebox
