// The part of CUDA C++ that invert.cu uses, for a host compiler. host_blocks.cpp runs the threads.

#define __device__
#define __global__
#define __shared__
#define __launch_bounds__(...)
#define __align__(bytes)

struct Index {
    unsigned x;
};
extern Index threadIdx, blockIdx;

double exchange_in_warp(double value, int lane);
unsigned __ballot_sync(unsigned mask, int vote);
int __syncthreads_count(int vote);
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline void __syncthreads() { __syncthreads_count(0); }

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width) {
    return (T)exchange_in_warp(value, threadIdx.x % 32 / width * width + lane % width);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int width) {
    return __shfl_sync(mask, value, (threadIdx.x % width) ^ distance, width);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline float fabs(float x) { return __builtin_fabsf(x); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
extern "C" double fabs(double), fma(double, double, double), log(double);
extern "C" double frexp(double, int*), ldexp(double, int);
