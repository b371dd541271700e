// Picks a step's kernel. Compiled once for each TARGET, with that target's VECTOR_BYTES.
#include "lookups.h"
#include "map.h"
#include "normal.h"
#include "product.h"
#include "rows.h"
#include "uniform.h"

namespace glovebox {
namespace {

Size elements(const Operand& x) { return x.stack.size * x.rows.size * x.columns.size; }
const Operand& output(const Step& step) { return step.operands[step.reads]; }

double cost(const Step& step) {
    const double size = elements(output(step)), first = elements(step.operands[0]);
    switch (step.kind) {
        case kMap: {
            double each = 0.1 * (step.reads + step.writes);
            for (int i = 0; i < step.length; ++i) each += nanoseconds(step.code[i].opcode, step.width);
            return size * each;
        }
        case kProduct:
        case kProductAdd: {
            const double traffic = size + first + elements(step.operands[1]);
            return size * step.operands[0].columns.size / 32 + traffic / 8;
        }
        case kSum:
        case kSquares: return first / 4;
        case kGather: return size / 4 + 2 * step.operands[1].rows.size;
        case kScatterAdd: return elements(step.operands[1]) / 2.0;
        case kObliviousGather:
        case kObliviousScatterAdd: return lookups::cost(step);
        case kNormal: return 5 * size;
        default: return size;
    }
}

Size most_parts(const Step& step) {
    const Operand& y = output(step);
    switch (step.kind) {
        case kSum:
        case kScatterAdd: return y.stack.size * ceiling(y.columns.size, rows::kStrip);
        case kGather:
        case kSquares: return y.rows.size;
        case kObliviousGather:
        case kObliviousScatterAdd: return lookups::most_parts(step);
        case kProduct:
        case kProductAdd:
            // One row times a matrix is memory-bound, so each part should read long runs.
            if (y.rows.size == 1) return y.stack.size * ceiling(y.columns.size, 2048);
            return y.stack.size * ceiling(y.rows.size, 24) * ceiling(y.columns.size, 64);
        default: return ceiling(y.columns.size, 1024);
    }
}

template <class T>
void run_as(const Step& step, const Part& part) {
    switch (step.kind) {
        case kMap: return map::run<std::make_unsigned_t<Integer<T>>>(step, part);
        case kProduct:
        case kProductAdd: return product::run<T>(step, part);
        case kSum: return rows::sum<T>(step, part);
        case kGather: return rows::gather<T>(step, part);
        case kScatterAdd: return rows::scatter_add<T>(step, part);
        case kUniform:
        case kNormal: return uniform::run<T>(step, part);
        case kSquares: return rows::squares(step, part);
        case kObliviousGather:
        case kObliviousScatterAdd: return lookups::run(step, part);
    }
}

void run(const Step& step, const Part& part) {
    (step.width == 4 ? run_as<float> : run_as<double>)(step, part);
}

}  // namespace

const Stepper steppers::TARGET = {cost, most_parts, run, normal::fill, product::kPanel<float> * 4};

}  // namespace glovebox
