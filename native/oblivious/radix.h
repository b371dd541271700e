// The sort of long sequences whose keys are public. It is NOT oblivious, except to what is carried.
#pragma once

#include "sort.h"

namespace glovebox {
namespace {
namespace oblivious {

template <int Keys>
struct Item {
    // Unsigned, the least significant first.
    std::uint32_t key[Keys], number;
};

constexpr int kDigitBits = 11, kDigits = 3;

// The network is faster on shorter sequences.
inline bool suits_radix(Size length, Element keys) {
    return length > (keys == Element::kBool ? 32 : 1024);
}

// By the least significant digit first. Returns whichever of the two arrays ends up sorted.
template <int Keys>
const Item<Keys>* radix_order(const Tensor& keys, Size lane, Item<Keys>* items, Item<Keys>* spare) {
    const bool flags = keys.element == Element::kBool, flushes = flushes_denormals();
    const Size length = keys.rows.size, base = offset_of(keys.stack, lane),
               step = inner_stride(keys.rows);
    constexpr std::uint32_t values = 1 << kDigitBits;
    const auto digit = [=](const Item<Keys>& item, int pass) LAMBDA_INLINE {
        return item.key[pass / kDigits] >> pass % kDigits * kDigitBits & (values - 1);
    };
    const Strip strip(keys, 0, Keys);
    const RecordRows rows(keys.rows, 0, length);
    Words planes[Strip::kMost] = {};
    for (Size first = 0; first < length; first += kWords) {
        const Size count = smaller(kWords, length - first);
        strip.read(planes, rows.offsets, count, base + first * step);
        to_keys(planes, keys.element, flushes);
        for (Size i = 0; i < count; ++i) {
            UNROLL for (int k = 0; k < Keys; ++k) items[first + i].key[k] =
                planes[Keys - 1 - k][i] ^ kSign;
            items[first + i].number = first + i;
        }
    }
    if (flags) {
        std::uint32_t set = 0;
        for (Size i = 0; i < length; ++i) set += items[i].key[0] & 1;
        Size next[] = {0, length - set};
        for (Size i = 0; i < length; ++i) {
            const Size bit = items[i].key[0] & 1;
            spare[blend(-bit, next[1], next[0])] = items[i];
            next[0] += 1 - bit, next[1] += bit;
        }
        return spare;
    }
    std::uint32_t places[Keys * kDigits][values] = {};
    for (Size i = 0; i < length; ++i)
        UNROLL for (int pass = 0; pass < Keys * kDigits; ++pass) ++places[pass][digit(items[i], pass)];
    UNROLL for (int pass = 0; pass < Keys * kDigits; ++pass) {
        std::uint32_t *next = places[pass], sum = 0;
        if (next[digit(items[0], pass)] == length) continue;
        for (std::uint32_t value = 0; value < values; ++value)
            sum += next[value], next[value] = sum - next[value];
        for (Size i = 0; i < length; ++i) spare[next[digit(items[i], pass)]++] = items[i];
        Item<Keys>* const sorted = spare;
        spare = items, items = sorted;
    }
    return items;
}

template <int Keys>
void radix_sort(const Tensor& keys, const Tensor* values, const Tensor& out, Size lane,
                char* workspace) {
    const Size length = keys.rows.size, width = out.columns.size, step = inner_stride(out.rows);
    const Item<Keys>* items =
        radix_order(keys, lane, (Item<Keys>*)workspace, (Item<Keys>*)workspace + length);
    const Size base = offset_of(out.stack, lane);
    if (!values) {
        for (Size i = 0; i < length; ++i) ((std::int64_t*)out.data)[base + i * step] = items[i].number;
        return;
    }
    with_bits(out.element, [&](auto zero) {
        using T = decltype(zero);
        const T* from = (const T*)values->data + offset_of(values->stack, lane);
        const Size stride = inner_stride(values->rows);
        for (Size i = 0; i < length; ++i)
            copy_row((T*)out.data + base + i * step, from + items[i].number * stride, values->columns,
                     0, width);
    });
}

inline Size radix_workers(Size lanes, Size length, int threads) {
    return smaller(lanes, threads_worth(10.0 * lanes * length, threads));
}

inline Size radix_bytes(Size length, Element keys) {
    return round_up(8 * length * (words_of(keys) + 1), 64);
}

inline Size any_sort_bytes(Size lanes, Size length, Element keys, Size words, bool secret,
                           int threads) {
    if (secret || !suits_radix(length, keys))
        return sort_bytes(lanes, length, words_of(keys), words, threads);
    return radix_workers(lanes, length, threads) * radix_bytes(length, keys);
}

inline void any_sort(const Tensor& keys, const Tensor* values, const Tensor& out, bool secret,
                     char* workspace, Team team) {
    const Size length = keys.rows.size;
    if (secret || !suits_radix(length, keys.element)) return sort(keys, values, out, workspace, team);
    const Size workers = radix_workers(keys.stack.size, length, team.threads);
    const auto kernel = words_of(keys.element) == 1 ? radix_sort<1> : radix_sort<2>;
    in_parallel(team, workers, [&](Size worker) {
        const Range lanes = share(keys.stack.size, 1, worker, workers);
        for (Size lane = lanes.first; lane < lanes.last; ++lane)
            kernel(keys, values, out, lane, workspace + worker * radix_bytes(length, keys.element));
    });
}

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
