// Compiled once for each TARGET, with that target's VECTOR_BYTES.
#include "histogram.h"
#include "leaves.h"

namespace glovebox {

const TreeKernels tree_kernels::TARGET = {trees::histogram_bytes, trees::histogram,
                                          trees::leaves_bytes, trees::find_leaves};

}  // namespace glovebox
