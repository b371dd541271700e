// The thread pool that runs the parts of a step or of a batch of matrices. There is one in a process.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "step.h"

namespace glovebox {

// How the calling thread rounds, and whether it flushes denormal numbers to zero.
#if defined(__x86_64__)
inline std::uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(std::uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
inline void relax() { __builtin_ia32_pause(); }
constexpr std::uint64_t kFlushDenormals = 0x8040;
#elif defined(__aarch64__)
inline std::uint64_t float_mode() {
    std::uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
inline void set_float_mode(std::uint64_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode)); }
inline void relax() { __asm__ volatile("yield"); }
constexpr std::uint64_t kFlushDenormals = 1 << 24;
#else
inline std::uint64_t float_mode() { return 0; }
inline void set_float_mode(std::uint64_t) {}
inline void relax() {}
constexpr std::uint64_t kFlushDenormals = 0;
#endif

// The processor notes whether any result was inexact, overflowed or was NaN, and NumPy branches on
// those flags when it next runs. So every call of a kernel puts them back as they were. On x86 they
// are all raised meanwhile, since raising one for the first time can cost cycles too.
class FixedFloatFlags {
  public:
    FixedFloatFlags(const FixedFloatFlags&) = delete;
#if defined(__x86_64__)
    FixedFloatFlags() { set_float_mode(before_ | 0x3F); }
    ~FixedFloatFlags() { set_float_mode(before_); }

  private:
    const std::uint64_t before_ = float_mode();
#else
    FixedFloatFlags() { std::fegetexceptflag(&before_, FE_ALL_EXCEPT); }
    ~FixedFloatFlags() { std::fesetexceptflag(&before_, FE_ALL_EXCEPT); }

  private:
    std::fexcept_t before_;
#endif
};

class Pool {
    struct alignas(64) Scratch {
        char bytes[kScratchBytes];
    };
    // Idle threads spin first: steps are microseconds apart, and waking a thread takes far longer.
    static constexpr int kSpins = 20000;

  public:
    using Work = std::function<void(Size index, char* scratch)>;

    // Never destroyed, as its threads outlive `main`. A forked child has none of those threads, and
    // its copies of their locks may be held, so it gets a new pool.
    static Pool& shared() {
        static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
        return *pool;
    }

    // Calls `work` once for each index. A caller that finds the pool busy does all the work itself.
    void run(Size count, int threads, const Work& work) {
        thread_local const auto own = std::make_unique<Scratch>();
        std::unique_lock<std::mutex> turn(taken_, std::defer_lock);
        if (count == 1 || threads == 1 || !turn.try_lock()) {
            for (Size index = 0; index < count; ++index) work(index, own->bytes);
            return;
        }
        hire(threads - 1);
        wanted_ = threads - 1;
        work_ = &work, count_ = count, mode_ = float_mode();
        from_front_ = 0, from_back_ = 0, unfinished_ = count;
        unclaimed_ = count;
        if (sleepers_) {
            const std::lock_guard<std::mutex> lock(bed_);
            alarm_.notify_all();
        }
        while (take(own->bytes, false)) {}
        for (int spins = 0; unfinished_; ++spins)
            spins < kSpins ? relax() : std::this_thread::yield();
    }

  private:
    // Claims one index and runs it. After a successful claim the job's fields cannot change, since
    // `run` waits for it. Pool threads take indices from the back, for cache affinity across steps.
    bool take(char* scratch, bool helping) {
        Size left = unclaimed_;
        while (left > 0 && !unclaimed_.compare_exchange_weak(left, left - 1)) {}
        if (left <= 0) return false;
        if (helping) set_float_mode(mode_);
        (*work_)(helping ? count_ - ++from_back_ : from_front_++, scratch);
        --unfinished_;
        return true;
    }

    void hire(int helpers) {
        try {
            for (; helpers_ < helpers; ++helpers_)
                std::thread([this, rank = helpers_, own = std::make_unique<Scratch>()] {
                    help(rank, own->bytes);
                }).detach();
        } catch (const std::exception&) {  // Out of threads: those that exist do the work.
        }
    }

    // A job may ask for fewer helpers than an earlier one hired.
    bool is_needed(int rank) const { return unclaimed_ > 0 && rank < wanted_; }

    [[noreturn]] void help(int rank, char* scratch) {
        for (int idle = 0;; idle += idle < kSpins) {
            if (is_needed(rank)) {
                take(scratch, true);
                idle = 0;
            } else if (idle < kSpins) {
                relax();
            } else {
                std::unique_lock<std::mutex> lock(bed_);
                ++sleepers_;
                if (!is_needed(rank)) alarm_.wait(lock);
                --sleepers_;
                if (rank < wanted_) idle = 0;
            }
        }
    }

    std::mutex taken_, bed_;
    std::condition_variable alarm_;
    const Work* work_ = nullptr;
    Size count_ = 0, from_front_ = 0;
    std::uint64_t mode_ = 0;
    int helpers_ = 0;
    alignas(64) std::atomic<Size> unclaimed_{0}, unfinished_{0}, from_back_{0};
    std::atomic<int> sleepers_{0}, wanted_{0};
};

}  // namespace glovebox
