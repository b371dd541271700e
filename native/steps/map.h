// A fused chain of elementwise ops, in one pass over memory.
//
// Nothing is compiled at run time. The chain is interpreted, one op at a time, over a tile that
// stays in the L1 cache, so each op rounds just as it would alone.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "functions.h"
#include "walk.h"

namespace glovebox {
namespace {
namespace map {

constexpr Size kTileBytes = 2048;
// Not a power of two, or all registers would compete for the same sets of the cache.
constexpr Size kRegisterBytes = kTileBytes + 64;
static_assert(kRegisters * kRegisterBytes <= kScratchBytes);
template <class T>
constexpr Size kGroup = 4 * kLanes<T>;

// A register that holds a broadcast scalar has a step of 0.
template <class T>
struct Source {
    const T* at;
    Size step;
};

template <class T, class Function>
ALWAYS_INLINE void each(T* to, Size count, Source<T> a, Source<T> b, Source<T> c, Function f) {
    for (T* end = to + count; to < end; to += kGroup<T>) {
        UNROLL for (Size i = 0; i < kGroup<T>; i += kLanes<T>)
            store(to + i, f(load(a.at + i), load(b.at + i), load(c.at + i)));
        a.at += a.step, b.at += b.step, c.at += c.step;
    }
}

template <class T>
ALWAYS_INLINE Vector<T> square_root(Vector<T> x) {
#if defined(__AVX512F__) && VECTOR_BYTES == 64
    if constexpr (sizeof(T) == 4) return _mm512_maskz_sqrt_ps(-1, x);
    else return _mm512_maskz_sqrt_pd(-1, x);
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    if constexpr (sizeof(T) == 4) return _mm256_sqrt_ps(x);
    else return _mm256_sqrt_pd(x);
#else
    UNROLL for (Size lane = 0; lane < kLanes<T>; ++lane) x[lane] = root(x[lane]);
    return x;
#endif
}

template <class T>
void apply(Opcode opcode, T* to, Size count, Source<T> x, Source<T> y, Source<T> z) {
    using V = Vector<T>;
    const V zero = {}, one = splat<T>(1);
#define CASE(name, result) \
    case name:             \
        return each(to, count, x, y, z, [=](V a, [[maybe_unused]] V b, [[maybe_unused]] V c) \
                                            LAMBDA_INLINE -> V { return result; })
    if constexpr (sizeof(T) == 4) switch (opcode) {
        CASE(kExp, functions::exp(a));
        CASE(kTanh, functions::tanh(a));
        CASE(kSigmoid, functions::sigmoid(a));
        CASE(kErf, functions::erf(a));
        CASE(kErfc, functions::erfc(a));
        default: break;
    }
    switch (opcode) {
        CASE(kCopy, a);
        CASE(kAdd, a + b);
        CASE(kSubtract, a - b);
        CASE(kMultiply, a * b);
        CASE(kDivide, a / b);
        CASE(kMaximum, (a > b) | (a != a) ? a : b);
        CASE(kMinimum, (a < b) | (a != a) ? a : b);
        CASE(kNegative, -a);
        CASE(kAbs, magnitude<T>(a));
        CASE(kSqrt, square_root<T>(a));
        CASE(kRelu, a <= 0 ? zero : a);
        CASE(kEqual, a == b ? one : zero);
        CASE(kNotEqual, a != b ? one : zero);
        CASE(kLess, a < b ? one : zero);
        CASE(kLessEqual, a <= b ? one : zero);
        CASE(kIsFinite, a - a == 0 ? one : zero);
        CASE(kNonZero, a != 0 ? one : zero);
        CASE(kNot, one - a);
        CASE(kMask, b != 0 ? a : zero);
        CASE(kWhere, a != 0 ? b : c);
        default: break;
    }
#undef CASE
}

// A narrower value is converted. Any other keeps its bits, so integers can be copied as floats.
template <class T, class Stored>
void read(T* __restrict to, const Stored* from, const Walk& walk, Size first, Size count) {
    const Size stride = inner_stride(walk);
    runs(walk, first, count, [=](Size offset, Size done, Size length) LAMBDA_INLINE {
        const Stored* __restrict run = from + offset;
        if (stride == 0) {
            const T value = *run;
            for (Size i = 0; i < length; ++i) to[done + i] = value;
        } else if (stride != 1) {
            for (Size i = 0; i < length; ++i) to[done + i] = run[i * stride];
        } else if constexpr (sizeof(Stored) < sizeof(T)) {
            for (Size i = 0; i < length; ++i) to[done + i] = run[i];
        } else {
            copy_run(to + done, run, length);
        }
    });
}

template <class T, class Stored>
void write(Stored* to, const T* __restrict from, const Walk& walk, Size first, Size count) {
    const Size stride = inner_stride(walk);
    runs(walk, first, count, [=](Size offset, Size done, Size length) LAMBDA_INLINE {
        Stored* __restrict run = to + offset;
        if constexpr (sizeof(Stored) == 1) {
            if (stride == 1) for (Size i = 0; i < length; ++i) run[i] = from[done + i] != 0;
            else for (Size i = 0; i < length; ++i) run[i * stride] = from[done + i] != 0;
        } else {
            if (stride == 1) copy_run(run, from + done, length);
            else for (Size i = 0; i < length; ++i) run[i * stride] = from[done + i];
        }
    });
}

// A tile's results are written after all its reads, so an output may alias an input.
template <class T>
void run(const Step& step, const Part& part) {
    constexpr Size tile = kTileBytes / sizeof(T);
    const auto own = [&](int index) { return (T*)(part.scratch + index * kRegisterBytes); };
    const auto fetch = [&](int index, Size first, Size count) {
        const Operand& x = step.operands[index];
        if (x.width == 1) read(own(index), start<std::uint8_t>(x, part), x.columns, first, count);
        else if (x.width == 4) read(own(index), start<float>(x, part), x.columns, first, count);
        else read(own(index), start<T>(x, part), x.columns, first, count);
    };
    const Operand* outputs = step.operands + step.reads;
    const Range range = share(outputs->columns.size, tile, part.index, part.count);
    Source<T> registers[kRegisters];
    for (int i = 0; i < kRegisters; ++i) registers[i] = {own(i), kGroup<T>};
    for (int i = 0; i < step.reads; ++i)
        if (const Walk& walk = step.operands[i].columns; walk.rank == 1 && !inner_stride(walk))
            fetch(i, 0, kGroup<T>), registers[i].step = 0;

    for (Size first = range.first; first < range.last; first += tile) {
        const Size count = smaller(tile, range.last - first);
        // Only whole groups of vectors can be read or written in place, without a copy.
        const auto is_direct = [&](const Operand& x) {
            return x.width == sizeof(T) && is_dense(x.columns) && count % kGroup<T> == 0;
        };
        for (int i = 0; i < step.reads; ++i) {
            if (!registers[i].step) continue;
            const bool direct = is_direct(step.operands[i]);
            registers[i].at = direct ? start<T>(step.operands[i], part) + first : own(i);
            if (direct) continue;
            // Ops run on whole groups. Zero the unused lanes, which hold an earlier step's values.
            if (const Size used = count % kGroup<T>)
                UNROLL for (Size j = 0; j < kGroup<T>; j += kLanes<T>)
                    store(own(i) + count - used + j, Vector<T>{});
            fetch(i, first, count);
        }
        // The last op gives the last result.
        const bool written = is_direct(outputs[step.writes - 1]);
        for (const Code *code = step.code, *last = code + step.length - 1; code <= last; ++code) {
            T* to = own(code->to);
            if (written && code == last) to = start<T>(outputs[step.writes - 1], part) + first;
            apply(code->opcode, to, count, registers[code->a], registers[code->b],
                  registers[code->c]);
        }
        for (int i = 0; i < step.writes - written; ++i) {
            const Operand& y = outputs[i];
            const T* result = own(step.results[i]);
            if (y.width == 1) write(start<std::uint8_t>(y, part), result, y.columns, first, count);
            else write(start<T>(y, part), result, y.columns, first, count);
        }
    }
}

}  // namespace map
}  // namespace
}  // namespace glovebox
