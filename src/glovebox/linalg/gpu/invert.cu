// Determinants and inverses of row-major matrices, by Gauss-Jordan elimination with row pivoting.
//
// Rows never move. Step k picks a pivot row p, clears column k in every other row, and reuses that
// column for column p of the identity. So at the end, entry j of the row picked at step k is entry
// (k, the row picked at step j) of the inverse. The three methods below take the same steps, and
// differ in where the entries wait.
//
// Multipliers come from a division, so that a copy of the pivot row becomes exactly zero.
// Every thread reaches every barrier, and every lane its warp's shuffles, whatever the values.
//
// NVRTC compiles this file, so it includes nothing. kernels.py defines:
//   REAL        float or double
//   INVERT      0 if only determinants are wanted; `inverses` is then never touched
//   THREADS     per block, a multiple of 32
//   N, LANES    for invert_in_warp: the size, and the power of two that holds it
//   N, BLOCKS   for invert_in_block: the size, and the blocks that a multiprocessor should hold
//   ROWS, WIDTH for the panel kernels: rows to a thread, and columns to a panel

typedef REAL real;
typedef unsigned long long Bid;

extern __shared__ __align__(16) double workspace[];

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

__device__ inline real not_a_number() { return (real)__longlong_as_double(0x7ff8000000000000LL); }

// The product of the pivots, with its exponent apart so that it cannot overflow.
struct Determinant {
    double mantissa = 1;  // Each factor is in [1, 2).
    int exponent = 0;
    int singular = 0;

    __device__ void multiply(double pivot) {
        int power = 0;
        mantissa *= 2 * frexp(pivot, &power);
        exponent += power - 1;
        singular |= pivot == 0;
    }

    // Gives each of the lanes the product of all of theirs.
    __device__ void merge(int lanes) {
#pragma unroll
        for (int distance = lanes / 2; distance > 0; distance /= 2) {
            mantissa *= __shfl_xor_sync(WHOLE_WARP, mantissa, distance, lanes);
            exponent += __shfl_xor_sync(WHOLE_WARP, exponent, distance, lanes);
            singular |= __shfl_xor_sync(WHOLE_WARP, singular, distance, lanes);
        }
    }

    // A whole warp calls this.
    __device__ void multiply_all(const real* pivots, int n) {
        Determinant part;
        for (int k = threadIdx.x % WARP; k < n; k += WARP) part.multiply(pivots[k]);
        exponent += part.exponent;
        singular |= part.singular;
        multiply(part.mantissa);
        merge(WARP);
    }

    // A pivot that overflowed on the way leaves no usable inverse either.
    __device__ bool is_regular() const { return !singular && isfinite(mantissa); }

    // An output that is not wanted is null.
    __device__ void store(bool finite, long long at, real* signs, real* logdets, real* dets) const {
        real sign = not_a_number(), logdet = sign, det = sign;
        if (finite && singular) {
            sign = det = 0;
            logdet = (real)log(0.0);
        } else if (finite && isfinite(mantissa)) {
            const double value = ldexp(mantissa, exponent);
            const int apart = -800 < exponent && exponent < 800 ? 0 : exponent;
            sign = mantissa < 0 ? -1 : 1;
            logdet = (real)(log(fabs(apart ? mantissa : value)) + apart * 0.6931471805599453);
            det = (real)value;
        }
        if (signs) signs[at] = sign;
        if (logdets) logdets[at] = logdet;
        if (dets) dets[at] = det;
    }
};

// A row's bid to be the pivot: the bits of its entry with the sign set, which sort as magnitudes do.
// A row that has been picked bids 0. Integers have no NaN, so the winner is always a waiting row.
__device__ inline Bid bid(float x) { return __float_as_uint(x) | 1u << 31; }
__device__ inline Bid bid(double x) { return (Bid)__double_as_longlong(x) | 1ull << 63; }

__device__ inline unsigned highest_word(unsigned word, int lanes) {
#if __CUDA_ARCH__ >= 800
    if (lanes == WARP) return __reduce_max_sync(WHOLE_WARP, word);
#endif
#pragma unroll
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        const unsigned other = __shfl_xor_sync(WHOLE_WARP, word, distance, lanes);
        word = other > word ? other : word;
    }
    return word;
}

__device__ inline Bid highest(Bid own, int lanes) {
    if (sizeof(real) == 4) return highest_word((unsigned)own, lanes);
    const unsigned upper = highest_word((unsigned)(own >> 32), lanes);
    return (Bid)upper << 32 | highest_word(own >> 32 == upper ? (unsigned)own : 0, lanes);
}

// The votes of this thread's group of lanes, a bit for each.
__device__ inline unsigned votes(bool vote, int lanes) {
    const int first = threadIdx.x % WARP / lanes * lanes;
    return __ballot_sync(WHOLE_WARP, vote) >> first & WHOLE_WARP >> (WARP - lanes);
}

__device__ inline int winner(Bid own, int lanes) {
    return __ffs(votes(own == highest(own, lanes), lanes)) - 1;
}

// What the pivot row is multiplied by before it is added to a row. Rows that only fill a warp
// divide 1, because dividing their zeros would send the warp down the division's slow path.
__device__ inline real multiplier(real entry, real pivot, bool picked_or_filler) {
    return (picked_or_filler ? 1 : -entry) / pivot;
}

#if defined(LANES)

// LANES lanes to a matrix, one row to a lane. Shared memory only stages loads and stores, so that
// they are coalesced: THREADS / LANES matrices, with rows of N | 1 to spread them over the banks.
extern "C" __global__ void __launch_bounds__(THREADS) invert_in_warp(
    const real* __restrict__ matrices, real* __restrict__ inverses, real* signs, real* logdets,
    real* dets, long long count) {
    constexpr int PER_BLOCK = THREADS / LANES, PITCH = N | 1;
    const int thread = threadIdx.x, slot = thread / LANES, lane = thread % LANES;
    const long long first = (long long)blockIdx.x * PER_BLOCK;
    const int present = count - first < PER_BLOCK ? (int)(count - first) : PER_BLOCK;
    const bool has_row = slot < present && lane < N;
    real* const stage = (real*)workspace;
    real* const matrix = stage + slot * N * PITCH;

    real row[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
        const int e = j * THREADS + thread;
        row[j] = e < present * N * N ? matrices[first * N * N + e] : 0;
    }
#pragma unroll
    for (int j = 0; j < N; ++j) {
        const unsigned e = j * THREADS + thread;
        if (e < PER_BLOCK * N * N) stage[e / N * PITCH + e % N] = row[j];
    }
    __syncthreads();

    bool flawed = false;
#pragma unroll
    for (int j = 0; j < N; ++j) {
        row[j] = has_row ? matrix[lane * PITCH + j] : 0;
        flawed |= !isfinite(row[j]);
    }
    const bool finite = !votes(flawed, LANES);

    bool waiting = lane < N;
    int own_step = 0;
    real own_pivot = 1;
#pragma unroll
    for (int k = 0; k < N; ++k) {
        const int p = winner(waiting ? bid(row[k]) : 0, LANES);
        const bool picked = lane == p;
        const real pivot = __shfl_sync(WHOLE_WARP, row[k], p, LANES);
        // Moving row p ahead of the waiting rows above it takes one swap for each.
        if (waiting && lane < p) own_pivot = -own_pivot;
        if (picked) {
            own_pivot *= pivot;
            own_step = k;
            waiting = false;
        }

        const real factor = multiplier(row[k], pivot, picked || !has_row);
#pragma unroll
        for (int j = 0; j < N; ++j) {
            if (INVERT ? j != k : j > k) {
                const real above = __shfl_sync(WHOLE_WARP, row[j], p, LANES);
                row[j] = fma(factor, above, picked ? (real)0 : row[j]);
            }
        }
        row[k] = factor;
    }

    Determinant determinant;
    determinant.multiply(own_pivot);
    determinant.merge(LANES);
    if (slot < present && lane == 0) determinant.store(finite, first + slot, signs, logdets, dets);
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
#pragma unroll
    for (int j = 0; j < N; ++j) {
        const unsigned e = j * THREADS + thread;
        if (e < (unsigned)(present * N * N))
            inverses[first * N * N + e] = stage[e / N * PITCH + steps[e / (N * N) * N + e % N]];
    }
}

#elif defined(N)

// One block to a matrix, in registers. A warp has COLUMNS adjacent columns, and a lane every 32nd
// row of them, so one warp finds a pivot alone and every warp holds its own part of the pivot row.
//
// A register cannot be chosen by a variable, so each step turns a thread's columns by one place:
// the column to clear is always the first of its warp.
//
// Shared memory holds 32 rows of N | 1, which stage loads and stores, then the factors of two steps,
// N pivots, and two arrays of N ints.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) invert_in_block(
    const real* __restrict__ matrices, real* __restrict__ inverses, real* signs, real* logdets,
    real* dets, long long) {
    constexpr int WARPS = THREADS / WARP, PITCH = N | 1;
    constexpr int ROWS = (N + WARP - 1) / WARP, COLUMNS = (N + WARPS - 1) / WARPS;
    const int thread = threadIdx.x, lane = thread % WARP;
    const int warp = __shfl_sync(WHOLE_WARP, thread / WARP, 0, WARP);  // Provably uniform.
    const long long start = (long long)blockIdx.x * N * N;
    real* const stage = (real*)workspace;
    real* const factors = stage + WARP * PITCH;
    real* const pivots = factors + 2 * ROWS * WARP;
    int* const order = (int*)(pivots + N);  // The row picked at each step.
    int* const steps = order + N;           // The step at which each row was picked.

    real a[ROWS][COLUMNS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            const int e = c * THREADS + thread, at = r * WARP * N + e;
            a[r][c] = e < WARP * N && at < N * N ? matrices[start + at] : 0;
        }
    }
    bool flawed = false, finite = true;
    unsigned waiting = 0;  // A bit for each of this lane's rows that has not been picked.
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            const unsigned e = c * THREADS + thread;
            if (e < WARP * N) stage[e / N * PITCH + e % N] = a[r][c];
            flawed |= !isfinite(a[r][c]);
        }
        __syncthreads();
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c)
            a[r][c] = warp * COLUMNS + c < N ? stage[lane * PITCH + warp * COLUMNS + c] : 0;
        finite = !__syncthreads_or(flawed);
        if (r * WARP + lane < N) waiting |= 1u << r;
    }

#pragma unroll 1
    for (int k = 0; k < N; ++k) {
        const int owner = k / COLUMNS;
        real* const shared_factors = factors + k % 2 * ROWS * WARP + lane;
        if (warp == owner) {
            Bid best = 0;
            real value = 0;
            int row = 0;
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                if (waiting >> r & 1 && bid(a[r][0]) > best) {
                    best = bid(value = a[r][0]);
                    row = r * WARP + lane;
                }
            }
            const int from = winner(best, WARP), p = __shfl_sync(WHOLE_WARP, row, from, WARP);
            const real pivot = __shfl_sync(WHOLE_WARP, value, from, WARP);
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const int i = r * WARP + lane;
                shared_factors[r * WARP] = multiplier(a[r][0], pivot, i == p || i >= N);
            }
            // Moving row p ahead of the waiting rows above it takes one swap for each.
            const unsigned passed = waiting & ((1u << (p - lane + WARP - 1) / WARP) - 1);
            const bool negate = __popc(votes(__popc(passed) & 1, WARP)) & 1;
            if (lane == 0) {
                pivots[k] = negate ? -pivot : pivot;
                order[k] = p;
                steps[p] = k;
            }
        }
        __syncthreads();
        if (!INVERT && warp < owner) continue;

        const unsigned p = __shfl_sync(WHOLE_WARP, order[k], 0, WARP);
        const bool picked = lane == p % WARP;
        if (picked) waiting &= ~(1u << p / WARP);
        real above[COLUMNS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            if (r == p / WARP) {
#pragma unroll
                for (int c = 0; c < COLUMNS; ++c) {
                    above[c] = __shfl_sync(WHOLE_WARP, a[r][c], p % WARP, WARP);
                    if (INVERT && picked) a[r][c] = 0;
                }
            }
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const real factor = shared_factors[r * WARP];
            const real turned = warp == owner ? factor : fma(factor, above[0], a[r][0]);
#pragma unroll
            for (int c = 1; c < COLUMNS; ++c) a[r][c - 1] = fma(factor, above[c], a[r][c]);
            a[r][COLUMNS - 1] = turned;
        }
    }

    if (!INVERT && warp) return;
    Determinant determinant;
    determinant.multiply_all(pivots, N);
    if (thread == 0) determinant.store(finite, blockIdx.x, signs, logdets, dets);
    if (!INVERT) return;

    const bool spoiled = !finite || !determinant.is_regular();
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            const int j = warp * COLUMNS + (c + N) % COLUMNS;
            if (j < N) stage[lane * PITCH + order[j]] = spoiled ? not_a_number() : a[r][c];
        }
        __syncthreads();
#pragma unroll 4
        for (int c = 0; c < COLUMNS; ++c) {
            const unsigned e = c * THREADS + thread, i = r * WARP + e / N;
            if (e < WARP * N && i < N)
                inverses[start + steps[i] * N + e % N] = stage[e / N * PITCH + e % N];
        }
        __syncthreads();
    }
}

#else

// The matrix stays in device memory, and takes the steps of WIDTH columns in one pass.
// factor_panel works out those steps' factors and pivot rows, and apply_panel adds their products.
// Both read `source`: the operand for the first panel, and after that the working copy.
//
// The products are summed before they meet the entry, so a large entry is rounded once a panel
// instead of once a step. But a copy of a pivot row cancels only if it is rounded as that row was,
// step by step. A factor that is a power of two marks the rows that may be such a copy.

constexpr int TILE = 64, SIDE = 16, EACH = TILE / SIDE;  // A block has SIDE x SIDE threads.

__device__ inline bool is_power_of_two(real x) {
    return x != 0 && bid(x) << (64 - (sizeof(real) == 4 ? 23 : 52)) == 0;
}

// One matrix's part of the two scratch arrays.
struct Scratch {
    real *panel, *factors, *above;  // WIDTH x n: the next columns, and each step's column and row.
    real* pivots;
    int *order, *steps;  // The row picked at each step, and each row's step: n while it waits.
    int* stepwise;       // Whether each row may be a copy of one of this panel's pivot rows.
    int* spoiled;

    __device__ Scratch(real* reals, int* ints, long long which, int n) {
        panel = reals + which * (3 * WIDTH + 1) * n;
        factors = panel + WIDTH * n;
        above = factors + WIDTH * n;
        pivots = above + WIDTH * n;
        order = ints + which * (3 * n + 1);
        steps = order + n;
        stepwise = steps + n;
        spoiled = stepwise + n;
    }
};

// One block to a matrix, ROWS rows of the panel to a thread. Columns turn as in invert_in_block.
// Shared memory holds 32 bids, WIDTH + 1 rows of WIDTH, and 32 + WIDTH ints.
extern "C" __global__ void __launch_bounds__(THREADS, 1) factor_panel(
    const real* source, real* reals, int* ints, real* signs, real* logdets, real* dets, int n,
    int first) {
    const int thread = threadIdx.x, warp = thread / WARP, lane = thread % WARP;
    const int width = n - first < WIDTH ? n - first : WIDTH;
    const real* const matrix = source + (long long)blockIdx.x * n * n;
    const Scratch scratch(reals, ints, blockIdx.x, n);
    Bid* const bids = (Bid*)workspace;
    real* const pivot_row = (real*)(bids + WARP);
    real* const triangle = pivot_row + WIDTH;
    int* const bidders = (int*)(triangle + WIDTH * WIDTH);
    int* const order = bidders + WARP;

    real a[ROWS][WIDTH];
    bool waiting[ROWS], stepwise[ROWS] = {};
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const int i = r * THREADS + thread;
        if (!first && i < n) scratch.steps[i] = n;
        waiting[r] = i < n && (!first || scratch.steps[i] == n);
        const real* const row = first ? scratch.panel + i : matrix + i * n;
#pragma unroll
        for (int c = 0; c < WIDTH; ++c) a[r][c] = i < n && c < width ? row[first ? c * n : c] : 0;
    }
    if (!first && thread == 0) *scratch.spoiled = 0;

#pragma unroll 1
    for (int k = 0; k < width; ++k) {
        Bid best = 0;
        int row = 0;
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            if (waiting[r] && bid(a[r][0]) > best) {
                best = bid(a[r][0]);
                row = r * THREADS + thread;
            }
        }
        if (lane == winner(best, WARP)) {
            bids[warp] = best;
            bidders[warp] = row;
        }
        __syncthreads();
        const int p = bidders[winner(lane < THREADS / WARP ? bids[lane] : 0, WARP)];

        bool passed = false;  // Moving row p ahead of the waiting rows above takes a swap for each.
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const int i = r * THREADS + thread;
            passed ^= waiting[r] && i < p;
            if (i == p) {
                waiting[r] = false;
#pragma unroll
                for (int c = 0; c < WIDTH; ++c) {
                    pivot_row[c] = a[r][c];
                    a[r][c] = 0;
                }
            }
        }
        const bool negate = __syncthreads_count(passed) & 1;
        const real pivot = pivot_row[0];
        if (thread == 0) {
            scratch.pivots[first + k] = negate ? -pivot : pivot;
            scratch.order[first + k] = order[k] = p;
            scratch.steps[p] = first + k;
        }
        real factor[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const int i = r * THREADS + thread;
            factor[r] = multiplier(a[r][0], pivot, i == p || i >= n);
            if (i < n) scratch.factors[k * n + i] = factor[r];
            stepwise[r] |= is_power_of_two(factor[r]);
        }
#pragma unroll
        for (int c = 1; c < WIDTH; ++c) {
#pragma unroll
            for (int r = 0; r < ROWS; ++r) a[r][c - 1] = fma(factor[r], pivot_row[c], a[r][c]);
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
        if (r * THREADS + thread < n) scratch.stepwise[r * THREADS + thread] = stepwise[r];
    __syncthreads();

    if (first + width == n && warp == 0) {
        Determinant determinant;
        determinant.multiply_all(scratch.pivots, n);
        if (lane == 0) {
            determinant.store(!*scratch.spoiled, blockIdx.x, signs, logdets, dets);
            *scratch.spoiled |= !determinant.is_regular();
        }
    }

    // Each pivot row as it was at its step: it has taken the panel's earlier steps by then.
    // The panel's own columns start again as columns of the identity.
    for (int e = thread; e < WIDTH * WIDTH; e += THREADS) {
        const int k = e / WIDTH, earlier = e % WIDTH;
        triangle[e] = earlier < k && k < width ? scratch.factors[earlier * n + order[k]] : 0;
    }
#pragma unroll 1
    for (int r = 0; r < ROWS; ++r) {
        __syncthreads();  // In the loop, it keeps the compiler from hoisting the whole triangle.
        const int j = r * THREADS + thread;
        if (j >= n || (!INVERT && j < first)) continue;
        const bool in_panel = first <= j && j < first + width;
        real column[WIDTH];
#pragma unroll
        for (int k = 0; k < WIDTH; ++k)
            column[k] = in_panel || k >= width ? (real)(j == first + k) : matrix[order[k] * n + j];
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
#pragma unroll
            for (int earlier = 0; earlier < k; ++earlier)
                column[k] = fma(triangle[k * WIDTH + earlier], column[earlier], column[k]);
            scratch.above[k * n + j] = column[k];
        }
    }
}

// One block to a tile, EACH x EACH entries to a thread. Shared memory holds 2 * WIDTH rows of TILE.
extern "C" __global__ void __launch_bounds__(SIDE * SIDE, 2) apply_panel(
    const real* source, real* work, real* reals, int* ints, int n, int first) {
    const int tiles = (n + TILE - 1) / TILE, thread = threadIdx.x;
    const long long which = blockIdx.x / (tiles * tiles), start = which * n * n;
    const int top = blockIdx.x / tiles % tiles * TILE, left = blockIdx.x % tiles * TILE;
    const int next = first + WIDTH, down = thread / SIDE * EACH, across = thread % SIDE;
    if (!INVERT && first && left + TILE <= next) return;
    const Scratch scratch(reals, ints, which, n);
    real* const factors = (real*)workspace;
    real* const above = factors + WIDTH * TILE;

    // A pivot row starts again from zero at its step, so it skips the steps before that.
    const int place = thread % TILE, step = top + place < n ? scratch.steps[top + place] : n;
#pragma unroll
    for (int turn = 0; turn < WIDTH * TILE / (SIDE * SIDE); ++turn) {
        const int k = turn * (SIDE * SIDE / TILE) + thread / TILE;
        const bool taken = first + k < n, skipped = first + k < step && step < n;
        const real factor = taken && top + place < n ? scratch.factors[k * n + top + place] : 0;
        factors[k * TILE + place] = skipped ? 0 : factor;
        above[k * TILE + place % SIDE * EACH + place / SIDE] =
            taken && left + place < n ? scratch.above[k * n + left + place] : 0;
    }

    real a[EACH][EACH], added_last[EACH][EACH];
    bool flawed = false;
#pragma unroll
    for (int r = 0; r < EACH; ++r) {
        const int i = top + down + r, own_step = i < n ? scratch.steps[i] : n;
        const bool stepwise = i < n && scratch.stepwise[i];
#pragma unroll
        for (int c = 0; c < EACH; ++c) {
            const int j = left + c * SIDE + across;
            const real entry = i < n && j < n ? source[start + i * n + j] : 0;
            flawed |= !isfinite(entry);
            const bool restarts = (first <= own_step && own_step < n) || (first <= j && j < next);
            a[r][c] = restarts || !stepwise ? 0 : entry;
            added_last[r][c] = restarts || stepwise ? 0 : entry;
        }
    }
    if (__syncthreads_or(flawed) && !first && thread == 0) *scratch.spoiled = 1;

#pragma unroll 4
    for (int k = 0; k < WIDTH; ++k) {
        const real *column = factors + k * TILE + down, *row = above + k * TILE + across * EACH;
#pragma unroll
        for (int r = 0; r < EACH; ++r) {
#pragma unroll
            for (int c = 0; c < EACH; ++c) a[r][c] = fma(column[r], row[c], a[r][c]);
        }
    }

#pragma unroll
    for (int r = 0; r < EACH; ++r) {
#pragma unroll
        for (int c = 0; c < EACH; ++c) {
            const int i = top + down + r, j = left + c * SIDE + across;
            if (i >= n || j >= n) continue;
            const real entry = a[r][c] + added_last[r][c];
            work[start + i * n + j] = entry;
            if (next <= j && j < next + WIDTH) scratch.panel[(j - next) * n + i] = entry;
        }
    }
}

// One block to a tile of the inverse.
extern "C" __global__ void __launch_bounds__(SIDE * SIDE) put_in_order(
    const real* __restrict__ work, real* __restrict__ inverses, real* reals, int* ints, int n) {
    const int tiles = (n + TILE - 1) / TILE, thread = threadIdx.x;
    const long long which = blockIdx.x / (tiles * tiles), start = which * n * n;
    const int top = blockIdx.x / tiles % tiles * TILE, j = blockIdx.x % tiles * TILE + thread % TILE;
    if (j >= n) return;
    const Scratch scratch(reals, ints, which, n);
    const bool spoiled = *scratch.spoiled;
    const real* const column = work + start + scratch.steps[j];
#pragma unroll
    for (int down = 0; down < TILE; down += SIDE * SIDE / TILE) {
        const int i = top + down + thread / TILE;
        if (i >= n) continue;
        const real entry = column[scratch.order[i] * n];
        inverses[start + i * n + j] = spoiled ? not_a_number() : entry;
    }
}

#endif
