// A Team from the process's pool. Not for code that is compiled once for each instruction set.
#pragma once

#include "../steps/pool.h"
#include "oblivious.h"

namespace glovebox {

inline Team team_of(int threads) {
    return {threads, [](int size, Size count, void (*work)(const void*, Size), const void* context) {
                Pool::shared().run(count, size, [=](Size index, char*) { work(context, index); });
            }};
}

}  // namespace glovebox
