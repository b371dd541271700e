// LU with row pivoting for one matrix at a time, in which no branch or address depends on a value.
//
// Within a strip of columns no rows are swapped. A pivot's row is only marked as used, and is read
// by a masked scan of all rows. A network then brings the strip's pivot rows to the top, in every
// strip, and the rest of the matrix is updated by an ordinary product. Threads take whole strips.
#pragma once

#include "../determinant.h"
#include "network.h"
#include "strips.h"

namespace glovebox {
namespace {
namespace guarded {

// Factors one strip, a block of columns at a time. A block is held transposed, as in blocked.h.
// Rows and steps are numbered in floats, which every instruction set can compare in vectors.
template <class T>
class StripFactorizer {
    using V = Vector<T>;
    using M = Mask<T>;
    static constexpr Size W = kLanes<T>, B = kBlock<T>;
    static constexpr T kInfinity = std::numeric_limits<T>::infinity();

    // For each step of a block: its column, its multipliers, and a mask that marks its pivot's row.
    Matrix<T> columns_, multipliers_, marks_;
    Matrix<T> pivot_rows_;
    Scratch<T> numbers_, steps_;  // A row's step is `unused` until it gives a pivot. Padding has -1.
    T triangle_[B][B] = {};       // The block's entries in each pivot's row.

  public:
    explicit StripFactorizer(const Strips<T>& a)
        : columns_(B, a.n), multipliers_(B, a.n), marks_(B, a.n), pivot_rows_(B, a.columns),
          numbers_(a.height), steps_(a.height) {
        for (Size i = 0; i < a.height; ++i) numbers_[i] = i;
    }

    // Factors `depth` columns of the `rows` rows from `top` on. Each row gets a key: the step at
    // which it gave the pivot, or else `depth`. Sorted by those, the rows are L and U in place.
    void factor(Matrix<T>& a, Size top, Size rows, Size depth, T* pivots, std::int32_t* keys) {
        const Size height = round_up(rows, W);
        for (Size i = 0; i < height; ++i) steps_[i] = i < rows ? depth : -1;
        for (Size first = 0; first < depth; first += B) {
            const Size steps = smaller(B, depth - first), width = smaller(B, a.width - first);
            copy_transposed(a[top] + first, a.stride, height, width, columns_[0], columns_.stride);
            for (Size c = 0; c < steps; ++c) {
                mark(c, search(c, height, depth), height, first + c);
                eliminate(c, height, depth);
                pivots[first + c] = triangle_[c][c];
            }
            copy_transposed(columns_[0], columns_.stride, width, height, a[top] + first, a.stride);
            const Size rest = first + B;
            if (rest >= depth) break;
            // A pivot's row is brought up to date by the same operations as any other, so that a
            // repeated row cancels exactly. Rows that are used have multipliers of zero.
            read_pivot_rows(a, top, rows, rest);
            for (Size c = 1; c < B; ++c)
                pivot_rows_.subtract_product(c, c + 1, {triangle_[c], 0, 1}, c, pivot_rows_[0], rest);
            a.subtract_product(top, top + rows, multipliers_.transposed(), B, pivot_rows_[0], rest);
        }
        for (Size i = 0; i < rows; ++i) keys[i] = std::int32_t(steps_[i]);
    }

  private:
    static void copy_transposed(const T* from, Size from_stride, Size rows, Size columns, T* to,
                                Size to_stride) {
        for (Size i = 0; i < rows; i += W)
            for (Size j = 0; j < columns; j += W) {
                V square[W];
                UNROLL for (Size w = 0; w < W; ++w) square[w] = load(from + (i + w) * from_stride + j);
                transpose<T>(square);
                UNROLL for (Size w = 0; w < W; ++w) store(to + (j + w) * to_stride + i, square[w]);
            }
    }

    // The first unused row with the largest entry in column c, in every lane. NaN counts as infinite.
    ALWAYS_INLINE V search(Size c, Size height, T unused) const {
        V best = splat<T>(-1), row = {};
        for (Size i = 0; i < height; i += W) {
            V size = magnitude<T>(load(columns_[c] + i));
            size = size < kInfinity ? size : splat(kInfinity);
            size = load<T>(steps_ + i) == unused ? size : splat<T>(-1);
            row = size > best ? load<T>(numbers_ + i) : row;
            best = size > best ? size : best;
        }
        const V largest = fold<T>(best, [](V a, V b) LAMBDA_INLINE { return a > b ? a : b; });
        return fold<T>(best == largest ? row : splat(kInfinity),
                       [](V a, V b) LAMBDA_INLINE { return a < b ? a : b; });
    }

    // Marks `row` as that of a step, which is the block's c-th, and reads its entries in the block.
    ALWAYS_INLINE void mark(Size c, V row, Size height, T step) {
        const T* const data = columns_[0];
        const Size stride = columns_.stride;
        M found[B] = {};
        for (Size i = 0; i < height; i += W) {
            const M here = opaque<T>(load<T>(numbers_ + i) == row);
            store(marks_[c] + i, (V)here);
            store<T>(steps_ + i, blend<T>(here, splat(step), load<T>(steps_ + i)));
            UNROLL for (Size j = 0; j < B; ++j) found[j] |= here & (M)load(data + j * stride + i);
        }
        UNROLL for (Size j = 0; j < B; j += W) {
            V square[W];
            UNROLL for (Size w = 0; w < W; ++w) square[w] = (V)found[j + w];
            transpose<T>(square);
            M entries = {};
            UNROLL for (Size w = 0; w < W; ++w) entries |= (M)square[w];
            store(triangle_[c] + j, (V)entries);
        }
    }

    // Below a zero pivot, the multipliers are zeros.
    ALWAYS_INLINE void eliminate(Size c, Size height, T unused) {
        T* const data = columns_[0];
        const Size stride = columns_.stride;
        const V pivot = splat(triangle_[c][c]), divisor = blend<T>(pivot == 0, splat<T>(1), pivot);
        for (Size i = 0; i < height; i += W) {
            const M below = load<T>(steps_ + i) == unused;
            const V entries = load(data + c * stride + i), factors = blend<T>(below, entries / divisor, V{});
            store(multipliers_[c] + i, factors);
            store(data + c * stride + i, blend<T>(below, factors, entries));
            for (Size j = c + 1; j < B; ++j)
                store(data + j * stride + i, load(data + j * stride + i) - factors * triangle_[c][j]);
        }
    }

    // Copies the block's marked rows, from column `first` on. Eight sums stay in registers.
    void read_pivot_rows(const Matrix<T>& a, Size top, Size rows, Size first) {
        constexpr Size kTogether = 8;
        const Size stride = a.stride, mark_stride = marks_.stride;
        for (Size j = first; j < a.width; j += W)
            for (Size c = 0; c < B; c += kTogether) {
                const T *const entries = a[top] + j, *const marks = marks_[c];
                M found[kTogether] = {};
                for (Size i = 0; i < rows; ++i) {
                    const M own = (M)in_register<T>(load(entries + i * stride));
                    UNROLL for (Size e = 0; e < kTogether; ++e) {
                        Integer<T> marked;
                        __builtin_memcpy(&marked, marks + e * mark_stride + i, sizeof marked);
                        found[e] |= own & marked;
                    }
                }
                UNROLL for (Size e = 0; e < kTogether; ++e) store(pivot_rows_[c + e] + j, (V)found[e]);
            }
    }
};

// A system a x = b. `a` ends as U, and `b` as the solution.
template <class T>
struct System {
    using V = Vector<T>;

    Strips<T> a, b;
    Scratch<T> pivots;

    System(Size n, Size m, Team team)
        : a(n, n), b(n, m), pivots(n), team_(team), factorizer_(a),
          networks_{{n, a.columns}, {n, a.columns}}, keys_(n) {}

    // Reads a matrix and factors it, P A = L U, while `b` becomes L^-1 P b. The product that is
    // returned has the sign of P and knows whether A is finite. It does not have the pivots yet.
    PivotProduct<T> eliminate(const T* matrix) {
        PivotProduct<T> product;
        product.spoilt = a.read(matrix);
        std::int32_t odd = factor(0);
        for (Size strip = 0; strip < a.count; ++strip) {
            const Size next = strip + 1, later = a.count - next;
            in_parallel(team_, later + b.count, [&](Size part) {
                if (part >= later) return update(strip, b, b.top(part - later));
                update(strip, a, a.top(next + part));
                // The next strip is factored at once, while other threads update the rest.
                if (part == 0) odd ^= factor(next);
            });
        }
        product.fraction = splat(T(1 - 2 * odd));
        return product;
    }

    void substitute_back() {
        in_parallel(team_, b.count, [&](Size side) {
            for (Size strip = a.count - 1; strip >= 0; --strip) {
                const Size first = strip * a.columns, depth = a.filled(strip), top = b.top(side);
                const Strided<T> upper = a.strided().from(a.top(strip), 0);
                substitute(Triangle::kUpper, upper.from(first, 0), depth, b, top + first);
                b.subtract_tall(top, top + first, upper, depth, b[top + first]);
            }
        });
    }

  private:
    // Returns 1 if the strip's rows took an odd permutation, and else 0.
    std::int32_t factor(Size strip) {
        const Size first = strip * a.columns, depth = a.filled(strip), rows = a.n - first;
        Network<T>& network = networks_[strip % 2];
        factorizer_.factor(a, a.top(strip) + first, rows, depth, pivots + first, keys_);
        const std::int32_t odd = network.select(keys_, rows, depth);
        network.replay(a, a.top(strip) + first);
        return odd;
    }

    // Applies a factored strip to the strip of x that starts at row `top`.
    void update(Size strip, Matrix<T>& x, Size top) {
        const Size first = strip * a.columns, depth = a.filled(strip), corner = top + first;
        const Strided<T> lower = a.strided().from(a.top(strip) + first, 0);
        networks_[strip % 2].replay(x, corner);
        substitute(Triangle::kUnitLower, lower, depth, x, corner);
        x.subtract_tall(corner + depth, top + a.n, lower.from(depth, 0), depth, x[corner]);
    }

    const Team team_;
    StripFactorizer<T> factorizer_;
    Network<T> networks_[2];  // One is replayed while the next is recorded.
    Scratch<std::int32_t> keys_;
};

// Without `right`, the right-hand side is the identity.
template <class T>
void eliminate_each(Size count, Size n, Size m, const T* left, const T* right, T* x,
                    Determinants<T> determinants, Team team) {
    System<T> system(n, m, team);
    for (Size index = 0; index < count; ++index) {
        if (right) system.b.read(right + index * n * m);
        else system.b.set_identity();
        PivotProduct<T> product = system.eliminate(left + index * n * n);
        for (Size k = 0; k < n; ++k) product.multiply(splat(system.pivots[k]));
        product.write(determinants, index, 1);
        system.substitute_back();
        system.b.write(x + index * n * m, product.failed());
    }
}

// By the method of adjugate.h.
template <class T>
void adjugate_each(Size count, Size n, const T* input, T* output, Team team) {
    using V = Vector<T>;
    System<T> system(n, n, team);
    Scratch<T> zeros(n + kLanes<T>);  // How many zero pivots come before each step.
    for (Size index = 0; index < count; ++index) {
        system.b.set_identity();
        PivotProduct<T> product = system.eliminate(input + index * n * n);
        for (Size k = 0; k < n; ++k) {
            const Mask<T> zero = splat(system.pivots[k]) == 0;
            const V pivot = blend<T>(zero, splat<T>(1), splat(system.pivots[k]));
            product.multiply(pivot);
            system.a[system.a.top(k / system.a.columns) + k][k % system.a.columns] = pivot[0];
            zeros[k + 1] = zeros[k] + blend<T>(zero, splat<T>(1), V{})[0];
        }
        system.a.each_vector([&](T* own, Size i, Size j, Size) LAMBDA_INLINE {
            store(own, blend<T>(load<T>(zeros + j) > zeros[i + 1], V{}, load(own)));
        });
        system.b.each_vector([&](T* own, Size i, Size, Size) LAMBDA_INLINE {
            store(own, blend<T>(splat(zeros[n]) > zeros[i + 1], V{}, load(own)));
        });
        system.substitute_back();
        system.b.each_vector([&](T* own, Size i, Size, Size) LAMBDA_INLINE {
            store(own, blend<T>(splat(zeros[i]) > 0, V{}, product.times(load(own))));
        });
        system.b.write(output + index * n * n, product.spoilt);
    }
}

}  // namespace guarded
}  // namespace
}  // namespace glovebox
