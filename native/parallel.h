// How a kernel shares its work among threads, while it knows nothing of the pool that has them.
#pragma once

#include <cstddef>

namespace glovebox {

using Size = std::ptrdiff_t;

// The threads that a kernel may use. `run` calls `work` once for each index, and waits for all.
struct Team {
    int threads;
    void (*run)(int threads, Size count, void (*work)(const void*, Size), const void* context);
};

constexpr Team kAlone = {1, nullptr};

template <class Work>
static void in_parallel(Team team, Size count, const Work& work) {
    if (team.threads > 1 && count > 1) {
        const auto call = [](const void* own, Size index) { (*(const Work*)own)(index); };
        return team.run(team.threads, count, call, &work);
    }
    for (Size index = 0; index < count; ++index) work(index);
}

}  // namespace glovebox
