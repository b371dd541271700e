// A matrix cut into strips of columns, each contiguous in scratch memory, and triangular systems.
#pragma once

#include "../masks.h"
#include "../matrix.h"
#include "kernels.h"

namespace glovebox {
namespace {
namespace guarded {

// The strips lie one below another in one Matrix. Columns past the last one are padding.
template <class T>
struct Strips : Matrix<T> {
    static constexpr Size W = kLanes<T>;
    const Size n, m, height, count;

    // Strips are about equally wide, and whole blocks if there are several.
    static Size width_for(Size n, Size m) {
        const Size widest = n <= 128 ? 128 : n <= 768 ? 96 : kWidestStrip, parts = (m + widest - 1) / widest;
        return parts <= 1 ? m + !m : round_up((m + parts - 1) / parts, kBlock<T>);
    }

    Strips(Size n, Size m) : Strips(n, m, width_for(n, m)) {}

    // The row of the Matrix at which a strip starts, and the columns that the strip really has.
    Size top(Size strip) const { return strip * height; }
    Size filled(Size strip) const { return smaller(this->columns, m - strip * this->columns); }

    // Copies a contiguous matrix in. Returns a mask that is set throughout if it is not finite.
    Mask<T> read(const T* from) {
        Vector<T> checks = {};
        each_vector([&](T* own, Size i, Size j, Size lanes) LAMBDA_INLINE {
            const Vector<T> values = lanes == W ? load(from + i * m + j) : load_first(from + i * m + j, lanes);
            store(own, values);
            checks = (Vector<T>)((Mask<T>)checks | (Mask<T>)(values - values));
        });
        return splat(lane_sum<T>(checks)) != 0;
    }

    void set_identity() {
        each_vector([](T* own, Size i, Size j, Size) LAMBDA_INLINE {
            store(own, Vector<T>{});
            if (j <= i && i < j + W) own[i - j] = 1;
        });
    }

    // Copies the matrix out, with NaN where `failed`.
    void write(T* to, Mask<T> failed) {
        each_vector([&](T* own, Size i, Size j, Size lanes) LAMBDA_INLINE {
            const Vector<T> values = blend<T>(failed, splat(kNaN<T>), load(own));
            lanes == W ? store(to + i * m + j, values) : store_first(to + i * m + j, values, lanes);
        });
    }

    // Calls visit(place, row, first column, lanes that are not padding) for each vector.
    template <class Visit>
    ALWAYS_INLINE void each_vector(Visit visit) {
        for (Size strip = 0; strip < count; ++strip) {
            const Size first = strip * this->columns, end = filled(strip);
            for (Size i = 0; i < n; ++i) {
                T* const row = (*this)[top(strip) + i];
                Size j = 0;
                for (; j + W <= end; j += W) visit(row + j, i, first + j, W);
                if (j < end) visit(row + j, i, first + j, end - j);
            }
        }
    }

  private:
    Strips(Size n, Size m, Size width)
        : Matrix<T>((m + width - 1) / width * round_up(n, W), width),
          n(n), m(m), height(round_up(n, W)), count((m + width - 1) / width) {}
};

// kUnitLower has ones on its diagonal, whatever is stored there.
enum class Triangle { kUnitLower, kLower, kUpper };

// Overwrites `n` rows of b, from `top` on, with the solution for one triangle of t.
template <class T>
void substitute(Triangle triangle, Strided<T> t, Size n, Matrix<T>& b, Size top) {
    const bool lower = triangle != Triangle::kUpper;
    // Rows [first, last) lose their terms in the `depth` unknowns that were found just before them.
    const auto subtract = [&](Size first, Size last, Size depth) {
        const Size known = lower ? first - depth : last;
        if (depth) b.subtract_product(top + first, top + last, t.from(first, known), depth, b[top + known]);
    };
    for (Size done = 0; done < n; done += b.kTileRows) {
        const Size rows = smaller(b.kTileRows, n - done), first = lower ? done : n - done - rows;
        subtract(first, first + rows, done);
        for (Size step = 0; step < rows; ++step) {
            const Size k = lower ? first + step : first + rows - 1 - step;
            subtract(k, k + 1, step);
            if (triangle != Triangle::kUnitLower) b.divide_row(top + k, t(k, k));
        }
    }
}

// The same for a triangle of any size. The unknowns of one block stay in the cache.
template <class T>
void substitute_in_blocks(bool lower, Strided<T> t, Size n, Matrix<T>& b, Size top) {
    for (Size done = 0; done < n; done += kWidestStrip) {
        const Size depth = smaller(kWidestStrip, n - done), first = lower ? done : n - done - depth;
        substitute(lower ? Triangle::kLower : Triangle::kUpper, t.from(first, first), depth, b, top + first);
        const Size start = lower ? first + depth : 0, end = lower ? n : first;
        b.subtract_tall(top + start, top + end, t.from(start, first), depth, b[top + first]);
    }
}

}  // namespace guarded
}  // namespace
}  // namespace glovebox
