// A list of steps, built once for a program and then run on any buffers that are large enough.
//
// Shapes come from an untrusted host, by way of the planner. Whatever the planner gets wrong, no
// step reaches outside its buffers: that is checked here. Errors are std::invalid_argument.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <utility>
#include <vector>

#include "../oblivious/oblivious.h"
#include "pool.h"

namespace glovebox {

inline void require(bool holds) {
    if (!holds) throw std::invalid_argument("a step does not fit its operands");
}

struct Buffer {
    char* data;
    Size bytes;
    bool writable;
};

class Routine {
  public:
    // The storage that a Step points into.
    struct Draft {
        std::vector<Operand> operands;
        std::vector<std::vector<Axis>> walks;
        std::vector<Code> code;
        std::vector<unsigned char> results;

        Walk keep(std::vector<Axis> axes) {
            if (axes.empty()) axes.push_back({1, 1});
            require(axes.size() <= kMaxAxes);
            Size size = 1;
            for (const Axis& axis : axes) {
                require(axis.size > 0 && axis.size <= kLargest / size);
                require(axis.stride >= -kLargest / axis.size && axis.stride <= kLargest / axis.size);
                size *= axis.size;
            }
            walks.push_back(std::move(axes));
            return {walks.back().data(), int(walks.back().size()), size};
        }
    };

    Routine(const Stepper& stepper, int threads) : stepper_(stepper), threads_(threads) {
        require(threads > 0);
    }
    Routine(const Routine&) = delete;

    // The steps of one stage may run in any order, or at once.
    void add(Kind kind, int width, int reads, std::unique_ptr<Draft> draft) {
        const int writes = int(draft->operands.size()) - reads;
        const Step step = {kind, width, reads, writes, int(draft->code.size()),
                           draft->operands.data(), draft->code.data(), draft->results.data()};
        require((width == 4 || width == 8) && reads > 0 && writes > 0);
        for (int i = 0; i < reads + writes; ++i) note_extent(step.operands[i], i >= reads);
        kind == kMap ? check_map(step, draft->results.size()) : check_matrices(step);
        drafts_.push_back(std::move(draft));

        const double cost = stepper_.cost(step);
        // Each further part of a product packs some operand again.
        const double long_part = kind == kProduct || kind == kProductAdd ? 4 * kLongPart : kLongPart;
        const double each = std::clamp(cost / (threads_ * long_part), 1.0, 4.0);
        const double wanted = std::min(cost / kShortPart, threads_ * double(Size(each)));
        const Size most = threads_ == 1 ? 1 : stepper_.most_parts(step);
        const Size parts = std::clamp(Size(wanted), Size(1), most);
        open_.cost += cost;
        open_.jobs.push_back({step, 0, parts});
        if (kind == kMap && parts <= threads_) open_.map_parts = std::max(open_.map_parts, parts);
    }

    // Cuts the stage's steps into jobs, so that a thread meets again the memory that it wrote.
    void end_stage() {
        Stage stage = std::exchange(open_, {});
        std::vector<Job> steps = std::exchange(stage.jobs, {});
        // Maps beside or after a map that is cut are cut alike, though they may be too short to
        // be worth it alone: fetching values from another core's cache would cost more.
        const Size alike = std::max(stage.map_parts, stages_.empty() ? 1 : stages_.back().map_parts);
        const bool follows = steps.size() <= kFewSteps;
        stage.is_shared = stage.cost >= 2 * kShortPart;
        for (Job& job : steps) {
            if (follows && job.step.kind == kMap && job.count < alike &&
                alike <= stepper_.most_parts(job.step))
                job.count = alike, stage.is_shared = true;
            for (; job.index < job.count; ++job.index) stage.jobs.push_back(job);
        }
        // The pool works inwards from both ends. So each end gets its own share of every step
        // that is cut, and the others, in the middle, fill whichever thread has time left.
        std::stable_sort(stage.jobs.begin(), stage.jobs.end(), [](const Job& a, const Job& b) {
            return (2 * a.index + 1) * b.count < (2 * b.index + 1) * a.count;
        });
        stages_.push_back(std::move(stage));
    }

    Size stages() const { return stages_.size(); }

    void check(const std::vector<Buffer>& buffers) const {
        require(buffers.size() >= needs_.size());
        for (size_t i = 0; i < needs_.size(); ++i) {
            require(buffers[i].bytes >= needs_[i].bytes && buffers[i].writable >= needs_[i].writes);
            require(reinterpret_cast<std::uintptr_t>(buffers[i].data) % needs_[i].width == 0);
        }
    }

    // The buffers must have passed `check`. Once another thread sets the byte at `stop`, no
    // further job starts, and what the buffers hold must not be used.
    void run(char* const* buffers, Size first, Size last, const char* stop = nullptr) const {
        require(0 <= first && last <= stages());
        const auto stopped = [stop] { return stop && __atomic_load_n(stop, __ATOMIC_RELAXED); };
        for (Size place = first; place < last && !stopped(); ++place) {
            const std::vector<Job>& jobs = stages_[place].jobs;
            const int threads = stages_[place].is_shared ? threads_ : 1;
            Pool::shared().run(jobs.size(), threads, [&](Size index, char* scratch) {
                const Job& job = jobs[index];
                if (!stopped()) stepper_.run(job.step, {job.index, job.count, buffers, scratch});
            });
        }
    }

  private:
    static constexpr Size kLargest = Size(1) << 52;
    // In nanoseconds: the least work to hand to a thread, and the least to justify more parts than
    // threads. Extra parts balance the load, since a delayed core then takes fewer of them.
    static constexpr double kShortPart = 4000, kLongPart = 500000;
    static constexpr size_t kFewSteps = 8;

    struct Job {
        Step step;
        Size index, count;
    };
    struct Stage {
        std::vector<Job> jobs;
        double cost = 0;
        Size map_parts = 1;
        bool is_shared = false;
    };
    struct Need {
        Size bytes = 0;
        int width = 1;
        bool writes = false;
    };

    void note_extent(const Operand& x, bool written) {
        require(x.buffer >= 0 && x.offset >= 0 && x.offset <= kLargest);
        require(x.width == 1 || x.width == 4 || x.width == 8);
        require(x.columns.size <= kLargest / x.stack.size / x.rows.size);
        Size low = x.offset, high = x.offset;
        for (const Walk& walk : {x.stack, x.rows, x.columns})
            for (const Axis* axis = walk.axes; axis < walk.axes + walk.rank; ++axis) {
                (axis->stride < 0 ? low : high) += (axis->size - 1) * axis->stride;
                require(low >= 0 && high <= kLargest);
            }
        if (size_t(x.buffer) >= needs_.size()) needs_.resize(size_t(x.buffer) + 1);
        Need& need = needs_[x.buffer];
        need = {std::max(need.bytes, (high + 1) * x.width), std::max(need.width, x.width),
                need.writes || written};
    }

    // A register that was never set would hold what an earlier step left in the scratch memory.
    static void check_map(const Step& step, int results) {
        require(step.reads <= kRegisters && results == step.writes);
        require(step.length > 0 && step.length <= kMaxOps);
        for (int i = 0; i < step.reads + step.writes; ++i) {
            const Operand& x = step.operands[i];
            require(x.width <= step.width);
            require(x.columns.size == step.operands->columns.size);
        }
        bool set[256] = {};
        std::fill_n(set, step.reads, true);
        for (const Code* code = step.code; code < step.code + step.length; ++code) {
            require(fits_lanes(code->opcode, step.width));
            require(set[code->a] && set[code->b] && set[code->c]);
            require(code->to >= step.reads && code->to < kRegisters);
            set[code->to] = true;
        }
        for (int i = 0; i < results; ++i)  // Each register is at most one result.
            require(step.results[i] >= step.reads && std::exchange(set[step.results[i]], false));
    }

    static void check_matrices(const Step& step) {
        const auto has = [](const Operand& x, int width, Size stack, Size rows, Size columns) {
            require(x.width == width && x.stack.size == stack && x.rows.size == rows &&
                    x.columns.size == columns);
        };
        const auto strides = [](const Walk& walk, Size stride) {
            require(walk.size == 1 || (walk.rank == 1 && walk.axes->stride == stride));
        };
        const auto integers = [&](const Operand& x, Size count) {
            has(x, x.width == 4 ? 4 : 8, 1, count, 1);
        };
        const Operand* x = step.operands;
        const bool random = step.kind == kUniform || step.kind == kNormal;
        const bool unary = step.kind == kSum || random || step.kind == kSquares;
        require(step.writes == 1 && step.reads == (unary ? 1 : 2));
        const Operand& y = x[step.reads];
        const Size stack = y.stack.size, rows = y.rows.size, columns = y.columns.size;
        require(y.width == step.width);
        if (step.kind == kProduct || step.kind == kProductAdd) {
            has(x[0], step.width, stack, rows, x[0].columns.size);
            has(x[1], step.width, stack, x[0].columns.size, columns);
            return strides(y.columns, 1);
        }
        for (const Operand* z = x; z <= &y; ++z) {
            strides(z->columns, 1), strides(z->rows, z->columns.size);
            strides(z->stack, z->rows.size * z->columns.size);
        }
        require(step.kind == kSum ? rows == 1 : stack == 1);
        if (random) {
            integers(x[0], 2);
            has(y, step.width, 1, 1, columns);
        } else if (step.kind == kSquares) {
            has(x[0], 4, 1, rows, x[0].columns.size);
            has(y, 8, 1, rows, 1);
        } else if (step.kind == kScatterAdd || step.kind == kObliviousScatterAdd) {
            integers(x[0], x[1].rows.size);
            has(x[1], step.width, 1, x[1].rows.size, columns);
        } else {
            has(x[0], step.width, stack, x[0].rows.size, columns);
            if (step.kind != kSum) integers(x[1], rows);
        }
        if (step.kind == kObliviousGather || step.kind == kObliviousScatterAdd) {
            const Size heights[] = {x[0].rows.size, rows};
            require(std::min(heights[0], heights[1]) <= kStepRows &&
                    std::max(heights[0], heights[1]) < kTooLong);
        }
    }

    const Stepper& stepper_;
    int threads_;
    std::vector<std::unique_ptr<Draft>> drafts_;
    std::vector<Stage> stages_;
    Stage open_;
    std::vector<Need> needs_;
};

}  // namespace glovebox
