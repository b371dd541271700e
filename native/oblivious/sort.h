// A stable sort of rows by a key. Each row's number follows its key, which leaves no ties.
#pragma once

#include "keys.h"
#include "network.h"
#include "strip.h"

namespace glovebox {
namespace {
namespace oblivious {

// How a sort is laid out. Many short sequences get a lane each. Wide rows go strip by strip.
struct SortShape {
    Size keys, strip, records, jobs, workers;
    bool joined;

    SortShape(Size lanes, Size length, Size key_words, Size words, int threads)
        : keys(key_words + 1), strip(smaller(words, Strip::kMost)) {
        const Size planes = keys + strip, levels = 64 - __builtin_clzll(length);
        const bool fills = 4 * lanes >= 3 * round_up(lanes, kWords) || length < kWords;
        joined = !fills || length > (1 << 20) / VECTOR_BYTES / planes;
        records = joined ? ceiling(length, kWords) : length;
        jobs = joined ? lanes : ceiling(lanes, kWords);
        const double cost = 0.2 * jobs * records * planes * (levels * levels + 20);
        // Threads take whole sequences, unless those are few and long.
        workers = jobs < 4 * threads && bytes() > (128 << 10)
                      ? 1
                      : smaller(jobs, threads_worth(cost, threads));
    }

    Size bytes() const { return round_up(records * (keys + strip) * VECTOR_BYTES, 64); }
};

inline Size sort_bytes(Size lanes, Size length, Size key_words, Size words, int threads) {
    const SortShape shape(lanes, length, key_words, words, threads);
    return shape.workers * shape.bytes();
}

struct Sorter {
    const Tensor &keys, *values, &out;
    SortShape shape;
    bool flushes;

    // Calls `visit(record, offsets, count, shift)` with the rows of x that a job has in some records.
    template <class Visit>
    ALWAYS_INLINE void each_record(const Tensor& x, Size job, Range range, Visit visit) const {
        const bool joined = shape.joined;
        const Size base = joined ? offset_of(x.stack, job) : 0, length = x.rows.size;
        const Size step = inner_stride(x.rows) * (joined ? kWords : 1);
        const RecordRows lanes =
            joined ? RecordRows(x.rows, 0, length) : RecordRows(x.stack, job * kWords, x.stack.size);
        for (Size at = range.first; at < range.last; ++at)
            visit(at, lanes.offsets, joined ? smaller(kWords, length - at * kWords) : lanes.count,
                  base + at * step);
    }

    void read(Records records, Size job, Range range, const Strip* carried) const {
        const Strip key(keys, 0, shape.keys - 1);
        each_record(
            keys, job, range, [&](Size at, const Size* rows, Size count, Size shift) LAMBDA_INLINE {
                Words* record = records[at];
                key.read(record, rows, count, shift);
                to_keys(record, keys.element, flushes);
                record[key.words] = shape.joined ? lane_numbers<Word>(at * kWords) : splat(Word(at));
                if (!shape.joined || count == kWords) return;
                const Words unused = lane_numbers<Word>(0) >= Word(count);
                for (Size k = 0; k < shape.keys; ++k)
                    record[k] = blend(unused, splat(kLargest), record[k]);
            });
        if (!carried) return;
        each_record(*values, job, range,
                    [&](Size at, const Size* rows, Size count, Size shift) LAMBDA_INLINE {
                        carried->read(records[at] + shape.keys, rows, count, shift);
                    });
    }

    void write(Records records, Size job, Range range, const Strip& result) const {
        each_record(out, job, range,
                    [&](Size at, const Size* rows, Size count, Size shift) LAMBDA_INLINE {
                        if (values) return result.write(records[at] + shape.keys, rows, count, shift);
                        const Word* numbers = (const Word*)(records[at] + shape.keys - 1);
                        char* to = out.data + 8 * shift;
                        _Pragma("GCC unroll 1") for (Size i = 0; i < count; ++i)
                            write_at<std::int64_t>(to + 8 * rows[i], opaque(numbers[i]));
                    });
    }

    void run(Range jobs, Size first, Size words, char* workspace, Team team) const {
        const Records records = {(Words*)workspace, shape.records, shape.keys + (values ? words : 0)};
        const Strip result(out, first, words), carried(values ? *values : out, first, words);
        const Size parts = threads_worth(10.0 * records.count * records.planes, team.threads);
        const auto in_parts = [&](auto work) {
            if (parts == 1) return work(Range{0, records.count});
            in_parallel(team, parts, [&](Size part) { work(share(records.count, 1, part, parts)); });
        };
        for (Size job = jobs.first; job < jobs.last; ++job) {
            in_parts([&](Range range) { read(records, job, range, values ? &carried : nullptr); });
            (shape.keys == 2 ? sort_records<2> : sort_records<3>)(records, shape.joined, team);
            in_parts([&](Range range) { write(records, job, range, result); });
        }
    }
};

inline void sort(const Tensor& keys, const Tensor* values, const Tensor& out, char* workspace,
                 Team team) {
    const Size words = out.columns.size * words_of(out.element);
    const SortShape shape(keys.stack.size, keys.rows.size, words_of(keys.element), values ? words : 0,
                          team.threads);
    const Sorter sorter = {keys, values, out, shape, flushes_denormals()};
    in_parallel(team, shape.workers, [&](Size worker) {
        for (Size first = 0; first < words; first += Strip::kMost)
            sorter.run(share(shape.jobs, 1, worker, shape.workers), first,
                       smaller(Strip::kMost, words - first), workspace + worker * shape.bytes(),
                       shape.workers == 1 ? team : kAlone);
    });
}

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
