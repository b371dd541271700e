// Pivoted elimination of matrices whose columns are a few vectors long.
//
// A matrix is held transposed, so the search for a pivot runs along vectors, and the multipliers
// stay in registers while the other columns are updated. No rows are swapped: a pivot's row is only
// marked as used, and the result is put in order as it is written.
#pragma once

#include <type_traits>

#include "determinant.h"

namespace glovebox {
namespace {
namespace columns {

// The most vectors in a column, so that the multipliers fit in the registers.
constexpr Size kLongest = VECTOR_BYTES == 64 ? 8 : VECTOR_BYTES == 32 ? 6 : 0;
// The most columns of a right-hand side.
constexpr Size kWidest = 8;

// Gauss-Jordan also eliminates above the pivot, and builds the inverse in place.
enum class Method { kLU, kGaussJordan };

// One matrix with `Length` vectors to a column, and the state of its elimination.
template <class T, Size Length>
struct Elimination {
    using V = Vector<T>;
    using Keys = Vector<Integer<T>>;
    static constexpr Size W = kLanes<T>, kHeight = Length * W;
    // The steps that one pass over the columns applies. With fewer, loads and stores would be the
    // bottleneck. With more, bringing the pivots' rows up to date would be.
    static constexpr Size kPanel = VECTOR_BYTES == 64 || Length <= 3 ? 3 : 2;
    // A key is an entry's magnitude, with its lowest bits replaced by kRowBits minus its row.
    static constexpr Integer<T> kRowBits = kHeight < 64 ? 63 : 255;

    Keys unused[Length];  // The mask that makes each row's key, or 0 once it has given a pivot.
    alignas(V) T multipliers[kPanel][kHeight];
    T pivot_of_row[kHeight];
    int row_of_step[kHeight + kPanel], step_of_row[kHeight];
    T* data;

    ALWAYS_INLINE T* column(Size j) const { return data + j * kHeight; }

    // Copies a row-major matrix in, and returns whether all of it is finite.
    ALWAYS_INLINE bool read(const T* from, Size n) {
        V checks[2] = {};
        for (Size v = 0; v < Length; ++v) {
            for (Size start = 0; start < n; start += W) {
                const Size j = Length == 1 ? 0 : smaller(start, n - W);
                V square[W];
                UNROLL for (Size w = 0; w < W; ++w) {
                    const T* const row = from + smaller(v * W + w, n - 1) * n + j;
                    square[w] = Length == 1 ? load_first(row, n) : load(row);
                    checks[w % 2] += square[w] * 0;
                }
                transpose<T>(square);
                UNROLL for (Size w = 0; w < W; ++w) store(column(j + w) + v * W, square[w]);
            }
            const Keys rows = lane_numbers<T>(v * W);
            unused[v] = (rows < Integer<T>(n)) & (std::numeric_limits<Integer<T>>::max() - rows);
        }
        return lane_sum<T>(checks[0] + checks[1]) == 0;
    }

    // The largest key of a column, in every lane. One maximum finds both the magnitude and the row.
    // Entries that agree in all but the row's bits tie, and the first of them wins.
    //
    // Keys are compared as integers: as floats they could be NaN or denormal, and a processor that
    // flushes denormals would erase the row. Only an unused row has a key above 0, so one always wins.
    static ALWAYS_INLINE Keys search(const V* own, const Keys* unused) {
        using Bits = Vector<std::make_unsigned_t<Integer<T>>>;
        const auto larger = [](Keys a, Keys b) LAMBDA_INLINE { return a > b ? a : b; };
        Keys best = {};
        UNROLL for (Size v = 0; v < Length; ++v) {
            // Rounded up, so that no entry ties with a zero. A denormal that is flushed counts as one.
            const V entries = own[v];
            const Keys rounded = entries != 0 ? (Keys)((Bits)entries + kRowBits) : Keys{};
            const Keys key = (rounded | kRowBits) & unused[v];
            best = v ? larger(key, best) : key;
        }
        return fold<Integer<T>>(best, larger);
    }

    ALWAYS_INLINE Keys search(Size k) const {
        V own[Length];
        UNROLL for (Size v = 0; v < Length; ++v) own[v] = load(column(k) + v * W);
        return search(own, unused);
    }

    // Makes the multipliers of step k, which is the c-th of its panel. Returns the pivot.
    template <Method How>
    ALWAYS_INLINE T divide(Size k, Size c, Keys winner) {
        T* const own = column(k);
        const Size row = ~winner[0] & kRowBits;
        const T pivot = own[row];
        UNROLL for (Size v = 0; v < Length; ++v) {
            const auto others = lane_numbers<T>(v * W) != (~winner & kRowBits);
            const V ratios = load(own + v * W) / pivot;
            unused[v] = others ? unused[v] : Keys{};
            if constexpr (How == Method::kGaussJordan) {
                store(multipliers[c] + v * W, others ? ratios : V{});
                // The panel's update turns this column of the identity into one of the inverse.
                store(own + v * W, others ? V{} : splat<T>(1));
            } else {
                store(multipliers[c] + v * W, unused[v] != 0 ? ratios : V{});
            }
        }
        row_of_step[k] = int(row);
        step_of_row[row] = int(k);
        return pivot_of_row[row] = pivot;
    }

    // Applies the first `Steps` steps of the panel that starts at `first` to `count` columns.
    // A pivot's row is brought up to date by the same operations as any other, so that a repeated
    // row cancels exactly.
    template <Size Steps>
    ALWAYS_INLINE void update(Size first, T* to, Size count, Size stride = kHeight) const {
        V factors[Steps][Length], triangle[Steps][Steps];
        Size rows[Steps];
        UNROLL for (Size c = 0; c < Steps; ++c) {
            rows[c] = row_of_step[first + c];
            UNROLL for (Size v = 0; v < Length; ++v) factors[c][v] = load(multipliers[c] + v * W);
            UNROLL for (Size e = 0; e < c; ++e) triangle[c][e] = broadcast(multipliers[e][rows[c]]);
        }
        _Pragma("GCC unroll 2") for (Size j = 0; j < count; ++j) {
            T* const own = to + j * stride;
            V tops[Steps];
            UNROLL for (Size c = 0; c < Steps; ++c) {
                tops[c] = broadcast(own[rows[c]]);
                UNROLL for (Size e = 0; e < c; ++e) tops[c] -= triangle[c][e] * tops[e];
            }
            UNROLL for (Size v = 0; v < Length; ++v) {
                V entries = load(own + v * W);
                UNROLL for (Size c = 0; c < Steps; ++c) entries -= factors[c][v] * tops[c];
                store(own + v * W, entries);
            }
        }
    }

    // Applies the panel, whose first `depth` steps were taken, to the columns [begin, end).
    template <Size Steps = kPanel>
    ALWAYS_INLINE void apply_panel(Size first, Size depth, Size begin, Size end) const {
        if constexpr (Steps > 1)
            if (depth < Steps) return apply_panel<Steps - 1>(first, depth, begin, end);
        // Going back and forth finds the last columns still in the cache, if not all of them fit.
        const bool back = Length > 4 && first / kPanel % 2;
        update<Steps>(first, column(back ? end - 1 : begin), end - begin, back ? -kHeight : kHeight);
    }

    // After Gauss-Jordan, row i is row step_of_row[i] of the inverse times its pivot, and column
    // step_of_row[j] is the inverse's column j.
    ALWAYS_INLINE void write_inverse(T* to, Size n) const {
        for (Size v = 0; v < Length; ++v) {
            const V reciprocals = 1 / load(pivot_of_row + v * W);
            for (Size start = 0; start < n; start += W) {
                const Size j = Length == 1 ? 0 : smaller(start, n - W);
                V square[W];
                UNROLL for (Size w = 0; w < W; ++w)
                    square[w] = load(column(step_of_row[j + w]) + v * W) * reciprocals;
                transpose<T>(square);
                UNROLL for (Size w = 0; w < W; ++w) {
                    if (v * W + w >= n) break;
                    T* const row = to + step_of_row[v * W + w] * n + j;
                    Length == 1 ? store_first(row, square[w], n) : store(row, square[w]);
                }
            }
        }
    }

    // The right-hand side [n, m] follows the matrix's columns.
    ALWAYS_INLINE void read_right_side(const T* from, Size n, Size m) {
        for (Size j = 0; j < m; ++j) {
            store(column(n + j) + kHeight - W, V{});
            for (Size i = 0; i < n; ++i) column(n + j)[i] = from[i * m + j];
        }
    }

    // After LU, one step of back substitution: unknown k for the right-hand side in column j.
    ALWAYS_INLINE T substitute(Size k, Size j) {
        const T unknown = column(j)[row_of_step[k]] / column(k)[row_of_step[k]];
        UNROLL for (Size v = 0; v < Length; ++v)
            store(column(j) + v * W, load(column(j) + v * W) - unknown * load(column(k) + v * W));
        return unknown;
    }
};

// Matrices that take each step together, as one search is a long chain of dependent instructions.
// The pivots of kLanes consecutive matrices are kept, so that their determinants share a vector.
template <class T, Size Length>
class Team {
    using Member = Elimination<T, Length>;
    static constexpr Size W = kLanes<T>, kPanel = Member::kPanel;

  public:
    // AVX-512 has about enough registers for two matrices whose columns are one vector.
    static constexpr bool kInRegisters = VECTOR_BYTES == 64 && Length == 1;
    // Otherwise, as many as fit in the L1 cache.
    static constexpr Size kBytes = Length * VECTOR_BYTES;
    static constexpr Size kSize = kInRegisters ? 2 : kBytes <= 128 ? 4 : kBytes <= 192 ? 2 : 1;

    Team(Size n, Size m)
        : n_(n), room_((n + m < W ? W : n + m) * Member::kHeight), members_(kSize),
          data_(kSize * room_), pivots_(n * W), rows_(n * W) {
        for (Size g = 0; g < kSize; ++g) members_[g].data = data_ + g * room_;
    }

    ALWAYS_INLINE Member& operator[](Size g) const { return members_[g]; }

    // Calls work(index, present) for each team of the batch, once it has been read. A short last
    // team repeats its last matrix. `results` has `size` entries for each matrix.
    template <class Work>
    ALWAYS_INLINE void run(Size count, const T* input, Determinants<T> determinants, T* results,
                           Size size, Work work) {
        for (Size group = 0; group < count; group += W) {
            const Size lanes = smaller(W, count - group);
            PivotProduct<T> product;
            for (lane_ = 0; lane_ < lanes; lane_ += kSize) {
                const Size index = group + lane_;
                for (Size g = 0; g < kSize; ++g) {
                    const T* const matrix = input + smaller(index + g, count - 1) * n_ * n_;
                    product.spoilt[lane_ + g] = -!members_[g].read(matrix, n_);
                }
                work(index, smaller(kSize, count - index));
            }
            for (Size k = 0; k < n_; ++k) product.multiply(load(pivots_ + k * W));
            if (determinants.sign || determinants.value) product.multiply(permutation_signs());
            product.write(determinants, group, lanes);
            const Mask<T> failed = product.failed();
            for (Size lane = 0; lane < lanes; ++lane)
                for (Size e = 0; failed[lane] && e < size; ++e)
                    results[(group + lane) * size + e] = kNaN<T>;
        }
    }

    // Finds the pivots and multipliers of the panel that starts at column `first`.
    template <Method How, Size C = 0>
    ALWAYS_INLINE void factor_panel(Size first) {
        const Size k = first + C, lane = lane_;
        Member* const all = members_;
        typename Member::Keys winners[kSize];
        if constexpr (C > 0)
            UNROLL for (Size g = 0; g < kSize; ++g)
                all[g].template update<C>(first, all[g].column(k), 1);
        UNROLL for (Size g = 0; g < kSize; ++g) winners[g] = all[g].search(k);
        UNROLL for (Size g = 0; g < kSize; ++g) {
            pivots_[k * W + lane + g] = all[g].template divide<How>(k, C, winners[g]);
            rows_[k * W + lane + g] = all[g].row_of_step[k];
        }
        if constexpr (C + 1 < kPanel)
            if (k + 1 < n_) factor_panel<How, C + 1>(first);
    }

    // All of Gauss-Jordan, for columns of one vector. A pivot's row is then read by shuffles, so
    // no step waits for a store.
    ALWAYS_INLINE void eliminate_in_registers(const T* next_input, T* next_output) {
        using V = Vector<T>;
        using Keys = typename Member::Keys;
        const Size n = n_;
        Member* const members = members_;
        T* const pivots = pivots_ + lane_;
        Integer<T>* const rows = rows_ + lane_;
        V all[kSize][W], pivot_of_row[kSize];
        Keys unused[kSize];
        UNROLL for (Size g = 0; g < kSize; ++g) {
            UNROLL for (Size j = 0; j < W; ++j) all[g][j] = load(members[g].column(j));
            unused[g] = members[g].unused[0], pivot_of_row[g] = splat<T>(1);
        }
        UNROLL for (Size k = 0; k < W; ++k) {
            if (k >= n) break;
            prefetch(next_input, next_output, k * n * kSize, kSize * W);
            Keys row[kSize];
            V ratios[kSize];
            UNROLL for (Size g = 0; g < kSize; ++g) {
                row[g] = ~Member::search(all[g] + k, unused + g) & Member::kRowBits;
                const auto others = lane_numbers<T>(0) != row[g];
                const V pivot = pick<T>(all[g][k], row[g]);
                ratios[g] = others ? all[g][k] / pivot : V{};
                all[g][k] = others ? -ratios[g] : splat<T>(1);
                unused[g] = others ? unused[g] : Keys{};
                pivot_of_row[g] = others ? pivot_of_row[g] : pivot;
                members[g].step_of_row[row[g][0]] = int(k);
                pivots[k * W + g] = pivot[0], rows[k * W + g] = row[g][0];
            }
            // The next pivot's column goes first.
            UNROLL for (Size j = 1; j < W; ++j)
                UNROLL for (Size g = 0; g < kSize; ++g)
                    all[g][(k + j) % W] -= ratios[g] * pick<T>(all[g][(k + j) % W], row[g]);
        }
        UNROLL for (Size g = 0; g < kSize; ++g) {
            UNROLL for (Size j = 0; j < W; ++j) store(members[g].column(j), all[g][j]);
            store(members[g].pivot_of_row, pivot_of_row[g]);
        }
    }

  private:
    // -1 where the pivots' rows have an odd number of inversions, and else 1.
    Vector<T> permutation_signs() const {
        Mask<T> odd = {};
        const Integer<T>* const rows = rows_;
        for (Size k = 1; k < n_; ++k)
            for (Size j = 0; j < k; ++j) odd ^= (Mask<T>)(load(rows + k * W) - load(rows + j * W));
        return choose<T>(odd, splat<T>(-1), splat<T>(1));
    }

    const Size n_, room_;
    Size lane_ = 0;
    Scratch<Member> members_;
    Scratch<T> data_, pivots_;
    Scratch<Integer<T>> rows_;
};

template <class T, Size Length = 1>
void invert(Size count, Size n, const T* input, T* output, Determinants<T> determinants) {
    if constexpr (Length < kLongest)
        if (n > Length * kLanes<T>)
            return invert<T, Length + 1>(count, n, input, output, determinants);
    constexpr Size kSize = Team<T, Length>::kSize, kPanel = Elimination<T, Length>::kPanel;
    Team<T, Length> team(n, 0);
    team.run(count, input, determinants, output, n * n, [&](Size index, Size present) LAMBDA_INLINE {
        if constexpr (Team<T, Length>::kInRegisters) {
            const Size next = smaller(index + kSize, count - present);
            team.eliminate_in_registers(input + next * n * n, output + next * n * n);
            for (Size g = 0; g < present; ++g) team[g].write_inverse(output + (index + g) * n * n, n);
            return;
        }
        for (Size first = 0; first < n; first += kPanel) {
            const Size depth = smaller(kPanel, n - first);
            team.template factor_panel<Method::kGaussJordan>(first);
            for (Size g = 0; g < present; ++g) {
                const Size next = smaller(index + g + kSize, count - 1);
                prefetch(input + next * n * n, output + (index + g) * n * n, first * n, depth * n);
                team[g].apply_panel(first, depth, 0, n);
            }
        }
        for (Size g = 0; g < present; ++g) team[g].write_inverse(output + (index + g) * n * n, n);
    });
}

template <class T, Size Length = 1>
void solve(Size count, Size n, Size m, const T* left, const T* right, T* x,
           Determinants<T> determinants) {
    if constexpr (Length < kLongest)
        if (n > Length * kLanes<T>)
            return solve<T, Length + 1>(count, n, m, left, right, x, determinants);
    constexpr Size kSize = Team<T, Length>::kSize, kPanel = Elimination<T, Length>::kPanel;
    Team<T, Length> team(n, m);
    team.run(count, left, determinants, x, n * m, [&](Size index, Size present) LAMBDA_INLINE {
        for (Size g = 0; g < present; ++g) team[g].read_right_side(right + (index + g) * n * m, n, m);
        for (Size first = 0; first < n; first += kPanel) {
            const Size depth = smaller(kPanel, n - first);
            team.template factor_panel<Method::kLU>(first);
            for (Size g = 0; g < present; ++g) {
                prefetch(left + smaller(index + g + kSize, count - 1) * n * n, first * n, depth * n);
                team[g].apply_panel(first, depth, first + depth, n + m);
            }
        }
        for (Size k = n - 1; k >= 0; --k)
            for (Size j = 0; j < m; ++j)
                for (Size g = 0; g < present; ++g)
                    x[((index + g) * n + k) * m + j] = team[g].substitute(k, n + j);
    });
}

}  // namespace columns
}  // namespace
}  // namespace glovebox
