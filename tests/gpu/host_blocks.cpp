// Runs a CUDA grid on one host thread, with a fiber for each thread of a block.
//
// Each warp runs as far as it can before the next one starts, and odd blocks take warps and lanes
// in reverse, so that a missing barrier gives a wrong result. Shared memory starts as NaN.

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

constexpr int MAX_THREADS = 512, WARP = 32, STACK_BYTES = 64 * 1024, SHARED_BYTES = 256 * 1024;
enum Stop { SHUFFLE, BARRIER, END };
enum Outcome { FINE, DIVERGED, SHARED_OVERRUN };
// Pointers and integers are passed alike, and a kernel with fewer parameters ignores the rest.
using Kernel = void (*)(long, long, long, long, long, long, long, long);

struct Index {
    unsigned x;
} threadIdx, blockIdx;
alignas(16) double workspace[SHARED_BYTES / sizeof(double)];

static struct Fiber {
    jmp_buf place;
    Stop stop;
    int turn;        // Shuffles alternate between two slots: a lane may be one shuffle ahead.
    double sent[2];
    bool started;
    alignas(16) char stack[STACK_BYTES];
} fibers[MAX_THREADS];

static struct {
    Kernel kernel;
    const long* arguments;
} call;

static jmp_buf scheduler;
static int votes, verdict;

static void pause_at(Stop stop) {
    fibers[threadIdx.x].stop = stop;
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void fiber_main() {
    for (;;) {
        const long* a = call.arguments;
        call.kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
        pause_at(END);
    }
}

// A context only starts a fiber: switching with one would cost a system call each time.
static Stop resume(int thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return fibers[threadIdx.x].stop;
    Fiber& fiber = fibers[thread];
    if (fiber.started) _longjmp(fiber.place, 1);
    fiber.started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
    __builtin_unreachable();
}

double exchange_in_warp(double value, int lane) {
    Fiber& self = fibers[threadIdx.x];
    const int turn = self.turn ^= 1;
    self.sent[turn] = value;
    pause_at(SHUFFLE);
    return fibers[threadIdx.x / WARP * WARP + lane].sent[turn];
}

unsigned __ballot_sync(unsigned, int vote) {
    exchange_in_warp(vote != 0, 0);
    const Fiber* const warp = fibers + threadIdx.x / WARP * WARP;
    const int turn = fibers[threadIdx.x].turn;
    unsigned bits = 0;
    for (int lane = 0; lane < WARP; ++lane) bits |= (unsigned)warp[lane].sent[turn] << lane;
    return bits;
}

int __syncthreads_count(int vote) {
    votes += vote != 0;
    pause_at(BARRIER);
    return verdict;
}

static bool run_block(int threads) {
    const auto nth = [&](int i) { return blockIdx.x % 2 ? threads - 1 - i : i; };
    for (;;) {
        for (int first = 0; first < threads; first += WARP) {
            Stop stop;
            do {
                stop = resume(nth(first));
                for (int lane = 1; lane < WARP; ++lane)
                    if (resume(nth(first + lane)) != stop) return false;
            } while (stop == SHUFFLE);
            if (stop != fibers[nth(0)].stop) return false;
        }
        if (fibers[0].stop == END) return true;
        verdict = votes;
        votes = 0;
    }
}

extern "C" int launch(Kernel kernel, int blocks, int threads, int shared_bytes,
                      const long* arguments) {
    call = {kernel, arguments};
    votes = 0;
    for (Fiber& fiber : fibers) fiber.started = fiber.turn = 0;
    unsigned char* const shared = (unsigned char*)workspace;
    memset(shared, 0xa5, SHARED_BYTES);
    for (blockIdx.x = 0; blockIdx.x < (unsigned)blocks; ++blockIdx.x) {
        memset(shared, 0xff, shared_bytes);
        if (!run_block(threads)) return DIVERGED;
    }
    for (int i = shared_bytes; i < SHARED_BYTES; ++i)
        if (shared[i] != 0xa5) return SHARED_OVERRUN;
    return FINE;
}
