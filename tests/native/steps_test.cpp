// Runs the steps on standard input, each on buffers of exactly the size it may touch.
//
// test_sanitizers.py writes them down as the planner makes them.
#include <cfenv>
#include <cmath>
#include <iostream>

#include "driver.h"
#include "oblivious/networks.cpp"
#include "steps/routine.h"
#include "steps/steps.cpp"

using namespace glovebox;
using Bytes = std::vector<char>;

Size number() {
    Size found;
    require(bool(std::cin >> found));
    return found;
}

Walk read_walk(Routine::Draft& draft) {
    std::vector<Axis> axes(number());
    for (Axis& axis : axes) axis = {number(), number()};
    return draft.keep(std::move(axes));
}

// The place of each of an operand's elements.
std::vector<Size> places(const Operand& x) {
    std::vector<Size> found = {x.offset};
    for (const Walk& walk : {x.stack, x.rows, x.columns})
        for (const Axis* axis = walk.axes; axis < walk.axes + walk.rank; ++axis) {
            std::vector<Size> longer;
            for (const Size start : found)
                for (Size i = 0; i < axis->size; ++i) longer.push_back(start + i * axis->stride);
            found.swap(longer);
        }
    return found;
}

Size extent(const Operand& x) {
    Size last = x.offset;
    for (const Walk& walk : {x.stack, x.rows, x.columns})
        for (const Axis* axis = walk.axes; axis < walk.axes + walk.rank; ++axis)
            last += std::max(Size(0), (axis->size - 1) * axis->stride);
    return (last + 1) * x.width;
}

template <class T>
void fill(Bytes& buffer, const std::vector<T>& pattern) {
    const size_t size = pattern.size() * sizeof(T);
    for (size_t at = 0; at < buffer.size(); at += size)
        std::memcpy(&buffer[at], pattern.data(), std::min(size, buffer.size() - at));
}

void fill_input(Bytes& buffer, int width, bool ids, unsigned rarity) {
    constexpr Size period = 509;
    if (width == 1) fill(buffer, std::vector<char>{1, 0, 0, 1, 1, 1, 0});
    else if (ids && width == 4) fill(buffer, values<std::int32_t>(period, 2));
    else if (ids) fill(buffer, values<std::int64_t>(period, 2));
    else if (width == 4) fill(buffer, values<float>(period, rarity));
    else fill(buffer, values<double>(period, rarity));
}

// Memory that an earlier step has used. The second holds signalling NaNs of both widths, so that
// arithmetic on it raises a flag even where the result is thrown away.
const std::vector<std::uint32_t> kStale[] = {{0x3F803F80}, {0x7FA00001, 0x7FF00001}};

void test(Kind kind, Size line) {
    auto draft = std::make_unique<Routine::Draft>();
    const int width = number(), reads = number(), writes = number();
    for (int i = 0; i < reads + writes; ++i)
        draft->operands.push_back({int(number()), int(number()), number(), read_walk(*draft),
                                   read_walk(*draft), read_walk(*draft)});
    draft->code.resize(number());
    const auto byte = [] { return static_cast<unsigned char>(number()); };
    for (Code& code : draft->code) code = {Opcode(byte()), byte(), byte(), byte(), byte()};
    draft->results.resize(number());
    for (unsigned char& result : draft->results) result = byte();
    const Step step = {kind, width, reads, writes, int(draft->code.size()),
                       draft->operands.data(), draft->code.data(), draft->results.data()};
    Routine routine(steppers::TARGET, 3);
    routine.add(kind, width, reads, std::move(draft));
    routine.end_stage();

    std::vector<Bytes> given;
    for (const Operand* x = step.operands; x < step.operands + reads + writes; ++x) {
        given.resize(std::max(given.size(), size_t(x->buffer) + 1));
        given[x->buffer] = Bytes(std::max(Size(given[x->buffer].size()), extent(*x)));
    }
    const unsigned rarities[] = {0, 100, 1};
    const int inputs = reads + (kind == kProductAdd || kind == kScatterAdd || kind == kObliviousScatterAdd);
    std::vector<bool> is_input(given.size());
    for (int i = 0; i < inputs; ++i) {
        const Operand& x = step.operands[i];
        const bool gathers = kind == kGather || kind == kObliviousGather;
        const bool scatters = kind == kScatterAdd || kind == kObliviousScatterAdd;
        const bool ids = i == (gathers ? 1 : scatters || kind == kUniform || kind == kNormal ? 0 : -1);
        fill_input(given[x.buffer], x.width, ids, rarities[line % 3]);
        is_input[x.buffer] = true;
    }

    // What the step wrote, after `run` has been given copies of the buffers.
    const auto written = [&](int stale, auto run) {
        std::vector<Bytes> buffers = given;
        std::vector<char*> starts;
        for (size_t i = 0; i < buffers.size(); ++i) {
            if (!is_input[i]) fill(buffers[i], kStale[stale]);
            starts.push_back(buffers[i].data());
        }
        run(starts.data());
        Bytes found;
        for (const Operand* y = step.operands + reads; y < step.operands + reads + writes; ++y)
            for (const Size place : places(*y))
                for (int i = 0; i < y->width; ++i) found.push_back(starts[y->buffer][place * y->width + i]);
        return found;
    };
    Bytes results[2];
    int flags[2];
    for (const int stale : {0, 1})
        results[stale] = written(stale, [&](char* const* buffers) {
            static Bytes patterns[2], scratch;
            if (patterns[stale].empty()) fill(patterns[stale] = Bytes(kScratchBytes), kStale[stale]);
            scratch = patterns[stale];
            std::feclearexcept(FE_ALL_EXCEPT);
            steppers::TARGET.run(step, {0, 1, buffers, scratch.data()});
            flags[stale] = std::fetestexcept(FE_ALL_EXCEPT);
        });
    expect(results[0] == results[1], "a result that ignores stale memory", line);
    expect(flags[0] == flags[1], "arithmetic that ignores stale memory", line);
    const Bytes shared = written(1, [&](char* const* buffers) { routine.run(buffers, 0, 1); });
    expect(shared == results[0], "the same result on three threads", line);
}

int main() {
    flush_denormals();
    Size line = 0;
    for (int kind; std::cin >> kind;) test(Kind(kind), ++line);
    for (Size pairs = 0; pairs < 20; ++pairs) {
        const auto words = values<std::uint64_t>(2 * pairs, 2);
        std::vector<double> out(2 * pairs, NAN);
        steppers::TARGET.normal(pairs, words.data(), out.data());
        expect(std::all_of(out.begin(), out.end(), [](double x) { return std::abs(x) < 10; }), "normal", pairs);
    }
    return report();
}
