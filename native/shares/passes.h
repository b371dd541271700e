// The passes over a matrix that secret sharing needs. They know nothing of Python or of threads.
//
// No branch or address depends on an element, since workers and the host can time the enclave.
// enclave/shares/numpy_passes.py says what each one computes.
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

// The most terms of a product, as in planner/sharing.py, and the most that stay in the enclave.
constexpr Size kTile = 4096, kMostLocal = 64;

// The rows of what `measure` writes and `to_floats` reads.
enum Bound { kUnit, kNoise, kNorm, kMass, kGap, kBounds };

// With `down`, each column is summed and there is a weight for each row. Otherwise the reverse.
// passes.cpp is compiled once for each instruction set, and defines one of these each time.
struct Passes {
    void (*equilibrate)(Rows<const float> x, bool down, double* balance, double* factors);
    void (*choose)(Rows<const float> x, bool down, const double* balance, Size count, std::uint8_t* local);
    void (*take)(Rows<const float> x, bool down, const std::uint8_t* local, Rows<float> out);
    // `other_peak` may be null.
    double (*measure)(Rows<const float> x, bool down, double* weights, const std::uint8_t* local,
                      Size missing, const double* other_peak, double* scales, Rows<double> bounds);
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
