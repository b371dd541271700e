// Brings secret rows to the top, by a network whose exchanges are recorded and replayed.
#pragma once

#include "../matrix.h"

namespace glovebox {
namespace {
namespace guarded {

template <class T>
class Network {
    // `mask` has all bits set if the two rows change places.
    struct Exchange {
        std::int32_t low, high, mask;
    };

    // Batcher's merge exchange, for any number of keys. Calls visit(low, high) for each comparison.
    template <class Visit>
    static ALWAYS_INLINE void comparisons(Size count, Visit visit) {
        Size half = 1;
        while (2 * half < count) half *= 2;
        for (Size p = half; p > 0; p /= 2)
            for (Size q = half, offset = 0, gap = p; q >= p; gap = q - p, q /= 2, offset = p)
                for (Size start = offset; start + gap < count; start += 2 * p)
                    for (Size i = start; i < smaller(start + p, count - gap); ++i) visit(i, i + gap);
    }

    // A butterfly over `size` places, a power of two, that start at `first`. Those before place 0 do
    // not exist. It finishes each half first, so that most exchanges find their rows in the cache.
    template <class Visit>
    static void butterfly(Size first, Size size, const Visit& visit) {
        const Size half = size / 2;
        if (!half || first + size <= 1) return;
        butterfly(first, half, visit);
        butterfly(first + half, half, visit);
        for (Size low = first > 0 ? first : 0; low < first + half; ++low) visit(low, low + half);
    }

    static Size power_of_two(Size least) { return least <= 1 ? 1 : 2 * power_of_two((least + 1) / 2); }

    static Size length(Size count, Size chosen) {
        Size found = 0;
        const auto tally = [&](Size, Size) LAMBDA_INLINE { ++found; };
        if (chosen < count) butterfly(count - power_of_two(count), power_of_two(count), tally);
        comparisons(chosen, tally);
        return found;
    }

    // Returns `mask`, hidden so that the compiler cannot make a branch of it.
    ALWAYS_INLINE std::int32_t record(Size low, Size high, std::int32_t mask) {
        __asm__("" : "+r"(mask));
        exchanges_[length_++] = {std::int32_t(low), std::int32_t(high), mask};
        odd_ ^= mask & 1;
        return mask;
    }

    static ALWAYS_INLINE void exchange(std::int32_t* values, Size low, Size high, std::int32_t mask) {
        const std::int32_t difference = (values[low] ^ values[high]) & mask;
        values[low] ^= difference, values[high] ^= difference;
    }

    // Moves the keys below `chosen` to the front. Each exchange gives a key's place one more bit of
    // its goal, from the lowest up. Goals are consecutive, so two keys never want the same place.
    void compact(std::int32_t* keys, Size count, Size chosen) {
        const Size size = power_of_two(count), missing = size - count;
        const auto is_chosen = [&](Size i) LAMBDA_INLINE { return (keys[i] - std::int32_t(chosen)) >> 31; };
        std::int32_t goal = missing;  // Goals count the places that do not exist too.
        for (Size i = 0; i < count; ++i) goals_[i] = goal, goal -= is_chosen(i);
        butterfly(-missing, size, [&](Size low, Size high) LAMBDA_INLINE {
            const std::int32_t wrong = (is_chosen(low) & goals_[low]) | (is_chosen(high) & ~goals_[high]);
            const std::int32_t mask = record(low, high, -(wrong & std::int32_t(high - low)) >> 31);
            exchange(keys, low, high, mask);
            exchange(goals_, low, high, mask);
        });
    }

    Scratch<Exchange> exchanges_;
    Scratch<std::int32_t> goals_;
    Size length_ = 0;
    std::int32_t odd_ = 0;

  public:
    Network(Size most_keys, Size most_chosen) : exchanges_(length(most_keys, most_chosen)), goals_(most_keys) {}

    // The keys are 0 to `chosen` - 1, once each, and else `chosen`. Puts the former first, in order.
    // Returns 1 if that took an odd permutation, and else 0.
    std::int32_t select(std::int32_t* keys, Size count, Size chosen) {
        length_ = odd_ = 0;
        if (chosen < count) compact(keys, count, chosen);
        comparisons(chosen, [&](Size low, Size high) LAMBDA_INLINE {
            exchange(keys, low, high, record(low, high, (keys[high] - keys[low]) >> 31));
        });
        return odd_;
    }

    // Moves the rows from `top` on as the last `select` moved its keys.
    void replay(Matrix<T>& rows, Size top) const {
        using Bits = Vector<std::int32_t>;
        T* const first = rows[top];
        const Size stride = rows.stride, width = rows.width;
        for (const Exchange *next = exchanges_, *end = next + length_; next < end; ++next) {
            T *const low = first + next->low * stride, *const high = first + next->high * stride;
            const Bits mask = splat(next->mask);
            for (Size j = 0; j < width; j += kLanes<T>) {
                const Bits a = (Bits)load(low + j), b = (Bits)load(high + j), difference = (a ^ b) & mask;
                store(low + j, (Vector<T>)(a ^ difference));
                store(high + j, (Vector<T>)(b ^ difference));
            }
        }
    }
};

}  // namespace guarded
}  // namespace
}  // namespace glovebox
