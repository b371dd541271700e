// A sort of records whose keys have any number of words. It carries all their words at once.
#pragma once

#include "keys.h"
#include "network.h"

namespace glovebox {
namespace {
namespace oblivious {

// Threads take whole matrices, unless those are few.
inline Size lexsort_workers(Size matrices, int threads) { return matrices < 4 * threads ? 1 : threads; }

inline Size lexsort_bytes(Size matrices, Size length, Size words, int threads) {
    return lexsort_workers(matrices, threads) * round_up(4 * round_up(length, kWords) * words, 64);
}

inline void lexsort_matrix(const Tensor& x, Size matrix, Word* out, Records records, Size keys, Size run,
                           Team team) {
    const Size length = x.rows.size, step = inner_stride(x.rows), across = inner_stride(x.columns);
    const Word* from = (const Word*)x.data + offset_of(x.stack, matrix);
    const Size parts = threads_worth(2.0 * records.count * records.planes, team.threads);
    // A stretch of one plane at a time: there may be more planes than the prefetcher can follow.
    const auto each_vector = [&](auto visit) {
        in_parallel(team, parts, [&](Size part) {
            const Range own = share(records.count, 1, part, parts);
            for (Size top = own.first; top < own.last; top += 64)
                for (Size plane = 0; plane < records.planes; ++plane)
                    for (Size at = top; at < smaller(top + 64, own.last); ++at)
                        visit(records[at][plane], plane, at * kWords,
                              smaller(kWords, length - at * kWords));
        });
    };
    each_vector([=](Words& words, Size plane, Size row, Size count) LAMBDA_INLINE {
        const Word* first = from + plane * across + row * step;
        if (step == 1 && count == kWords) return void(words = load(first));
        words = splat(kLargest);
        for (Size i = 0; i < count; ++i) words[i] = first[i * step];
    });
    static constexpr decltype(&merge_records<0>) networks[] = {
        merge_records<0>, merge_records<1>, merge_records<2>,
        merge_records<3>, merge_records<0>, merge_records<5>};
    networks[keys < 6 ? keys : 0](records, true, keys, run / kWords, team);
    each_vector([=](Words& words, Size plane, Size row, Size count) LAMBDA_INLINE {
        if (count == kWords) store(out + plane * length + row, words);
        else store_first(out + plane * length + row, words, count);
    });
}

inline void lexsort(const Tensor& x, char* out, Size keys, Size run, char* workspace, Team team) {
    const Size length = x.rows.size, words = x.columns.size;
    const Size workers = lexsort_workers(x.stack.size, team.threads);
    in_parallel(team, workers, [&](Size worker) {
        char* own = workspace + worker * lexsort_bytes(1, length, words, 1);
        const Range matrices = share(x.stack.size, 1, worker, workers);
        for (Size matrix = matrices.first; matrix < matrices.last; ++matrix)
            lexsort_matrix(x, matrix, (Word*)out + matrix * words * length,
                           {(Words*)own, ceiling(length, kWords), words}, keys, run,
                           workers == 1 ? team : kAlone);
    });
}

}  // namespace oblivious
}  // namespace
}  // namespace glovebox
