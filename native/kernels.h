// Batched kernels over contiguous, row-major matrices. They know nothing of Python.
//
// Every kernel writes all of its outputs. A matrix that is singular, not positive definite or not
// finite gets NaN results, and does not affect the others in its batch.
#pragma once

#include "parallel.h"

namespace glovebox {

// Where to write each matrix's determinant, in whichever forms are not null. A zero pivot gives
// 0, -inf and 0. A matrix that is not finite gives NaN.
template <class T>
struct Determinants {
    T *sign, *log, *value;
};

// `a` is [count, n, n] with n > 0. `b` and `x` are [count, n, m]. The team may share each matrix,
// and its size changes no bit of a result.
template <class T>
struct Kernels {
    void (*invert)(Size count, Size n, const T* a, T* inverse, Determinants<T>, Team);
    // The determinant times the inverse, or its limit: only a matrix that is not finite gives NaN.
    void (*adjugate)(Size count, Size n, const T* a, T* adjugate, Team);
    // With m = 0, only the determinants.
    void (*solve)(Size count, Size n, Size m, const T* a, const T* b, T* x, Determinants<T>, Team);
    // These two read one triangle of `a`.
    void (*cholesky)(Size count, Size n, const T* a, T* lower, Team);
    void (*solve_triangular)(Size count, Size n, Size m, bool lower, const T* a, const T* b, T* x, Team);
};

// kernels.cpp is compiled once for each instruction set, and defines one of these each time.
struct Target {
    const char* name;
    Kernels<float> float32;
    Kernels<double> float64;
};

extern const Target baseline, avx2, avx512;

}  // namespace glovebox
