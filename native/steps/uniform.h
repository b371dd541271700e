// The uniform values of the random ops, for dropout and the like. The host knows the seed, so these
// are not secret.
#pragma once

#include "rows.h"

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

inline void run(const Step& step, const Part& part) {
    constexpr Size counters = 64;
    const Wide low = rows::integer(step.operands[0], part, 0);
    const Wide high = rows::integer(step.operands[0], part, 1);
    Word mixed[4][1] = {{Word(low)}, {Word(low >> 32)}, {Word(high)}, {Word(high >> 32)}};
    philox(mixed, 0x3EC8F720, 0x02461E29);
    const Range range = share(step.operands[1].columns.size, 4 * counters, part.index, part.count);
    for (Size first = range.first; first < range.last; first += 4 * counters) {
        Word words[4][counters];
        float values[4 * counters];
        for (Size i = 0; i < counters; ++i) {
            const Wide counter = first / 4 + i;
            words[0][i] = Word(counter), words[1][i] = Word(counter >> 32);
            words[2][i] = mixed[2][0], words[3][i] = mixed[3][0];
        }
        philox(words, mixed[0][0], mixed[1][0]);
        for (Size i = 0; i < counters; ++i)
            for (Size j = 0; j < 4; ++j)
                values[4 * i + j] = std::int32_t(words[j][i] & 0x7FFFFF) * 0x1p-23f;
        const Size count = smaller(4 * counters, range.last - first);
        copy_run(start<float>(step.operands[1], part) + first, values, count);
    }
}

}  // namespace uniform
}  // namespace
}  // namespace glovebox
