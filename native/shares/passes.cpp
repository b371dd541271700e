// The kernels of passes.h. Compiled once for each TARGET, with that target's VECTOR_BYTES.
#include "passes.h"

#include "../simd.h"

namespace glovebox {
namespace {

using Doubles = Vector<double>;
constexpr Size kWidth = kLanes<double>;
// As many elements as a vector of doubles has.
template <class T>
using Few = typename VectorOf<T, kWidth * sizeof(T)>::Type;

// The first `count` lanes come from memory, and the others are zero.
template <class T>
ALWAYS_INLINE Doubles widen(const T* from, Size count) {
    Few<T> few = {};
    __builtin_memcpy(&few, from, count * sizeof(T));
    // Lane by lane, which GCC turns into one instruction. A conversion of the whole takes three.
    Doubles wide;
    UNROLL for (Size lane = 0; lane < kWidth; ++lane) wide[lane] = few[lane];
    return wide;
}

template <class T, class From>
ALWAYS_INLINE void narrow(T* to, From values, Size count) {
    const Few<T> few = __builtin_convertvector(values, Few<T>);
    __builtin_memcpy(to, &few, count * sizeof(T));
}

template <class Visit>
ALWAYS_INLINE void along(Size size, Visit visit) {
    Size at = 0;
    for (; at + kWidth <= size; at += kWidth) visit(at, kWidth);
    if (at < size) visit(at, size - at);
}

template <bool SkipNaN>
void squares(Rows<const float> x, bool down, const double* weights, double* sums) {
    const auto square = [](Doubles value) LAMBDA_INLINE {
        if constexpr (SkipNaN) value = (Doubles)((Mask<double>)value & (value == value));
        return value * value;
    };
    for (Size i = 0; i < x.rows; ++i) {
        const float* row = x.data + i * x.stride;
        if (down) {
            const Doubles weight = splat(weights[i]);
            along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
                narrow(sums + j, widen(sums + j, n) + square(widen(row + j, n) * weight), n);
            });
            continue;
        }
        Doubles a = {}, b = {}, c = {};  // Three accumulators in rotation hide addition latency.
        along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
            const Doubles sum = a + square(widen(row + j, n) * widen(weights + j, n));
            a = b, b = c, c = sum;
        });
        sums[i] += fold<double>(a + b + c, [](Doubles p, Doubles q) { return p + q; })[0];
    }
}

void add_squares(Rows<const float> x, bool down, bool skip_nan, const double* weights, double* sums) {
    (skip_nan ? squares<true> : squares<false>)(x, down, weights, sums);
}

ALWAYS_INLINE std::uint64_t times(std::int32_t a, std::int32_t b) { return std::int64_t(a) * b; }
ALWAYS_INLINE std::uint64_t times(std::int32_t a, std::int64_t b) { return std::uint64_t(a) * b; }

template <class T>
void add_products(Rows<const std::int32_t> x, bool down, const T* __restrict weights,
                  std::uint64_t* __restrict sums) {
    for (Size i = 0; i < x.rows; ++i) {
        const std::int32_t* row = x.data + i * x.stride;
        if (down) {
            for (Size j = 0; j < x.columns; ++j) sums[j] += times(row[j], weights[i]);
        } else {
            std::uint64_t sum = 0;
            for (Size j = 0; j < x.columns; ++j) sum += times(row[j], weights[j]);
            sums[i] += sum;
        }
    }
}

void to_integers(Rows<const float> x, const double* rows, const double* columns,
                 Rows<std::int32_t> out) {
    // Adding this, and taking it away again, rounds to the nearest integer.
    constexpr double kRounder = 0x1.8p52;
    for (Size i = 0; i < x.rows; ++i) {
        const Doubles scale = splat(rows[i]);
        const float* from = x.data + i * x.stride;
        std::int32_t* to = out.data + i * out.stride;
        along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
            const Doubles value = widen(from + j, n) * scale * widen(columns + j, n);
            const auto kept = (Doubles)((Mask<double>)value & (magnitude<double>(value) < 0x1p30));
            narrow(to + j, kept + kRounder - kRounder, n);
        });
    }
}

void to_floats(Rows<const std::int32_t> x, const double* rows, const double* columns, bool add,
               Rows<float> out) {
    for (Size i = 0; i < x.rows; ++i) {
        const Doubles scale = splat(rows[i]);
        const std::int32_t* from = x.data + i * x.stride;
        float* to = out.data + i * out.stride;
        along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
            const Doubles value = widen(from + j, n) * scale * widen(columns + j, n);
            narrow(to + j, add ? value + widen(to + j, n) : value, n);
        });
    }
}

}  // namespace

const Passes passes::TARGET = {
    add_squares, add_products<std::int32_t>, add_products<std::int64_t>, to_integers, to_floats};

}  // namespace glovebox
