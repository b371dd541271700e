// What each opcode computes, over one tile of a map. No value decides a branch or an address.
#pragma once

#include "division.h"
#include "opcodes.h"
#include "power.h"
#include "trigonometry.h"

namespace glovebox {
namespace {
namespace map {

// T, here and in map.h, is the unsigned integer as wide as a register's lanes.
template <class T>
constexpr Size kGroup = 4 * kLanes<T>;

// A register that holds a broadcast scalar has a step of 0.
template <class T>
struct Source {
    const T* at;
    Size step;
};

// Gives `f` vectors of type V. The longest functions gain nothing from being `Unrolled`.
template <class V, bool Unrolled, class T, class Function>
ALWAYS_INLINE void each(T* to, Size count, Source<T> a, Source<T> b, Source<T> c, Function f) {
    for (T* end = to + count; to < end; to += kGroup<T>) {
        const auto one = [&](Size i) LAMBDA_INLINE {
            store(to + i, (Vector<T>)f((V)load(a.at + i), (V)load(b.at + i), (V)load(c.at + i)));
        };
        if constexpr (Unrolled) {
            UNROLL for (Size i = 0; i < kGroup<T>; i += kLanes<T>) one(i);
        } else {
            _Pragma("GCC unroll 1") for (Size i = 0; i < kGroup<T>; i += kLanes<T>) one(i);
        }
        a.at += a.step, b.at += b.step, c.at += c.step;
    }
}

template <class T>
void apply(Opcode opcode, T* to, Size count, Source<T> x, Source<T> y, Source<T> z) {
    using namespace functions;
    using U = Vector<T>;
    using F = Real<U>;
#define CASE(V, name, result)                                                       \
    case name:                                                                      \
        return each<V, (name < (sizeof(T) == 4 ? kSin : kExp))>(                    \
            to, count, x, y, z,                                                     \
            []([[maybe_unused]] V a, [[maybe_unused]] V b, [[maybe_unused]] V c)    \
                LAMBDA_INLINE { return result; })
    if constexpr (sizeof(T) == 8) switch (opcode) {
        CASE(U, kInt32ToInt64, widen_integer(a));
        CASE(U, kInt32ToFloat64, small_to_real(widen_integer(a)));
        CASE(U, kFloat32ToInt64, saturate<64>(widen_float(a)));
        CASE(U, kFloat32ToFloat64, widen_float(a));
        CASE(U, kInt64ToFloat32, narrow_float(to_real_for_float(a)));
        CASE(F, kFloat64ToInt32, saturate<32>(a));
        CASE(F, kFloat64ToFloat32, narrow_float(a));
        default: break;
    }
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
        default: break;
    }
#undef CASE
}

}  // namespace map
}  // namespace
}  // namespace glovebox
