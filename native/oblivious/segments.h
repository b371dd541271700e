// Running values that begin again wherever a flag is set.
#pragma once

#include "masks.h"

namespace glovebox {
namespace {
namespace oblivious {

// An integer with the order of the T that has these bits. NaN is the largest.
template <class T, class Whole>
ALWAYS_INLINE Whole rank_of(Whole bits) {
    if constexpr (!std::is_floating_point_v<T>) return bits;
    else {
        constexpr Whole largest = std::numeric_limits<Whole>::max();
        const Whole infinity = bits_as<Whole>(std::numeric_limits<T>::infinity());
        const Whole nan = opaque(Whole(-Whole((bits & largest) > infinity)));
        return blend<Whole>(nan, largest, bits ^ (bits >> (8 * sizeof(T) - 1) & largest));
    }
}

template <class Whole, class Combine>
void scan_lanes(const Tensor& x, const Tensor& starts, const Tensor& out, Team team, Combine combine) {
    const Size length = x.rows.size, parts = threads_worth(1.0 * x.stack.size * length, team.threads);
    const Size step = inner_stride(x.rows), flag_step = inner_stride(starts.rows),
               out_step = inner_stride(out.rows);
    in_parallel(team, parts, [&](Size part) {
        const Range lanes = share(x.stack.size, 1, part, parts);
        for (Size lane = lanes.first; lane < lanes.last; ++lane) {
            const char* from = x.data + offset_of(x.stack, lane) * Size(sizeof(Whole));
            const std::uint8_t* flags = (const std::uint8_t*)starts.data + offset_of(starts.stack, lane);
            Whole *to = (Whole*)out.data + offset_of(out.stack, lane), value = read_at<Whole>(from);
            to[0] = value;
            for (Size i = 1; i < length; ++i) {
                const Whole next = read_at<Whole>(from + i * step * Size(sizeof(Whole)));
                const Whole start = opaque(Whole(-Whole(flags[i * flag_step] != 0)));
                to[i * out_step] = value = blend<Whole>(start, next, combine(value, next));
            }
        }
    });
}

inline void scan_segments(Scan scan, const Tensor& x, const Tensor& starts, const Tensor& out, Team team) {
    with_addend(x.element, [&](auto zero) {
        using T = decltype(zero);
        using Whole = std::conditional_t<sizeof(T) == 1, std::int8_t, Integer<T>>;
        const auto with = [&](auto combine) { scan_lanes<Whole>(x, starts, out, team, combine); };
        if (scan == Scan::kFirst) {
            with([](Whole a, Whole) { return a; });
        } else if (scan == Scan::kSum) {
            with([](Whole a, Whole b) { return bits_as<Whole>(plus<T>(bits_as<T>(a), bits_as<T>(b))); });
        } else {
            with([](Whole a, Whole b) {
                return blend<Whole>(opaque(Whole(-Whole(rank_of<T>(b) > rank_of<T>(a)))), b, a);
            });
        }
    });
}

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
