// A fused chain of elementwise ops, in one pass over memory.
//
// Nothing is compiled at run time. The chain is interpreted, one op at a time, over a group of
// vectors, so each op rounds just as it would alone. An op's result stays in the processor's
// registers for the next op, and is stored only if another needs it. Dense operands are used where
// they lie. The others are copied, a tile at a time, to and from memory that stays in the L1 cache.
#pragma once

#include "apply.h"
#include "walk.h"

namespace glovebox {
namespace {
namespace map {

constexpr Size kTileBytes = 4096, kWriteAhead = 2048;
// A tile and a group. Not a power of two, or all would compete for the same sets of the cache.
constexpr Size kRegisterBytes = kTileBytes + kGroupVectors * VECTOR_BYTES + 64;

inline bool is_scalar(const Walk& walk) { return walk.rank == 1 && !inner_stride(walk); }

// Whether every tile of an operand is the same, as a bias's are if its length divides a tile's.
inline bool repeats(const Walk& walk, Size tile) {
    return !walk.axes->stride && tile % (walk.size / walk.axes->size) == 0;
}

// A byte is a boolean. Any other value keeps its bits, or as many of the lowest as there is room for.
template <class To, class From>
ALWAYS_INLINE To convert(From value) {
    if constexpr (sizeof(From) == 1) return To((0 - std::int32_t(value)) >> 31);
    else if constexpr (sizeof(To) == 1) return value & 1;
    else return To(value);
}

// Copies dense runs. The processor does not foresee short ones, so the next tile's are prefetched.
template <class T>
void read_runs(T* to, const T* from, const Walk& walk, Size first, Size count) {
    constexpr Size line = 64 / sizeof(T), chunk = 2 * line;
    const Size next = first + count;
    const Size ahead = next < walk.size ? offset_of(walk, next) - offset_of(walk, first) : 0;
    runs(walk, first, count, [=](Size offset, Size done, Size length) LAMBDA_INLINE {
        const T* in = from + offset;
        T* out = to + done;
        _Pragma("GCC unroll 1") for (; length >= chunk; length -= chunk, in += chunk, out += chunk) {
            UNROLL for (Size i = 0; i < chunk; i += line) __builtin_prefetch(in + ahead + i);
            UNROLL for (Size i = 0; i < chunk; i += kLanes<T>) store(out + i, load(in + i));
        }
        if (length) copy_run(out, in, length);
    });
}

template <class T, class Stored>
void read(T* __restrict to, const Stored* from, const Walk& walk, Size first, Size count) {
    const Size stride = inner_stride(walk);
    if constexpr (sizeof(Stored) == sizeof(T))
        if (stride == 1) return read_runs(to, from, walk, first, count);
    runs(walk, first, count, [=](Size offset, Size done, Size length) LAMBDA_INLINE {
        const Stored* __restrict run = from + offset;
        if (stride == 0) {
            fill_run(to + done, convert<T>(*run), length);
        } else if (stride != 1) {
            for (Size i = 0; i < length; ++i) to[done + i] = convert<T>(run[i * stride]);
        } else {
            for (Size i = 0; i < length; ++i) to[done + i] = convert<T>(run[i]);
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

// Where a value lies, for the group at element i of the map: at base + (i & mask), in bytes.
struct Address {
    char* base;
    Size mask;
};

// One op. `a` has no base if the accumulator holds it already, and `to` none if it need not be stored.
struct Instruction {
    Address a, b, c, to;
    Opcode opcode;
};
static_assert(kRegisters * kRegisterBytes + kMaxOps * sizeof(Instruction) <= kScratchBytes);

constexpr bool commutes(Opcode opcode) { return opcode == kAdd || opcode == kMultiply || opcode == kAnd; }

// The operands that are used where they lie, as bits: first by register, then by result.
struct InPlace {
    std::uint64_t reads = 0, writes = 0;
};

// Turns a step's code into instructions. Unless `whole`, the group is partial, and all is copied.
template <class T>
InPlace decode(const Step& step, const Part& part, bool whole, Instruction* instructions) {
    const auto own = [&](int index, Size mask) {
        return Address{part.scratch + index * kRegisterBytes, mask};
    };
    const auto is_direct = [&](const Operand& x) {
        return whole && x.width == sizeof(T) && is_dense(x.columns);
    };
    int last_read[kRegisters], last_set[kRegisters];
    for (int i = 0; i < kRegisters; ++i) last_read[i] = last_set[i] = -1;
    for (int op = 0; op < step.length; ++op) {
        const Code& code = step.code[op];
        last_read[code.a] = last_read[code.b] = last_read[code.c] = last_set[code.to] = op;
    }
    InPlace in_place;
    Address now[kRegisters], results[kRegisters] = {};
    for (int i = 0; i < step.reads; ++i) {
        const Operand& x = step.operands[i];
        in_place.reads |= std::uint64_t(is_direct(x)) << i;
        now[i] = is_direct(x) ? Address{(char*)start<T>(x, part), -1}
                              : own(i, is_scalar(x.columns) ? 0 : kTileBytes - 1);
    }
    for (int i = 0; i < step.writes; ++i) {
        const Operand& y = step.operands[step.reads + i];
        const int result = step.results[i];
        bool direct = is_direct(y);
        for (int j = 0; j < step.reads; ++j)
            direct &= step.operands[j].buffer != y.buffer || last_read[j] <= last_set[result];
        in_place.writes |= std::uint64_t(direct) << i;
        results[result] = direct ? Address{(char*)start<T>(y, part), -1} : own(result, kTileBytes - 1);
    }
    // A value is stored once an op is found to read it from memory.
    Instruction* maker[kRegisters] = {};
    const auto stored = [&](int index) { return maker[index] ? maker[index]->to = now[index] : now[index]; };
    for (int op = 0, held = -1; op < step.length; ++op) {
        const Code& code = step.code[op];
        const bool swaps = commutes(code.opcode) && code.b == held;
        const int a = swaps ? code.b : code.a, b = swaps ? code.a : code.b;
        Instruction& next = instructions[op];
        next.opcode = code.opcode;
        next.a = a == held ? Address{} : stored(a);
        next.b = arity(code.opcode) > 1 ? stored(b) : own(0, 0);
        next.c = arity(code.opcode) > 2 ? stored(code.c) : own(0, 0);
        next.to = last_set[code.to] == op ? results[code.to] : Address{};
        // A register's spare group, after its tile, takes the values that are not results.
        now[code.to] = next.to.base ? next.to : Address{own(code.to, 0).base + kTileBytes, 0};
        maker[held = code.to] = &next;
    }
    return in_place;
}

template <class T>
__attribute__((noinline)) void interpret(const Instruction* code, const Instruction* end, Size first,
                                         Size count) {
    Accumulator<T> x = {};
    for (Size at = first * sizeof(T); count > 0; count -= kGroup<T>, at += sizeof x) {
        const auto find = [at](const Address& y) LAMBDA_INLINE { return (T*)(y.base + (at & y.mask)); };
        for (const Instruction* op = code; op < end; ++op) {
            if (op->a.base) load_group(x, find(op->a));
            apply(op->opcode, x, find(op->b), find(op->c), smaller(count, kGroup<T>));
            if (!op->to.base) continue;
            T* to = find(op->to);
            store_group(to, x);
            if (op->to.mask >= 0) continue;  // In the scratch memory.
            UNROLL for (Size i = 0; i < Size(sizeof x); i += 64)
                prefetch_to_write((char*)to + kWriteAhead + i);
        }
    }
}

// Runs the map on a range, which has only whole groups or else is less than one.
template <class T>
void run_range(const Step& step, const Part& part, Range range) {
    constexpr Size tile = kTileBytes / sizeof(T);
    const auto own = [&](int index) { return (T*)(part.scratch + index * kRegisterBytes); };
    const bool whole = range.last - range.first >= kGroup<T>;
    Instruction* code = (Instruction*)own(kRegisters);
    const InPlace in_place = decode<T>(step, part, whole, code);
    for (Size first = range.first; first < range.last; first += tile) {
        const Size count = smaller(tile, range.last - first);
        for (int i = 0; i < step.reads; ++i) {
            const Operand& x = step.operands[i];
            if (in_place.reads >> i & 1 || (first > range.first && repeats(x.columns, tile))) continue;
            // Ops run on whole groups. Zero the unused lanes, which hold an earlier step's values.
            if (!whole) store_group(own(i), Accumulator<T>{});
            const Size wanted = is_scalar(x.columns) ? smaller(count, kGroup<T>) : count;
            if (x.width == 1) read(own(i), start<std::uint8_t>(x, part), x.columns, first, wanted);
            else if (x.width == 4) read(own(i), start<std::uint32_t>(x, part), x.columns, first, wanted);
            else read(own(i), start<T>(x, part), x.columns, first, wanted);
        }
        interpret<T>(code, code + step.length, whole ? first : 0, count);
        for (int i = 0; i < step.writes; ++i) {
            if (in_place.writes >> i & 1) continue;
            const Operand& y = step.operands[step.reads + i];
            const T* result = own(step.results[i]);
            if (y.width == 1) write(start<std::uint8_t>(y, part), result, y.columns, first, count);
            else if (y.width == 4) write(start<std::uint32_t>(y, part), result, y.columns, first, count);
            else write(start<T>(y, part), result, y.columns, first, count);
        }
    }
}

// An output may alias an input: no element is written before its last read.
template <class T>
void run(const Step& step, const Part& part) {
    const Size size = step.operands[step.reads].columns.size;
    const Range range = share(size, kTileBytes / sizeof(T), part.index, part.count);
    const Size whole = range.last - (range.last - range.first) % kGroup<T>;
    if (range.first < whole) run_range<T>(step, part, {range.first, whole});
    if (whole < range.last) run_range<T>(step, part, {whole, range.last});
}

}  // namespace map
}  // namespace
}  // namespace glovebox
