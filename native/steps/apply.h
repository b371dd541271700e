// What each opcode computes, over one group of vectors. No value decides a branch or an address.
#pragma once

#include "division.h"
#include "opcodes.h"
#include "power.h"
#include "trigonometry.h"

namespace glovebox {
namespace {
namespace map {

// T, here and in map.h, is the unsigned integer as wide as a register's lanes.
constexpr int kGroupVectors = 8;
template <class T>
constexpr Size kGroup = kGroupVectors * kLanes<T>;

// A group that stays in the processor's registers from one op to the next.
template <class T>
using Accumulator = Vector<T>[kGroupVectors];

template <class T>
ALWAYS_INLINE void load_group(Accumulator<T>& to, const T* from) {
    UNROLL for (int i = 0; i < kGroupVectors; ++i) to[i] = load(from + i * kLanes<T>);
}

template <class T>
ALWAYS_INLINE void store_group(T* to, const Accumulator<T>& from) {
    UNROLL for (int i = 0; i < kGroupVectors; ++i) store(to + i * kLanes<T>, from[i]);
}

// One vector's chain of dependent instructions leaves the processor idle, so `Ways` go side by side.
template <class V, int Ways, class T, class Function>
ALWAYS_INLINE void each(T* x, const T* y, Size count, Function f) {
    _Pragma("GCC unroll 1") for (Size i = 0; i < count; i += Ways * kLanes<T>) {
        V found[Ways];
        UNROLL for (int j = 0; j < Ways; ++j)
            found[j] = (V)f((V)load(x + i + j * kLanes<T>), (V)load(y + i + j * kLanes<T>));
        UNROLL for (int j = 0; j < Ways; ++j) store(x + i + j * kLanes<T>, (Vector<T>)found[j]);
    }
}

// Replaces the first `count` elements of x, rounded up to whole vectors, by a long function's values.
template <class T>
__attribute__((noinline)) void apply_long(Opcode opcode, T* x, const T* y, Size count) {
    using namespace functions;
    using U = Vector<T>;
    using F = Real<U>;
#define CASE(V, name, result)                                                         \
    case name:                                                                        \
        return each<V, (name < kSin && sizeof(T) == 4 ? 4 : 1)>(                      \
            x, y, count, [](V a, [[maybe_unused]] V b) LAMBDA_INLINE { return result; })
    switch (opcode) {
        CASE(F, kExp, functions::exp(a));
        CASE(F, kExpm1, functions::expm1(a));
        CASE(F, kLog, functions::log(a));
        CASE(F, kLog1p, functions::log1p(a));
        CASE(F, kTanh, functions::tanh(a));
        CASE(F, kSigmoid, sigmoid(a));
        CASE(F, kSoftplus, softplus(a));
        CASE(F, kErf, functions::erf(a));
        CASE(F, kErfc, functions::erfc(a));
        CASE(F, kSin, functions::sin(a));
        CASE(F, kCos, functions::cos(a));
        CASE(F, kPower, power(a, b));
        CASE(F, kFloorDivide, divide_floats(a, b).quotient);
        CASE(F, kRemainder, divide_floats(a, b).remainder);
        CASE(U, kIntegerPower, integer_power(a, b));
        CASE(U, kIntegerFloorDivide, divide_integers(a, b).quotient);
        CASE(U, kIntegerRemainder, divide_integers(a, b).remainder);
        default: return;
    }
#undef CASE
}

// x = opcode(x, y, z). Only the first `count` elements matter.
template <class T>
ALWAYS_INLINE void apply(Opcode opcode, Accumulator<T>& x, const T* y, const T* z, Size count) {
    using namespace functions;
    using U = Vector<T>;
    using F = Real<U>;
#define EACH(V, result)                                                                 \
    UNROLL for (int i = 0; i < kGroupVectors; ++i) {                                    \
        [[maybe_unused]] const V a = (V)x[i], b = (V)load(y + i * kLanes<T>),           \
                                 c = (V)load(z + i * kLanes<T>);                        \
        x[i] = (U)(result);                                                             \
    }
#define CASE(V, name, result) case name: EACH(V, result) return
#define WIDE_CASE(V, name, result) case name: if constexpr (sizeof(T) == 8) { EACH(V, result) } return
    switch (opcode) {
        CASE(U, kCopy, a);
        CASE(U, kAnd, a & b);
        CASE(U, kOr, a | b);
        CASE(U, kXor, a ^ b);
        CASE(U, kNot, ~a);
        CASE(U, kAndNot, a & ~b);
        CASE(U, kOrNot, a | ~b);
        CASE(U, kNotAnd, ~a & b);
        CASE(U, kNotOr, ~a | b);
        CASE(U, kSame, ~(a ^ b));
        CASE(U, kWhere, where(a, b, c));
        CASE(U, kFalse, U{});
        CASE(U, kTrue, ~U{});
        CASE(U, kOneIf, only(a, all<F>(1)));
        CASE(U, kIntegerOneIf, a & 1);

        CASE(F, kAdd, a + b);
        CASE(F, kSubtract, a - b);
        CASE(F, kMultiply, a * b);
        CASE(F, kDivide, a / b);
        CASE(F, kMaximum, where(holds(a > b) | holds(a != a), a, b));
        CASE(F, kMinimum, where(holds(a < b) | holds(a != a), a, b));
        CASE(F, kNegative, -a);
        CASE(F, kAbs, lanewise::abs(a));
        CASE(F, kSign, where(a == a, only(a != 0, times_sign_of(a, all<F>(1))), a));
        CASE(F, kSquare, a * a);
        CASE(F, kSqrt, square_root(a));
        CASE(F, kRelu, only(~holds(a <= 0), a));
        CASE(F, kFloor, lanewise::floor(a));
        CASE(F, kCeil, -lanewise::floor(-a));
        CASE(F, kRint, lanewise::rint(a));
        CASE(F, kEqual, holds(a == b));
        CASE(F, kNotEqual, holds(a != b));
        CASE(F, kLess, holds(a < b));
        CASE(F, kLessEqual, holds(a <= b));
        CASE(F, kGreater, holds(a > b));
        CASE(F, kGreaterEqual, holds(a >= b));
        CASE(F, kIsNaN, holds(a != a));
        CASE(F, kIsInf, holds(lanewise::abs(a) == kInfinity<F>));
        CASE(F, kIsFinite, is_finite(a));
        CASE(F, kNonZero, holds(a != 0));
        CASE(F, kToInteger, saturate<kWidth<F>>(a));

        CASE(U, kIntegerAdd, a + b);
        CASE(U, kIntegerSubtract, a - b);
        CASE(U, kIntegerMultiply, a * b);
        CASE(U, kIntegerMaximum, where(is_less(a, b), b, a));
        CASE(U, kIntegerMinimum, where(is_less(a, b), a, b));
        CASE(U, kIntegerNegative, -a);
        CASE(U, kIntegerAbs, negate_if(has_sign(a), a));
        CASE(U, kIntegerSign, has_sign(a) | (is_nonzero(a) & 1));
        CASE(U, kIntegerSquare, a * a);
        CASE(U, kIntegerRelu, a & ~has_sign(a));
        CASE(U, kIntegerEqual, ~is_nonzero(a ^ b));
        CASE(U, kIntegerNotEqual, is_nonzero(a ^ b));
        CASE(U, kIntegerLess, is_less(a, b));
        CASE(U, kIntegerLessEqual, ~is_less(b, a));
        CASE(U, kIntegerGreater, is_less(b, a));
        CASE(U, kIntegerGreaterEqual, ~is_less(a, b));
        CASE(U, kIntegerNonZero, is_nonzero(a));
        CASE(U, kToFloat, to_real(a));

        WIDE_CASE(U, kInt32ToInt64, widen_integer(a));
        WIDE_CASE(U, kInt32ToFloat64, small_to_real(widen_integer(a)));
        WIDE_CASE(U, kFloat32ToInt64, saturate<64>(widen_float(a)));
        WIDE_CASE(U, kFloat32ToFloat64, widen_float(a));
        WIDE_CASE(U, kInt64ToFloat32, narrow_float(to_real_for_float(a)));
        WIDE_CASE(F, kFloat64ToInt32, saturate<32>(a));
        WIDE_CASE(F, kFloat64ToFloat32, narrow_float(a));
        default: {
            alignas(VECTOR_BYTES) T values[kGroup<T>];
            store_group(values, x);
            apply_long(opcode, values, y, count);
            load_group(x, values);
        }
    }
#undef WIDE_CASE
#undef CASE
#undef EACH
}

}  // namespace map
}  // namespace
}  // namespace glovebox
