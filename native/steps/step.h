// One step of a planned program, as plain data. These kernels know nothing of Python or of threads.
//
// A step is cut into parts that may run at once. Its result has the same bits however it is cut.
#pragma once

#include <cstdint>

#include "../kernels.h"
#include "opcodes.h"

namespace glovebox {

// A tensor has at most 2^48 elements, and axes of size 1 are dropped.
constexpr int kMaxAxes = 48;
constexpr int kRegisters = 64, kMaxOps = 1024;
// What each thread needs to run any part.
constexpr Size kScratchBytes = 512 << 10;

struct Axis {
    Size size, stride;
};

// A strided order in which to visit `size` elements. It has at least one axis, the outermost first.
struct Walk {
    const Axis* axes;
    int rank;
    Size size;
};

// A stack of matrices in one of a run's buffers. `width` is in bytes, and 1 means booleans.
struct Operand {
    int buffer, width;
    Size offset;
    Walk stack, rows, columns;
};

struct Code {
    Opcode opcode;
    unsigned char to, a, b, c;
};

// A step's operands are its inputs, then its outputs. Each kind's comment lists them.
enum Kind {
    kMap,         // Registers start as the operands read, and `results` names those to write.
    kProduct,     // a, b, out
    kProductAdd,  // The same, added to out.
    kSum,         // x, out: each matrix's rows added up. Dense, as are all below.
    kGather,      // table, ids, out
    kScatterAdd,  // ids, rows, table
    kUniform,     // seed, out
    kNormal,      // seed, out
    kSquares,     // x, out: each float32 row's sum of squares, in float64.
    kObliviousGather,      // As kGather and kScatterAdd, at secret ids. See native/oblivious/.
    kObliviousScatterAdd,
};

struct Step {
    Kind kind;
    int width, reads, writes, length;
    const Operand* operands;
    const Code* code;
    const unsigned char* results;
};

struct Part {
    Size index, count;
    char* const* buffers;
    char* scratch;
};

// steps.cpp is compiled once for each instruction set, and defines one of these each time.
struct Stepper {
    // About how many nanoseconds one core takes, and the most parts that make sense.
    double (*cost)(const Step&);
    Size (*most_parts)(const Step&);
    void (*run)(const Step&, const Part&);
    void (*normal)(Size pairs, const std::uint64_t* words, double* out);
    // The width of the panels in which a product needs its second operand.
    Size panel_bytes;
};

namespace steppers {
extern const Stepper baseline, avx2, avx512;
}

}  // namespace glovebox
