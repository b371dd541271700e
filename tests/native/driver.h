// What the drivers share: counting checks, and the values at which kernels go wrong.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "steps/pool.h"

using glovebox::Size;

inline long checks = 0, failures = 0;
inline std::mt19937 generator;

inline void expect(bool holds, const char* what, Size n) {
    ++checks;
    if (!holds && failures++ < 10) std::printf("%s failed at %td\n", what, n);
}

inline int report() {
    std::printf("%ld checks, %ld wrong\n", checks, failures);
    return failures != 0;
}

// As the server does, on each thread that answers requests.
inline void flush_denormals() {
    glovebox::set_float_mode(glovebox::float_mode() | glovebox::kFlushDenormals);
    volatile float smallest = std::numeric_limits<float>::min();
    expect(smallest / 2 == 0, "flushing", 0);
}

// A workspace that starts as rubbish.
struct Poisoned {
    char* data;
    explicit Poisoned(Size bytes) : data((char*)std::aligned_alloc(64, bytes)) {
        std::memset(data, 0xA5, bytes);
    }
    ~Poisoned() { std::free(data); }
};

template <class T>
T awkward() {
    using L = std::numeric_limits<T>;
    static constexpr T floats[] = {0, 1, T(0.5), L::min(), L::max(), L::denorm_min(), L::min() / 2,
                                   L::infinity(), L::quiet_NaN(), L::signaling_NaN()};
    static constexpr T integers[] = {0, 1, T(-1), 2, L::min(), L::max()};
    if constexpr (L::is_integer) return integers[generator() % std::size(integers)];
    const T value = floats[generator() % std::size(floats)];
    return generator() % 2 ? value : -value;
}

// Small numbers, of which about one in `rarity` is replaced by an awkward value. With 0, none is.
template <class T>
std::vector<T> values(Size count, unsigned rarity) {
    std::vector<T> found(count);
    for (T& value : found) {
        const unsigned bits = generator();
        value = rarity && bits % rarity == 0 ? awkward<T>() : T(bits >> 26) / 4 + 1;
    }
    return found;
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
    return a.size() == b.size() && (a.empty() || !std::memcmp(a.data(), b.data(), a.size() * sizeof(T)));
}
