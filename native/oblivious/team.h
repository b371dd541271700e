// A kernel's Team and workspace. Not for code that is compiled once for each instruction set.
#pragma once

#include <new>

#include "../steps/pool.h"
#include "oblivious.h"

namespace glovebox {

inline Team team_of(int threads) {
    return {threads, [](int size, Size count, void (*work)(const void*, Size), const void* context) {
                Pool::shared().run(count, size, [=](Size index, char*) { work(context, index); });
            }};
}

class Workspace {
    static constexpr std::align_val_t kAlignment{64};

  public:
    explicit Workspace(Size bytes) : data(static_cast<char*>(::operator new(bytes, kAlignment))) {}
    Workspace(const Workspace&) = delete;
    ~Workspace() { ::operator delete(data, kAlignment); }

    char* const data;
};

}  // namespace glovebox
