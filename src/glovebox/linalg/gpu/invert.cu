// Determinants and inverses of row-major matrices, by Gauss-Jordan elimination with row pivoting.
//
// Rows never move. Step k picks a pivot row p, clears column k in every other row, and reuses that
// column for column p of the identity. So at the end, entry j of the row picked at step k is entry
// (k, the row picked at step j) of the inverse.
//
// Multipliers come from a division, so that a copy of the pivot row becomes exactly zero.
// Every thread reaches every shuffle and barrier, whatever the values.
//
// NVRTC compiles this file, so it includes nothing. kernels.py defines:
//   REAL     float or double
//   INVERT   0 if only determinants are wanted; `inverses` is then never touched
//   THREADS  per block, a multiple of 32
//   N, LANES for invert_in_registers: the size, and the power of two that holds it
//   MAX_N    for invert_in_shared: the largest size, a multiple of 32 and at most THREADS

typedef REAL real;

extern __shared__ double workspace[];

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

__device__ inline real not_a_number() { return (real)__longlong_as_double(0x7ff8000000000000LL); }

// The product of the pivots, with its exponent apart so that it cannot overflow.
struct Determinant {
    double mantissa = 1;  // Each factor is in [1, 2).
    int exponent = 0;
    bool singular = false;

    __device__ void multiply(real pivot, bool negate) {
        int power = 0;
        mantissa *= frexp((double)pivot, &power) * (negate ? -2 : 2);
        exponent += power - 1;
        singular |= pivot == 0;
    }

    // A pivot that overflowed on the way leaves no usable inverse either.
    __device__ bool is_regular() const { return !singular && isfinite(mantissa); }

    __device__ void store(bool finite, real* sign, real* logdet, real* det) const {
        if (!finite || (!singular && !isfinite(mantissa))) {
            *sign = *logdet = *det = not_a_number();
        } else if (singular) {
            *sign = *det = 0;
            *logdet = (real)log(0.0);
        } else {
            const double value = ldexp(mantissa, exponent);
            const int apart = -800 < exponent && exponent < 800 ? 0 : exponent;
            *sign = mantissa < 0 ? -1 : 1;
            *logdet = (real)(log(fabs(apart ? mantissa : value)) + apart * 0.6931471805599453);
            *det = (real)value;
        }
    }
};

// A bid to be the pivot. Sizes are never NaN, so all lanes agree on a winner, and it is a real row.
struct Candidate {
    real size = -1;
    int index = 0;

    __device__ void consider(real other_size, int other_index) {
        if (other_size > size || (other_size == size && other_index < index)) {
            size = other_size;
            index = other_index;
        }
    }

    __device__ void offer(real value, int at) { consider(value == value ? fabs(value) : 0, at); }

    __device__ int winner(int lanes) {
#pragma unroll
        for (int distance = lanes / 2; distance > 0; distance /= 2) {
            const real other_size = __shfl_xor_sync(WHOLE_WARP, size, distance, lanes);
            const int other_index = __shfl_xor_sync(WHOLE_WARP, index, distance, lanes);
            consider(other_size, other_index);
        }
        return index;
    }
};

#ifdef N

// LANES lanes to a matrix, one row to a lane. Shared memory only stages loads and stores, so that
// they are coalesced: THREADS / LANES matrices, with rows of N | 1 to spread them over the banks.
extern "C" __global__ void __launch_bounds__(THREADS) invert_in_registers(
    const real* __restrict__ matrices, real* __restrict__ inverses, real* signs, real* logdets,
    real* dets, long long count, int) {
    constexpr int PER_BLOCK = THREADS / LANES, PITCH = N | 1;
    const int thread = threadIdx.x, slot = thread / LANES, lane = thread % LANES;
    const long long first = (long long)blockIdx.x * PER_BLOCK;
    const int present = count - first < PER_BLOCK ? (int)(count - first) : PER_BLOCK;
    const bool has_row = slot < present && lane < N;
    real* const stage = (real*)workspace;
    real* const matrix = stage + slot * N * PITCH;

    for (int e = thread; e < present * N * N; e += THREADS)
        stage[e / N * PITCH + e % N] = matrices[first * N * N + e];
    __syncthreads();

    real row[N];
    int finite = 1;
#pragma unroll
    for (int j = 0; j < N; ++j) {
        row[j] = has_row ? matrix[lane * PITCH + j] : 0;
        finite &= isfinite(row[j]) ? 1 : 0;
    }
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        finite &= __shfl_xor_sync(WHOLE_WARP, finite, distance, LANES);

    Determinant determinant;
    unsigned waiting = WHOLE_WARP >> (WARP - N);  // A bit for each row not yet picked.
    int own_step = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) {
        Candidate candidate;
        if (waiting >> lane & 1) candidate.offer(row[k], lane);
        const int p = candidate.winner(LANES);
        const bool picked = lane == p;
        const real pivot = __shfl_sync(WHOLE_WARP, row[k], p, LANES);
        // Moving row p ahead of the waiting rows above it takes one swap for each.
        determinant.multiply(pivot, __popc(waiting & ((1u << p) - 1)) & 1);
        waiting &= ~(1u << p);
        if (picked) own_step = k;

        const real factor = (picked ? 1 : -row[k]) / pivot;
#pragma unroll
        for (int j = 0; j < N; ++j) {
            if (INVERT ? j != k : j > k) {
                const real above = __shfl_sync(WHOLE_WARP, row[j], p, LANES);
                row[j] = fma(factor, above, picked ? (real)0 : row[j]);
            }
        }
        row[k] = factor;
    }

    const long long which = first + slot;
    if (slot < present && lane == 0)
        determinant.store(finite, signs + which, logdets + which, dets + which);
    if (!INVERT) return;

    // Lane i knows the step at which row i was picked. Entry j belongs in the column whose step is
    // j, so each lane stores its row as it is, and the copy out reads the columns in that order.
    int* const steps = (int*)(stage + PER_BLOCK * N * PITCH);
    const bool spoiled = !finite || !determinant.is_regular();
    __syncthreads();
    if (has_row) {
        steps[slot * N + lane] = own_step;
#pragma unroll
        for (int j = 0; j < N; ++j)
            matrix[own_step * PITCH + j] = spoiled ? not_a_number() : row[j];
    }
    __syncthreads();
    for (int e = thread; e < present * N * N; e += THREADS)
        inverses[first * N * N + e] = stage[e / N * PITCH + steps[e / (N * N) * N + e % N]];
}

#else

// One block to a matrix, one warp to a row at a time. Shared memory holds n rows of n | 1, then n
// factors, then two arrays of n ints. Without the bound of 4 blocks, the compiler aims for more and
// spills registers.
extern "C" __global__ void __launch_bounds__(THREADS, 4) invert_in_shared(
    const real* __restrict__ matrices, real* __restrict__ inverses, real* signs, real* logdets,
    real* dets, long long, int n) {
    constexpr int WARPS = THREADS / WARP, PER_LANE = MAX_N / WARP;
    const int thread = threadIdx.x, warp = thread / WARP, lane = thread % WARP, pitch = n | 1;
    const long long which = blockIdx.x, start = which * n * n;
    real* const matrix = (real*)workspace;
    real* const factors = matrix + n * pitch;
    int* const order = (int*)(factors + n);  // The rows picked so far, then those that wait.
    int* const steps = order + n;

    int flawed = 0;
    for (int i = warp; i < n; i += WARPS) {
        for (int j = lane; j < n; j += WARP) {
            const real value = matrices[start + i * n + j];
            matrix[i * pitch + j] = value;
            flawed |= isfinite(value) ? 0 : 1;
        }
    }
    if (thread < n) order[thread] = thread;
    const bool finite = !__syncthreads_or(flawed);

    Determinant determinant;
    for (int k = 0; k < n; ++k) {
        // Every warp finds the pivot for itself, which saves a barrier.
        Candidate candidate;
        for (int i = k + lane; i < n; i += WARP) candidate.offer(matrix[order[i] * pitch + k], i);
        const int place = candidate.winner(WARP), p = order[place];
        const real pivot = matrix[p * pitch + k];
        determinant.multiply(pivot, place != k);

        real above[PER_LANE];
#pragma unroll
        for (int c = 0; c < PER_LANE; ++c) {
            const int j = c * WARP + lane;
            above[c] = j < n ? matrix[p * pitch + j] : 0;
        }
        if (thread < n) {
            const int i = order[thread];
            const bool finished = !INVERT && (thread < k || i == p);
            factors[i] = finished ? 0 : (i == p ? 1 : -matrix[i * pitch + k]) / pivot;
        }
        __syncthreads();

        if (thread == 0) {
            order[place] = order[k];
            order[k] = p;
            steps[p] = k;
        }
        for (int i = warp; i < n; i += WARPS) {
            const real factor = factors[i];
            if (!INVERT && factor == 0) continue;
#pragma unroll
            for (int c = 0; c < PER_LANE; ++c) {
                const int j = c * WARP + lane;
                if (j < n && (INVERT || j > k)) {
                    real& entry = matrix[i * pitch + j];
                    entry = j == k ? factor : fma(factor, above[c], i == p ? (real)0 : entry);
                }
            }
        }
        __syncthreads();
    }

    if (thread == 0) determinant.store(finite, signs + which, logdets + which, dets + which);
    if (!INVERT) return;

    const bool spoiled = !finite || !determinant.is_regular();
    for (int i = warp; i < n; i += WARPS) {
        const real* const row = matrix + order[i] * pitch;
        for (int j = lane; j < n; j += WARP)
            inverses[start + i * n + j] = spoiled ? not_a_number() : row[steps[j]];
    }
}

#endif
