// Lookups at secret ids as steps, so that those of many small tables run side by side.
#pragma once

#include "../oblivious/oblivious.h"
#include "walk.h"

namespace glovebox {
namespace {
namespace lookups {

struct Operands {
    bool adds;
    const Operand &table, &ids, &rows;
    Size words;

    explicit Operands(const Step& step)
        : adds(step.kind == kObliviousScatterAdd), table(step.operands[adds ? 2 : 0]),
          ids(step.operands[adds ? 0 : 1]), rows(step.operands[adds ? 1 : 2]),
          words(table.columns.size * (step.width / 4)) {}
};

inline double cost(const Step& step) {
    const Operands x(step);
    return networks::TARGET.lookup_cost(x.table.rows.size, x.ids.rows.size, x.words);
}

inline Size most_parts(const Step& step) {
    const Operands x(step);
    return networks::TARGET.lookup_parts(x.table.rows.size, x.ids.rows.size, x.words, x.adds);
}

inline void run(const Step& step, const Part& part) {
    const Operands x(step);
    const auto tensor = [&](const Operand& y, Element narrow, Element wide) {
        char* data = part.buffers[y.buffer] + y.offset * y.width;
        return Tensor{data, y.width == 4 ? narrow : wide, y.stack, y.rows, y.columns};
    };
    const Lookup lookup = {tensor(x.table, Element::kFloat32, Element::kFloat64),
                           tensor(x.ids, Element::kInt32, Element::kInt64),
                           tensor(x.rows, Element::kFloat32, Element::kFloat64)};
    const auto kernel = x.adds ? networks::TARGET.scatter_add : networks::TARGET.gather;
    kernel(lookup, part.index, part.count, part.scratch, {1, nullptr});
}

}  // namespace lookups
}  // namespace
}  // namespace glovebox
