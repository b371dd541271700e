// The passes over a matrix that secret sharing needs. They know nothing of Python or of threads.
//
// None branches on an element, since workers can time the enclave. enclave/shares/numpy_passes.py
// says what each one computes.
#pragma once

#include <cstdint>

#include "../kernels.h"

namespace glovebox {

// Each row is contiguous. `stride` counts elements.
template <class T>
struct Rows {
    T* data;
    Size rows, columns, stride;
};

// Sums wrap modulo 2^64. There are kVectors rows of weights, and of sums.
constexpr Size kVectors = 2;
template <class T>
using AddChecksums = void (*)(Rows<const std::int32_t> x, bool down, Rows<const T> weights,
                              Rows<std::uint64_t> sums);

// The rows of what `bound` writes and `to_floats` reads.
enum Bound { kUnit, kNoise, kNorm, kMass, kGap, kBounds };

// With `down`, each column is summed and there is a weight for each row. Otherwise the reverse.
// passes.cpp is compiled once for each instruction set, and defines one of these each time.
struct Passes {
    void (*add_powers)(Rows<const float> x, bool down, bool squared, bool skip_nan,
                       const double* weights, double* sums);
    double (*bound)(Rows<const float> x, bool down, const double* weights, const double* units,
                    const double* norms, Size missing, Rows<double> out);
    AddChecksums<std::int32_t> add_narrow_checksums;
    AddChecksums<std::int64_t> add_wide_checksums;
    void (*to_integers)(Rows<const float> x, const double* rows, const double* columns,
                        Rows<std::int32_t> out);
    void (*to_floats)(Rows<const std::int32_t> x, Rows<const double> rows, Rows<const double> columns,
                      Rows<const float> local, bool add, Rows<float> out);
};

namespace passes {
extern const Passes baseline, avx2, avx512;
}

}  // namespace glovebox
