// The passes over a matrix that secret sharing needs. They know nothing of Python or of threads.
//
// None branches on an element, since workers can time the enclave. enclave/shares/passes.py says
// what each one computes.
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

// Sums wrap modulo 2^64.
template <class T>
using AddProducts = void (*)(Rows<const std::int32_t> x, bool down, const T* weights,
                             std::uint64_t* sums);

// With `down`, each column is summed and there is a weight for each row. Otherwise the reverse.
// passes.cpp is compiled once for each instruction set, and defines one of these each time.
struct Passes {
    void (*add_squares)(Rows<const float> x, bool down, bool skip_nan, const double* weights,
                        double* sums);
    AddProducts<std::int32_t> add_narrow_products;
    AddProducts<std::int64_t> add_wide_products;
    void (*to_integers)(Rows<const float> x, const double* rows, const double* columns,
                        Rows<std::int32_t> out);
    void (*to_floats)(Rows<const std::int32_t> x, const double* rows, const double* columns,
                      bool add, Rows<float> out);
};

namespace passes {
extern const Passes baseline, avx2, avx512;
}

}  // namespace glovebox
