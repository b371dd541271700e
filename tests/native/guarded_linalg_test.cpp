// The checks of linalg_test.cpp, for the constant-time kernels.
#define KERNELS_FILE "guarded/kernels.cpp"
#define KERNELS glovebox::guarded_targets::TARGET
#include "linalg_test.cpp"
