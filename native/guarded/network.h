// Puts rows in a secret order, by a sorting network whose exchanges are recorded and replayed.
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

    static Size length(Size count) {
        Size found = 0;
        comparisons(count, [&](Size, Size) LAMBDA_INLINE { ++found; });
        return found;
    }

    Scratch<Exchange> exchanges_;
    Size length_ = 0;

  public:
    explicit Network(Size most_keys) : exchanges_(length(most_keys)) {}

    // Sorts keys that are not negative. Returns 1 if that took an odd permutation, and else 0.
    std::int32_t sort(std::int32_t* keys, Size count) {
        Exchange* next = exchanges_;
        std::int32_t odd = 0;
        comparisons(count, [&](Size low, Size high) LAMBDA_INLINE {
            std::int32_t mask = (keys[high] - keys[low]) >> 31;
            __asm__("" : "+r"(mask));  // So that the compiler cannot make a branch of it.
            const std::int32_t difference = (keys[low] ^ keys[high]) & mask;
            keys[low] ^= difference, keys[high] ^= difference, odd ^= mask;
            *next++ = {std::int32_t(low), std::int32_t(high), mask};
        });
        length_ = next - exchanges_;
        return odd & 1;
    }

    // Moves the rows from `top` on as the last sort moved its keys.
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
