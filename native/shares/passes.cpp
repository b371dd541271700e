// The kernels of passes.h. Compiled once for each TARGET, with that target's VECTOR_BYTES.
#include "passes.h"

#include "../masks.h"
#include "outliers.h"

namespace glovebox {
namespace {

using Doubles = Vector<double>;
constexpr Size kWidth = kLanes<double>;
// As many elements as a vector of doubles has.
template <class T>
using Few = typename VectorOf<T, kWidth * sizeof(T)>::Type;

// The first `count` lanes come from memory, and the others are zero.
template <class T>
ALWAYS_INLINE Doubles widen(const T* from, Size count) {
    Few<T> few = {};
    __builtin_memcpy(&few, from, count * sizeof(T));
    // Lane by lane, which GCC turns into one instruction. A conversion of the whole takes three.
    Doubles wide;
    UNROLL for (Size lane = 0; lane < kWidth; ++lane) wide[lane] = few[lane];
    return wide;
}

template <class T, class From>
ALWAYS_INLINE void narrow(T* to, From values, Size count) {
    const Few<T> few = __builtin_convertvector(values, Few<T>);
    __builtin_memcpy(to, &few, count * sizeof(T));
}

template <Size Width = kWidth, class Visit>
ALWAYS_INLINE void along(Size size, Visit visit) {
    Size at = 0;
    for (; at + Width <= size; at += Width) visit(at, Width);
    if (at < size) visit(at, size - at);
}

// Sums down columns take this many rows at a time, and so are loaded and stored less often.
constexpr Size kRows = 4;

// Calls `visit` with the first row of each band of kRows rows, and then with each row left over.
template <class Visit>
ALWAYS_INLINE void in_bands(Size rows, Visit visit) {
    Size at = 0;
    for (; at + kRows <= rows; at += kRows) visit(at, kRows);
    for (; at < rows; ++at) visit(at, 1);
}

template <class T>
ALWAYS_INLINE Vector<T> only_where(Mask<T> mask, Vector<T> x) {
    return (Vector<T>)((Mask<T>)x & mask);
}

template <class T>
ALWAYS_INLINE T total(Vector<T> x) {
    return fold<T>(x, [](Vector<T> p, Vector<T> q) { return p + q; })[0];
}

ALWAYS_INLINE Doubles larger(Doubles a, Doubles b) { return a > b ? a : b; }

// To the nearest integer, by adding a number so large that the fraction is lost.
ALWAYS_INLINE Doubles rounded(Doubles x) { return x + 0x1.8p52 - 0x1.8p52; }

// What is too large for an int32, or NaN, becomes 0.
ALWAYS_INLINE Doubles in_range(Doubles x) {
    return only_where<double>(opaque<double>(magnitude<double>(x) < 0x1p30), x);
}

template <bool Squared, bool SkipNaN>
void powers(Rows<const float> x, bool down, const double* weights, double* sums) {
    const auto power = [](Doubles value) LAMBDA_INLINE {
        if constexpr (SkipNaN) value = value == value ? value : Doubles{};
        return Squared ? value * value : magnitude<double>(value);
    };
    in_bands(x.rows, [&](Size i, Size count) LAMBDA_INLINE {
        const float* band = x.data + i * x.stride;
        if (down) {
            along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
                Doubles sum = widen(sums + j, n);
                UNROLL for (Size r = 0; r < count; ++r)
                    sum += power(widen(band + r * x.stride + j, n) * weights[i + r]);
                narrow(sums + j, sum, n);
            });
            return;
        }
        Doubles sum[kRows] = {};
        along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
            UNROLL for (Size r = 0; r < count; ++r)
                sum[r] += power(widen(band + r * x.stride + j, n) * widen(weights + j, n));
        });
        UNROLL for (Size r = 0; r < count; ++r) sums[i + r] += total<double>(sum[r]);
    });
}

void add_powers(Rows<const float> x, bool down, bool squared, bool skip_nan, const double* weights,
                double* sums) {
    if (squared) (skip_nan ? powers<true, true> : powers<true, false>)(x, down, weights, sums);
    else (skip_nan ? powers<false, true> : powers<false, false>)(x, down, weights, sums);
}

// The number of weights that x takes, and of sums that it gives.
Size terms_of(Rows<const float> x, bool down) { return down ? x.rows : x.columns; }
Size lines_of(Rows<const float> x, bool down) { return down ? x.columns : x.rows; }

void norms(Rows<const float> x, bool down, bool skip_nan, const double* weights, double* out) {
    const Size lines = lines_of(x, down);
    for (Size i = 0; i < lines; ++i) out[i] = 0;
    add_powers(x, down, true, skip_nan, weights, out);
    for (Size i = 0; i < lines; ++i) out[i] = root(out[i]);
}

void term_sizes(Rows<const float> x, bool down, const double* weights, double* out) {
    const Size lines = lines_of(x, down);
    Scratch<double> scales(lines);
    norms(x, down, false, weights, scales);
    for (Size i = 0; i < lines; ++i) scales[i] = 1 / scales[i];
    norms(x, !down, true, scales, out);
}

void equilibrate(Rows<const float> x, bool down, double* balance, double* factors) {
    const Size terms = terms_of(x, down);
    for (Size k = 0; k < terms; ++k) factors[k] = 1;
    term_sizes(x, down, factors, balance);
    along(terms, [&](Size k, Size n) LAMBDA_INLINE {
        const Doubles size = widen(balance + k, n);
        narrow(factors + k, blend<double>(size > 0, 1 / size, Doubles{}), n);
    });
}

void choose_local(Rows<const float> x, bool down, const double* balance, Size count, std::uint8_t* local) {
    const Size terms = terms_of(x, down);
    Scratch<double> sizes(terms);
    term_sizes(x, down, balance, sizes);
    along(terms, [&](Size k, Size n) LAMBDA_INLINE {
        const Doubles size = widen<double>(sizes + k, n) * widen(balance + k, n);
        narrow<double>(sizes + k, blend<double>(size > 0, size, Doubles{}), n);
    });
    mark_extremes(sizes, terms, count, local);
}

// On [0, 1], log2(1 + f) is within 0.008 of f + kBend f (1 - f), and 2^f as near to 1 + f less that
// term. A typical size takes three logarithms and two powers, so kMargin keeps it from being high.
constexpr float kBend = 0.3466f;
constexpr double kMargin = 0.05;

// 2^x, for |x| < 1000.
ALWAYS_INLINE Doubles power_of_two(Doubles x) {
    const Doubles whole = rounded(x - 0.5), f = x - whole;
    const auto scale = (Doubles)((VectorOf<std::uint64_t>::Type)(whole + (0x1p52 + 1023)) << 52);
    return scale * (1 + f - kBend * f * (1 - f));
}

// The typical size of x[i, j] is rows[i] * columns[j].
void typical_sizes(Rows<const float> x, double* rows, double* columns) {
    using Floats = Vector<float>;
    const Size padded = round_up(x.columns, kLanes<float>);
    Scratch<float> logs(padded), counts(padded);
    double all_logs = 0, all_counts = 0;
    in_bands(x.rows, [&](Size i, Size count) LAMBDA_INLINE {
        Floats row_logs[kRows] = {}, row_counts[kRows] = {};
        along<kLanes<float>>(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
            Floats column_logs = load<float>(logs + j), column_counts = load<float>(counts + j);
            UNROLL for (Size r = 0; r < count; ++r) {
                Mask<float> bits = {};
                __builtin_memcpy(&bits, x.data + (i + r) * x.stride + j, n * sizeof(float));
                bits &= 0x7fffffff;
                const Mask<float> normal = (VectorOf<std::uint32_t>::Type)(bits) - 0x800000 < 0x7f000000;
                const Floats f = (Floats)((bits & 0x7fffff) | 0x3f800000) - 1;
                const Floats line = __builtin_convertvector(bits - 0x3f800000, Floats) * 0x1p-23f;
                const Floats log = only_where<float>(normal, line + f * (kBend - kBend * f));
                const Floats one = only_where<float>(normal, splat(1.0f));
                row_logs[r] += log, row_counts[r] += one, column_logs += log, column_counts += one;
            }
            store<float>(logs + j, column_logs), store<float>(counts + j, column_counts);
        });
        UNROLL for (Size r = 0; r < count; ++r) {
            const double sum = total<float>(row_logs[r]), number = total<float>(row_counts[r]);
            rows[i + r] = power_of_two(splat(sum / (number + 1e-9)))[0];
            all_logs += sum, all_counts += number;
        }
    });
    const double overall = all_logs / (all_counts + 1e-9) + kMargin;
    along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
        const Doubles mean = widen<float>(logs + j, n) / (widen<float>(counts + j, n) + 1e-9);
        narrow(columns + j, power_of_two(mean - overall), n);
    });
}

constexpr double kCoarse = 50, kTolerance = 1.0 / 120, kLevel = 0.4;

// The rows of sums that `audit` adds to: the squared errors of coarse entries, the magnitudes, and
// the squared deficits. It returns the largest magnitude.
enum Finding { kErrors, kSizes, kDeficits, kFindings };

double audit(Rows<const float> x, bool down, const double* weights, const double* scales,
             double level, Rows<double> findings) {
    const double *rows = down ? weights : scales, *columns = down ? scales : weights;
    Scratch<double> row_floors(x.rows), column_floors(x.columns), levels(down ? x.rows : x.columns);
    typical_sizes(x, row_floors, column_floors);
    for (Size i = 0; i < x.rows; ++i) row_floors[i] *= rows[i];
    for (Size j = 0; j < x.columns; ++j) column_floors[j] *= columns[j];
    along(down ? x.rows : x.columns, [&](Size k, Size n) LAMBDA_INLINE {
        narrow<double>(levels + k, only_where<double>(widen(weights + k, n) != 0, splat(level)), n);
    });

    Doubles peak = {};
    const auto add = [&](Size i, Size j, Size n, Doubles at_least, Doubles* sums) LAMBDA_INLINE {
        const Doubles value = widen(x.data + i * x.stride + j, n) * rows[i] * widen(columns + j, n);
        const Doubles size = in_range(magnitude<double>(value));
        const Doubles floor = row_floors[i] * widen<double>(column_floors + j, n);
        const Doubles raised = size > 0 ? larger(floor, size) : Doubles{};
        const Doubles error = raised < kCoarse ? size - rounded(size) : Doubles{};
        const Doubles deficit = larger(at_least - raised, Doubles{});
        sums[kErrors] += error * error, sums[kSizes] += size, sums[kDeficits] += deficit * deficit;
        return size;
    };
    const auto found = [&](Size f) LAMBDA_INLINE { return findings.data + f * findings.stride; };
    in_bands(x.rows, [&](Size i, Size count) LAMBDA_INLINE {
        if (down) {
            along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
                Doubles sums[kFindings];
                UNROLL for (Size f = 0; f < kFindings; ++f) sums[f] = widen(found(f) + j, n);
                UNROLL for (Size r = 0; r < count; ++r)
                    peak = larger(peak, add(i + r, j, n, splat(levels[i + r]), sums));
                UNROLL for (Size f = 0; f < kFindings; ++f) narrow(found(f) + j, sums[f], n);
            });
            return;
        }
        Doubles sums[kRows][kFindings] = {};
        along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
            UNROLL for (Size r = 0; r < count; ++r)
                peak = larger(peak, add(i + r, j, n, widen<double>(levels + j, n), sums[r]));
        });
        UNROLL for (Size r = 0; r < count; ++r)
            UNROLL for (Size f = 0; f < kFindings; ++f) found(f)[i + r] += total<double>(sums[r][f]);
    });
    return fold<double>(peak, larger)[0];
}

double bound(Rows<const float> x, bool down, const double* weights, const double* units,
             const double* norms, Size missing, Rows<double> out) {
    const Size count = out.columns;
    const double inner = down ? x.rows : x.columns, level = kLevel * root(0x1p31 / inner);
    Scratch<double> scales(count), sums(kFindings * count);
    for (Size i = 0; i < count; ++i) scales[i] = 1 / units[i];
    const double peak = audit(x, down, weights, scales, level, {sums, kFindings, count, count});
    for (Size i = 0; i < count; ++i) {
        const auto to = [&](Bound row) LAMBDA_INLINE { return out.data + row * out.stride + i; };
        *to(kUnit) = units[i];
        *to(kNoise) = root(sums[kErrors * count + i]) / kTolerance;
        *to(kNorm) = in_range(splat(norms[i] * scales[i]))[0] + root(inner) / 2;
        *to(kMass) = level * sums[kSizes * count + i];
        *to(kGap) = root(sums[kDeficits * count + i] + missing * level * level);
    }
    return peak + 0.5;
}

// 46,340 is the root of the largest int32, and rounding adds at most 1/2 to each term.
constexpr double kLongest = 46340 - 64 / 2 - 1;
static_assert(kTile == 64 * 64);

double measure(Rows<const float> x, bool down, double* weights, const std::uint8_t* local, Size missing,
               const double* other_peak, double* scales, Rows<double> bounds) {
    const Size lines = lines_of(x, down);
    for (Size k = 0; k < terms_of(x, down); ++k)
        weights[k] = blend<double>(everywhere<double>(local[k]), Doubles{}, splat(weights[k]))[0];
    Scratch<double> lengths(lines), units(lines), masses(lines);
    norms(x, down, false, weights, lengths);
    if (other_peak) add_powers(x, down, false, false, weights, masses);
    along(lines, [&](Size i, Size n) LAMBDA_INLINE {
        Doubles unit = widen<double>(lengths + i, n) / kLongest;
        if (other_peak) {
            const Doubles finer = widen<double>(masses + i, n) / ((0x1p31 - 1) / *other_peak - kTile / 2 - 1);
            unit = blend<double>(finer < unit, finer, unit);
        }
        narrow<double>(units + i, unit, n), narrow(scales + i, 1 / unit, n);
    });
    return bound(x, down, weights, units, lengths, missing, bounds);
}

ALWAYS_INLINE std::uint64_t times(std::int32_t a, std::int32_t b) { return std::int64_t(a) * b; }
ALWAYS_INLINE std::uint64_t times(std::int32_t a, std::int64_t b) { return std::uint64_t(a) * b; }

template <class T>
void add_checksums(Rows<const std::int32_t> x, bool down, Rows<const T> weights,
                   Rows<std::uint64_t> sums) {
    static_assert(kVectors == 2);
    const T *__restrict u = weights.data, *__restrict v = u + weights.stride;
    std::uint64_t *__restrict first = sums.data, *__restrict second = first + sums.stride;
    for (Size i = 0; i < x.rows; ++i) {
        const std::int32_t* row = x.data + i * x.stride;
        if (down) {
            const T p = u[i], q = v[i];
            for (Size j = 0; j < x.columns; ++j)
                first[j] += times(row[j], p), second[j] += times(row[j], q);
        } else {
            std::uint64_t p = 0, q = 0;
            for (Size j = 0; j < x.columns; ++j) p += times(row[j], u[j]), q += times(row[j], v[j]);
            first[i] += p, second[i] += q;
        }
    }
}

void to_integers(Rows<const float> x, const double* rows, const double* columns,
                 Rows<std::int32_t> out) {
    in_bands(x.rows, [&](Size i, Size count) LAMBDA_INLINE {
        along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
            const Doubles scale = widen(columns + j, n);
            UNROLL for (Size r = 0; r < count; ++r) {
                const Doubles value = widen(x.data + (i + r) * x.stride + j, n) * rows[i + r] * scale;
                narrow(out.data + (i + r) * out.stride + j, rounded(in_range(value)), n);
            }
        });
    });
}

void to_floats(Rows<const std::int32_t> x, Rows<const double> rows, Rows<const double> columns,
               Rows<const float> local, bool add, Rows<float> out) {
    for (Size i = 0; i < x.rows; ++i) {
        Doubles a[kBounds], b[kBounds];
        UNROLL for (Size f = 0; f < kBounds; ++f) a[f] = splat(rows.data[f * rows.stride + i]);
        float* to = out.data + i * out.stride;
        along(x.columns, [&](Size j, Size n) LAMBDA_INLINE {
            UNROLL for (Size f = 0; f < kBounds; ++f)
                b[f] = widen(columns.data + f * columns.stride + j, n);
            const Doubles unit = a[kUnit] * b[kUnit];
            const Doubles value = widen(x.data + i * x.stride + j, n) * unit +
                                  widen(local.data + i * local.stride + j, n);
            const Doubles noise = a[kNoise] * b[kNorm] + b[kNoise] * a[kNorm];
            const Doubles terms = larger(a[kMass] - b[kGap] * a[kNorm], b[kMass] - a[kGap] * b[kNorm]);
            const auto drowned = (noise > terms) & (noise * unit > magnitude<double>(value));
            const Doubles kept = value + only_where<double>(drowned, splat(kNaN<double>));
            narrow(to + j, add ? kept + widen(to + j, n) : kept, n);
        });
    }
}

}  // namespace

const Passes passes::TARGET = {
    equilibrate, choose_local, take, measure, add_checksums<std::int32_t>, add_checksums<std::int64_t>,
    to_integers, to_floats};

}  // namespace glovebox
