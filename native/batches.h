// Divides a batch of matrices among the pool's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "kernels.h"
#include "steps/pool.h"

namespace glovebox {

// Calls work(first, count) on parts that cover the batch.
template <class Work>
void in_parts(Size count, int threads, Work work) {
    if (threads <= 1) return work(0, count);
    // Many parts, so that a thread that wakes late or is held up takes fewer of them.
    constexpr Size kPartsPerThread = 16, kWidestGroup = 16;
    const auto ceiling = [](Size a, Size b) { return (a + b - 1) / b; };
    // Whole groups of the widest vector, where that leaves the threads about even.
    const Size group = count >= 4 * kWidestGroup * threads ? kWidestGroup : 1;
    const Size parts = threads * (group > 1 ? kPartsPerThread : 2);
    const Size size = std::max<Size>(ceiling(count, parts * group), 1) * group;
    std::atomic<bool> out_of_memory{false};
    Pool::shared().run(ceiling(count, size), threads, [&](Size part, char*) {
        try {
            work(part * size, std::min(size, count - part * size));
        } catch (const std::bad_alloc&) {
            out_of_memory = true;
        }
    });
    if (out_of_memory) throw std::bad_alloc();
}

}  // namespace glovebox
