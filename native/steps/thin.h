// Matrix-vector products. Each element is used only once, so the matrix is not packed.
#pragma once

#include "walk.h"

namespace glovebox {
namespace {
namespace thin {

// out[j] = the sum over k of vector[k] * matrix[deep(k) + wide(j)], for j in a range.
template <class T>
struct Problem {
    const T *vector, *matrix;
    T* out;
    Walk deep, wide;
    bool add;
};

// Long sums are taken in pieces, to limit rounding error.
constexpr Size kPiece = 256;

// One dot product for each output. `deep` must be dense.
template <class T>
void dots(const Problem<T>& p, Range range) {
    constexpr Size lanes = kLanes<T>, ways = 4, group = ways * lanes;
    const Size depth = p.deep.size, whole = depth / group * group;
    Size offsets[kPiece];
    for (Size j = range.first; j < range.last; ++j) {
        const Size place = (j - range.first) % kPiece;
        if (!place) list_offsets(p.wide, j, smaller(kPiece, range.last - j), offsets);
        const T* row = p.matrix + offsets[place];
        double total = 0;
        for (Size k = 0; k < whole;) {
            Vector<T> sums[ways] = {};
            for (const Size end = smaller(whole, k + kPiece * group); k < end; k += group)
                UNROLL for (Size i = 0; i < ways; ++i)
                    sums[i] += load(row + k + i * lanes) * load(p.vector + k + i * lanes);
            const auto plus = [](Vector<T> a, Vector<T> b) LAMBDA_INLINE { return a + b; };
            total += fold<T>((sums[0] + sums[1]) + (sums[2] + sums[3]), plus)[0];
        }
        T rest = 0;
        for (Size k = whole; k < depth; ++k) rest += row[k] * p.vector[k];
        p.out[j] = total + rest + (p.add ? p.out[j] : 0);
    }
}

// A sum of scaled rows. `wide` must be dense.
template <class T>
void scaled_rows(const Problem<T>& p, Range range) {
    constexpr Size strip = 8192 / sizeof(T);
    Size offsets[kPiece];
    T sums[strip];
    for (Size first = range.first; first < range.last; first += strip) {
        const Size width = smaller(strip, range.last - first);
        for (Size top = 0; top < p.deep.size; top += kPiece) {
            const Size depth = smaller(kPiece, p.deep.size - top);
            list_offsets(p.deep, top, depth, offsets);
            for (Size j = 0; j < width; ++j) sums[j] = 0;
            const T *v = p.vector + top, *from = p.matrix + first;
            Size k = 0;
            for (; k + 4 <= depth; k += 4) {
                const T *a = from + offsets[k], *b = from + offsets[k + 1];
                const T *c = from + offsets[k + 2], *d = from + offsets[k + 3];
                for (Size j = 0; j < width; ++j)
                    sums[j] = sums[j] + v[k] * a[j] + v[k + 1] * b[j] +
                              v[k + 2] * c[j] + v[k + 3] * d[j];
            }
            for (; k < depth; ++k)
                for (Size j = 0; j < width; ++j) sums[j] += v[k] * from[offsets[k] + j];
            T* out = p.out + first;
            for (Size j = 0; j < width; ++j) out[j] = top || p.add ? out[j] + sums[j] : sums[j];
        }
    }
}

// Returns false, having done nothing, if neither kernel suits the strides.
template <class T>
bool multiply(const Problem<T>& p, const Walk& vector, const Walk& out, Range range) {
    if (!is_dense(vector) || !is_dense(out)) return false;
    if (is_dense(p.wide) && p.wide.size > 1) return scaled_rows(p, range), true;
    return is_dense(p.deep) && (dots(p, range), true);
}

}  // namespace thin
}  // namespace
}  // namespace glovebox
