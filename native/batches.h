// Divides a batch of matrices, or each of a few large ones, among the pool's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "guarded/kernels.h"
#include "oblivious/team.h"

namespace glovebox {

// Calls work(first, count, team) on parts that cover a batch of [n, n] matrices.
template <class Work>
void in_parts(Size count, Size n, int threads, Work work) {
    if (threads <= 1) return work(0, count, kAlone);
    // A few large matrices go one after another, and the threads share the strips of each.
    const Size sharers = std::min<Size>(threads, n / kWidestStrip);
    if (n >= kSharedSize && 2 * count <= sharers) return work(0, count, team_of(threads));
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
            work(part * size, std::min(size, count - part * size), kAlone);
        } catch (const std::bad_alloc&) {
            out_of_memory = true;
        }
    });
    if (out_of_memory) throw std::bad_alloc();
}

}  // namespace glovebox
