// The checks of linalg_test.cpp, for the constant-time kernels.
#define KERNELS_FILE "guarded/kernels.cpp"
#define KERNELS glovebox::guarded_targets::TARGET
#define CHOLESKY_IN_STRIPS glovebox::guarded::cholesky_each
#include "linalg_test.cpp"
