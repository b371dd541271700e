// Sums, extremes and their indices, over any strides.
#pragma once

#include "masks.h"

namespace glovebox {
namespace {
namespace oblivious {

// Elements are taken this many at a time.
constexpr Size kTile = 1024;

// Whether to work on many of the stack at once, and not on many rows of one.
inline bool goes_across(const Tensor& x) {
    const auto distance = [](const Walk& walk) {
        return larger(inner_stride(walk), -inner_stride(walk));
    };
    const bool nearer = x.stack.size >= 8 && distance(x.stack) < distance(x.rows);
    return x.rows.size < 16 || (nearer && x.rows.size < kTooLong);
}

// Calls `visit(row, offset)` for each row.
template <class Visit>
ALWAYS_INLINE void each_row(const Walk& rows, Visit visit) {
    const Size stride = inner_stride(rows);
    runs(rows, 0, rows.size, [&](Size offset, Size done, Size length) LAMBDA_INLINE {
        for (Size i = 0; i < length; ++i) visit(done + i, offset + i * stride);
    });
}

// A sum, with floats in float64. For booleans it is "or", or with `All`, "and".
template <class T, bool All = false>
struct Total {
    using Sum = std::conditional_t<std::is_floating_point_v<T>, double, T>;
    using Out = T;

    static ALWAYS_INLINE Sum add(Sum a, Sum b) {
        if constexpr (All) return a & b;
        else return plus<T>(a, b);
    }

    static T along(const T* x, const Walk& rows) {
        constexpr Size ways = 128 / sizeof(Sum);
        T buffer[kTile];
        Sum total = All;
        for (Size first = 0; first < rows.size; first += kTile) {
            const Size count = smaller(kTile, rows.size - first);
            const T* terms = fetch(buffer, x, rows, first, count);
            Sum sums[ways], rest = All;
            Size i = 0;
            if (count >= ways) {
                for (Size j = 0; j < ways; ++j) sums[j] = terms[j];
                for (i = ways; i + ways <= count; i += ways)
                    for (Size j = 0; j < ways; ++j) sums[j] = add(sums[j], terms[i + j]);
                for (Size j = 0; j < ways; ++j) rest = add(rest, sums[j]);
            }
            for (; i < count; ++i) rest = add(rest, terms[i]);
            total = add(total, rest);
        }
        return T(total);
    }

    static void across(const T* x, const Tensor& shape, Size first, Size count, T* out) {
        T buffer[kTile];
        Sum sums[kTile];
        for (Size j = 0; j < count; ++j) sums[j] = All;
        each_row(shape.rows, [&](Size, Size offset) LAMBDA_INLINE {
            const T* terms = fetch(buffer, x + offset, shape.stack, first, count);
            for (Size j = 0; j < count; ++j) sums[j] = add(sums[j], terms[j]);
        });
        for (Size j = 0; j < count; ++j) out[j] = T(sums[j]);
    }
};

// The largest or the smallest of signed numbers, or with `Index`, where it first is. NaN beats all.
template <class T, bool Smallest, bool Index>
struct Extreme {
    using Lane = std::conditional_t<sizeof(T) == 1, Word, T>;
    using Out = std::conditional_t<Index, std::int64_t, T>;
    using V = Vector<Lane>;
    using M = Mask<Lane>;
    static constexpr Size lanes = kLanes<Lane>;

    static ALWAYS_INLINE M less(V a, V b) {
        if constexpr (std::is_floating_point_v<Lane> || kCompares<Lane>) {
            return a < b;
        } else {  // The compiler would compare lane by lane, perhaps with branches.
            using U = Vector<std::uint64_t>;
            const U x = (U)a, y = (U)b, difference = x - y;
            return (M)(-((difference ^ ((x ^ y) & (difference ^ x))) >> 63));
        }
    }
    static ALWAYS_INLINE M is_nan(V x) {
        if constexpr (std::is_floating_point_v<Lane>) return x != x;
        else return M{};
    }
    // GCC turns a select on two joined comparisons of float64 into branches, unless it is on words.
    static ALWAYS_INLINE Words beats(V x, V best) {
        return (Words)(Smallest ? less(x, best) : less(best, x)) | (Words)is_nan(x);
    }
    static ALWAYS_INLINE Words replaces(V x, V best) { return beats(x, best) & ~(Words)is_nan(best); }
    static ALWAYS_INLINE V better(V best, V x) {
        return (V)blend(beats(x, best), (Words)x, (Words)best);
    }

    // In every lane. There is at least a vector of terms, and the last may overlap the others.
    static ALWAYS_INLINE V best_of(const Lane* terms, Size count) {
        V best[4];
        UNROLL for (V& each : best) each = load(terms + count - lanes);
        Size i = 0;
        for (; i + 4 * lanes <= count; i += 4 * lanes)
            UNROLL for (Size j = 0; j < 4; ++j) best[j] = better(best[j], load(terms + i + j * lanes));
        for (; i + lanes <= count; i += lanes) best[0] = better(best[0], load(terms + i));
        const V all = better(better(best[0], best[1]), better(best[2], best[3]));
        return fold<Lane>(all, [](V a, V b) LAMBDA_INLINE { return better(a, b); });
    }

    static ALWAYS_INLINE Size first_of(V best, const Lane* terms, Size count) {
        const Words numbers = lane_numbers<Word>(0) >> (sizeof(Lane) / 8);
        Words found = splat(Word(count));
        for (Size end = count; end > 0; end -= lanes) {
            const Size at = larger(0, end - lanes);
            found = blend(replaces(best, load(terms + at)), found, numbers + Word(at));
        }
        return fold<Word>(found, [](Words a, Words b) LAMBDA_INLINE { return blend(a < b, a, b); })[0];
    }

    static Out along(const T* x, const Walk& rows) {
        Lane buffer[kTile];
        V best = {};
        std::int64_t index = 0;
        for (Size done = 0; done < rows.size; done += kTile) {
            const Size first = smaller(done, rows.size - lanes),
                       count = smaller(kTile, rows.size - first);
            const Lane* terms = fetch(buffer, x, rows, first, count);
            const V own = best_of(terms, count);
            const Words takes = done ? replaces(own, best) : ~Words{};
            best = (V)blend(takes, (Words)own, (Words)best);
            if constexpr (Index)
                index =
                    blend<std::int64_t>(opaque(takes[0]), first + first_of(own, terms, count), index);
        }
        if constexpr (Index) return index;
        else return best[0];
    }

    static void across(const T* x, const Tensor& shape, Size first, Size count, Out* out) {
        Lane buffer[kTile], best[kTile];
        Word indices[kTile * sizeof(Lane) / 4];
        const Size whole = count / lanes * lanes;
        each_row(shape.rows, [&](Size row, Size offset) LAMBDA_INLINE {
            const Lane* terms = fetch(buffer, x + offset, shape.stack, first, count);
            const auto take = [&](Size j, V own) LAMBDA_INLINE {
                Word* index = indices + j * sizeof(Lane) / 4;
                if (!row) return store(best + j, own), store(index, Words{});
                const V old = load(best + j);
                const Words takes = Index ? replaces(own, old) : beats(own, old);
                store(best + j, (V)blend(takes, (Words)own, (Words)old));
                if (Index) store(index, blend(takes, splat(Word(row)), load(index)));
            };
            for (Size j = 0; j < whole; j += lanes) take(j, load(terms + j));
            if (whole < count) take(whole, load_first(terms + whole, count - whole));
        });
        for (Size j = 0; j < count; ++j) {
            if constexpr (Index) out[j] = indices[j * sizeof(Lane) / 4];
            else out[j] = best[j];
        }
    }
};

template <class T, class Kernel>
void reduce_with(const Tensor& x, char* result, Team team) {
    const auto out = (typename Kernel::Out*)result;
    const bool across = goes_across(x);
    const Size parts = threads_worth(0.2 * x.stack.size * x.rows.size, team.threads);
    in_parallel(team, parts, [&](Size part) {
        const Range range = share(x.stack.size, across ? 16 : 1, part, parts);
        // Across, a tile of strided elements would leave the cache before its next row is read.
        const Size tile = across && inner_stride(x.stack) != 1 ? 128 : kTile;
        for (Size first = range.first; first < range.last; first += tile) {
            const Size count = smaller(tile, range.last - first);
            if (across) {
                Kernel::across((const T*)x.data, x, first, count, out + first);
                continue;
            }
            Size offsets[kTile];
            list_offsets(x.stack, first, count, offsets);
            for (Size j = 0; j < count; ++j)
                out[first + j] = Kernel::along((const T*)x.data + offsets[j], x.rows);
        }
    });
}

template <class T>
void reduce_as(Reducer reducer, const Tensor& x, char* out, Team team) {
    using Signed = std::conditional_t<std::is_floating_point_v<T> || sizeof(T) == 1, T, Integer<T>>;
    constexpr bool flags = sizeof(T) == 1;
    using Max = std::conditional_t<flags, Total<T>, Extreme<Signed, false, false>>;
    using Min = std::conditional_t<flags, Total<T, true>, Extreme<Signed, true, false>>;
    switch (reducer) {
        case Reducer::kSum: return reduce_with<T, Total<T>>(x, out, team);
        case Reducer::kMax: return reduce_with<Signed, Max>(x, out, team);
        case Reducer::kMin: return reduce_with<Signed, Min>(x, out, team);
        case Reducer::kArgmax: return reduce_with<Signed, Extreme<Signed, false, true>>(x, out, team);
        case Reducer::kArgmin: return reduce_with<Signed, Extreme<Signed, true, true>>(x, out, team);
    }
}

inline void reduce(Reducer reducer, const Tensor& x, char* out, Team team) {
    with_addend(x.element, [&](auto zero) { reduce_as<decltype(zero)>(reducer, x, out, team); });
}

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
