// The kernels of ../kernels.h again, for guarded values: no branch or address depends on an entry.
#pragma once

#include "../kernels.h"

namespace glovebox {

// From this size on, threads can share one matrix, in strips of columns. Both numbers are in
// primitives/factorizations.py too.
constexpr Size kSharedSize = 768, kWidestStrip = 192;

namespace guarded_targets {

// kernels.cpp is compiled once for each instruction set, and defines one of these each time.
extern const Target baseline, avx2, avx512;

}  // namespace guarded_targets
}  // namespace glovebox
