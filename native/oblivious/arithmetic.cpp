// Running sums, sums of rows and products of integers. They compare nothing, so plain loops do.
// Compiled once for each TARGET, with that target's VECTOR_BYTES.
#include "reduce.h"

namespace glovebox {
namespace {
namespace oblivious {

// A running sum of more float32 terms is kept in float64.
constexpr Size kLongSum = 1024;

template <class T, class Sum>
void cumsum_as(const Tensor& x, const Tensor& out, Range range) {
    constexpr Size tile = 256;
    const bool across = goes_across(x);
    const Size length = x.rows.size, in_step = inner_stride(x.rows), out_step = inner_stride(out.rows);
    for (Size first = range.first; first < range.last; first += tile) {
        const Size count = smaller(tile, range.last - first);
        Size from[tile], to[tile];
        list_offsets(x.stack, first, count, from), list_offsets(out.stack, first, count, to);
        const T* in = (const T*)x.data;
        T* result = (T*)out.data;
        Sum sums[tile];
        for (Size j = 0; j < count; ++j) sums[j] = Sum(-0.0);
        if (!across) {
            for (Size j = 0; j < count; ++j) {
                Sum sum = sums[j];
                for (Size i = 0; i < length; ++i)
                    result[to[j] + i * out_step] = T(sum += in[from[j] + i * in_step]);
            }
        } else if (is_dense(x.stack) && is_dense(out.stack)) {
            for (Size i = 0; i < length; ++i)
                for (Size j = 0; j < count; ++j)
                    result[first + j + i * out_step] = T(sums[j] += in[first + j + i * in_step]);
        } else {
            for (Size i = 0; i < length; ++i)
                for (Size j = 0; j < count; ++j)
                    result[to[j] + i * out_step] = T(sums[j] += in[from[j] + i * in_step]);
        }
    }
}

void cumsum(const Tensor& x, const Tensor& out, Team team) {
    const Size parts = threads_worth(1.0 * x.stack.size * x.rows.size, team.threads);
    in_parallel(team, parts, [&](Size part) {
        const Range range = share(x.stack.size, goes_across(x) ? 16 : 1, part, parts);
        if (x.element == Element::kFloat32 && x.rows.size > kLongSum)
            return cumsum_as<float, double>(x, out, range);
        with_addend(x.element,
                    [&](auto zero) { cumsum_as<decltype(zero), decltype(zero)>(x, out, range); });
    });
}

ALWAYS_INLINE Size id_at(const Tensor& ids, Size offset) {
    if (ids.element == Element::kInt32) return ((const Word*)ids.data)[offset];
    return ((const std::int64_t*)ids.data)[offset];
}

template <class T>
void take_rows_as(const Lookup& lookup) {
    const Tensor &table = lookup.table, &ids = lookup.ids;
    const Size width = table.columns.size, height = table.rows.size, step = inner_stride(table.rows);
    // The rows of a transposed table share cache lines, so all take a few columns at a time.
    const Size strip = is_dense(table.columns) ? width : 16;
    for (Size first = 0; first < width; first += strip) {
        const Size count = smaller(strip, width - first);
        each_row(ids.rows, [&](Size row, Size offset) LAMBDA_INLINE {
            T* to = (T*)lookup.rows.data + row * width + first;
            const Size id = id_at(ids, offset);
            if (id < 0 || id >= height) return (void)__builtin_memset(to, 0, count * sizeof(T));
            copy_row(to, (const T*)table.data + id * step, table.columns, first, count);
        });
    }
}

void take_rows(const Lookup& lookup) {
    with_bits(lookup.table.element, [&](auto zero) { take_rows_as<decltype(zero)>(lookup); });
}

template <class T>
void add_rows_as(const Tensor& total, const Tensor& rows, const Tensor* ids) {
    const Size width = rows.columns.size, stride = inner_stride(total.columns);
    const Size step = inner_stride(total.rows);
    for (Size first = 0; first < rows.rows.size; first += kTile) {
        const Size count = smaller(kTile, rows.rows.size - first);
        Size from[kTile], to[kTile];
        list_offsets(rows.rows, first, count, from);
        list_offsets(ids ? ids->rows : total.rows, first, count, to);
        for (Size i = 0; i < count; ++i) {
            if (ids) {
                const Size id = id_at(*ids, to[i]);
                if (id < 0 || id >= total.rows.size) continue;
                to[i] = id * step;
            }
            T *sums = (T*)total.data + to[i], buffer[kTile];
            const T* row = (const T*)rows.data + from[i];
            if (width == 1) *sums = plus<T>(*sums, *row);
            for (Size done = 0; width > 1 && done < width; done += kTile) {
                const Size length = smaller(kTile, width - done);
                const T* terms = fetch(buffer, row, rows.columns, done, length);
                T* own = sums + done * stride;
                if (stride == 1) for (Size j = 0; j < length; ++j) own[j] = plus<T>(own[j], terms[j]);
                else
                    for (Size j = 0; j < length; ++j)
                        own[j * stride] = plus<T>(own[j * stride], terms[j]);
            }
        }
    }
}

void add_rows(const Tensor& total, const Tensor& rows, const Tensor* ids) {
    with_addend(total.element, [&](auto zero) { add_rows_as<decltype(zero)>(total, rows, ids); });
}

// `range` counts the rows of all the matrices.
template <class T>
void multiply_as(const Tensor& a, const Tensor& b, T* out, Range range) {
    const Size height = a.rows.size, depth = a.columns.size, width = b.columns.size;
    const Size along = inner_stride(a.columns), down = inner_stride(b.rows),
               across = inner_stride(b.columns);
    for (Size row = range.first; row < range.last;) {
        const Size matrix = row / height, end = smaller(range.last, (matrix + 1) * height);
        const T* right = (const T*)b.data + offset_of(b.stack, matrix);
        for (const Size base = offset_of(a.stack, matrix); row < end; ++row) {
            const T* left = (const T*)a.data + (base + (row - matrix * height) * inner_stride(a.rows));
            T* __restrict sums = out + row * width;
            if (across == 1 && width >= kLanes<T>) {
                for (Size j = 0; j < width; ++j) sums[j] = 0;
                for (Size k = 0; k < depth; ++k)
                    for (Size j = 0; j < width; ++j) sums[j] += left[k * along] * right[k * down + j];
                continue;
            }
            for (Size j = 0; j < width; ++j) {
                T sum = 0;
                for (Size k = 0; k < depth; ++k) sum += left[k * along] * right[k * down + j * across];
                sums[j] = sum;
            }
        }
    }
}

void multiply(const Tensor& a, const Tensor& b, char* out, Team team) {
    const Size rows = a.stack.size * a.rows.size;
    const Size parts = threads_worth(0.3 * rows * b.rows.size * b.columns.size, team.threads);
    in_parallel(team, parts, [&](Size part) {
        const Range range = share(rows, 1, part, parts);
        if (a.element == Element::kInt32) multiply_as(a, b, (std::uint32_t*)out, range);
        else multiply_as(a, b, (std::uint64_t*)out, range);
    });
}

}  // namespace oblivious
}  // namespace

const Arithmetic arithmetic::TARGET = {oblivious::reduce, oblivious::cumsum, oblivious::add_rows,
                                       oblivious::take_rows, oblivious::multiply};

}  // namespace glovebox
