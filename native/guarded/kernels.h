// The kernels of ../kernels.h again, for guarded values: no branch or address depends on an entry.
#pragma once

#include "../kernels.h"

namespace glovebox::guarded_targets {

// kernels.cpp is compiled once for each instruction set, and defines one of these each time.
extern const Target baseline, avx2, avx512;

}  // namespace glovebox::guarded_targets
