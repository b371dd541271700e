// Compiled once for each TARGET, with that target's VECTOR_BYTES.
#include "lookup.h"

namespace glovebox {

const Networks networks::TARGET = {
    oblivious::sort_bytes,  oblivious::sort,   oblivious::lookup_bytes, oblivious::lookup_parts,
    oblivious::lookup_cost, oblivious::gather, oblivious::scatter_add};

}  // namespace glovebox
