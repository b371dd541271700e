// Compiled once for each TARGET, with that target's VECTOR_BYTES.
#include "lexsort.h"
#include "lookup.h"
#include "radix.h"
#include "segments.h"
#include "tally.h"

namespace glovebox {

const Networks networks::TARGET = {
    oblivious::any_sort_bytes, oblivious::any_sort, oblivious::lookup_bytes, oblivious::lookup_parts,
    oblivious::lookup_cost, oblivious::gather, oblivious::scatter_add,
    oblivious::lexsort_bytes, oblivious::lexsort, oblivious::scan_segments,
    oblivious::tally_bytes, oblivious::tally};

}  // namespace glovebox
