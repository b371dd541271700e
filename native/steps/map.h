// A fused chain of elementwise ops, in one pass over memory.
//
// Nothing is compiled at run time. The chain is interpreted, one op at a time, over a tile that
// stays in the L1 cache, so each op rounds just as it would alone.
#pragma once

#include "apply.h"
#include "walk.h"

namespace glovebox {
namespace {
namespace map {

constexpr Size kTileBytes = 2048;
// Not a power of two, or all registers would compete for the same sets of the cache.
constexpr Size kRegisterBytes = kTileBytes + 64;
static_assert(kRegisters * kRegisterBytes <= kScratchBytes);

// A byte is a boolean. Any other value keeps its bits, or as many of the lowest as there is room for.
template <class To, class From>
ALWAYS_INLINE To convert(From value) {
    if constexpr (sizeof(From) == 1) return To((0 - std::int32_t(value)) >> 31);
    else if constexpr (sizeof(To) == 1) return value & 1;
    else return To(value);
}

template <class T, class Stored>
void read(T* __restrict to, const Stored* from, const Walk& walk, Size first, Size count) {
    const Size stride = inner_stride(walk);
    runs(walk, first, count, [=](Size offset, Size done, Size length) LAMBDA_INLINE {
        const Stored* __restrict run = from + offset;
        if (stride == 0) {
            const T value = convert<T>(*run);
            for (Size i = 0; i < length; ++i) to[done + i] = value;
        } else if (stride != 1) {
            for (Size i = 0; i < length; ++i) to[done + i] = convert<T>(run[i * stride]);
        } else if constexpr (sizeof(Stored) < sizeof(T)) {
            for (Size i = 0; i < length; ++i) to[done + i] = convert<T>(run[i]);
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
        if (stride != 1) {
            for (Size i = 0; i < length; ++i) run[i * stride] = convert<Stored>(from[done + i]);
        } else if constexpr (sizeof(Stored) < sizeof(T)) {
            for (Size i = 0; i < length; ++i) run[i] = convert<Stored>(from[done + i]);
        } else {
            copy_run(run, from + done, length);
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
        else if (x.width == 4) read(own(index), start<std::uint32_t>(x, part), x.columns, first, count);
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
            else if (y.width == 4) write(start<std::uint32_t>(y, part), result, y.columns, first, count);
            else write(start<T>(y, part), result, y.columns, first, count);
        }
    }
}

}  // namespace map
}  // namespace
}  // namespace glovebox
