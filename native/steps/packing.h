// Copies blocks of a product's operands into the order in which its kernel reads them.
#pragma once

#include "walk.h"

namespace glovebox {
namespace {
namespace product {

inline bool is_run(const Size* offsets, Size count) {
    Size i = 1;
    while (i < count && offsets[i] == offsets[0] + i) ++i;
    return i == count;
}

// Copies from[deep[k] + wide[j]] into a panel of [depth, Panel]. The last column is repeated to fill
// its vector. If `transposed`, `deep` is a run.
template <class T, Size Panel>
void pack_panel(T* to, const T* from, const Size* deep, Size depth, bool transposed, const Size* wide,
                Size width) {
    constexpr Size lanes = kLanes<T>;
    if (width == Panel && is_run(wide, Panel)) {
        from += wide[0];
        for (Size k = 0; k < depth; ++k, to += Panel) {
            const T* in = from + deep[k];
            UNROLL for (Size j = 0; j < Panel; j += lanes) store(to + j, load(in + j));
        }
        return;
    }
    for (Size j = 0; j < width; j += lanes, to += lanes, wide += lanes) {
        const Size count = smaller(lanes, width - j);
        Size k = 0;
        if (count == lanes && is_run(wide, lanes))
            for (; k < depth; ++k) store(to + k * Panel, load(from + deep[k] + wide[0]));
        if (transposed && depth >= lanes && !k) {
            const T* columns[lanes];
            UNROLL for (Size i = 0; i < lanes; ++i) columns[i] = from + wide[smaller(i, count - 1)] + deep[0];
            for (; k < depth; k += lanes) {
                const Size top = smaller(k, depth - lanes);  // The last square may overlap the one before.
                Vector<T> square[lanes];
                UNROLL for (Size i = 0; i < lanes; ++i) square[i] = load(columns[i] + top);
                transpose<T>(square);
                UNROLL for (Size i = 0; i < lanes; ++i) store(to + (top + i) * Panel, square[i]);
            }
        }
        for (; k < depth; ++k) {
            T* out = to + k * Panel;
            const T* in = from + deep[k];
            UNROLL for (Size i = 0; i < lanes; ++i) out[i] = in[wide[smaller(i, count - 1)]];
        }
    }
}

// Copies from[deep[k] + rows[i]] into one panel of [depth, Rows] for each `Rows` rows.
template <class T, int Rows>
void pack_rows(T* to, const T* from, const Size* deep, Size depth, const Size* rows, Size height) {
    for (Size top = 0; top < depth; top += 32) {
        const Size bottom = smaller(top + 32, depth);
        for (Size i = 0; i < height; i += Rows) {
            T* panel = to + i * depth;
            const Size count = smaller(Rows, height - i);
            if (count == Rows && is_run(rows + i, Rows)) {
                const T* in = from + rows[i];
                _Pragma("GCC unroll 4") for (Size k = top; k < bottom; ++k)
                    __builtin_memcpy(panel + k * Rows, in + deep[k], Rows * sizeof(T));
                continue;
            }
            for (Size j = 0; j < count; ++j) {
                const T* in = from + rows[i + j];
                _Pragma("GCC unroll 4") for (Size k = top; k < bottom; ++k) panel[k * Rows + j] = in[deep[k]];
            }
        }
    }
}

}  // namespace product
}  // namespace
}  // namespace glovebox
