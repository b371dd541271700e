// The opcodes of a map, and the ops that each of them does.
//
// A register's lanes have 4 or 8 bytes, and hold floats, integers, or booleans as all ones or all
// zeros. An 8-byte lane may hold a 4-byte value in its low half, which only casts read or make.
#pragma once

namespace glovebox {

// Those from kExp on are long functions, and those from kSin on the longest. Those from kPower on
// have two operands.
enum Opcode : unsigned char {
    kCopy, kAnd, kOr, kXor, kNot, kAndNot, kOrNot, kNotAnd, kNotOr, kSame, kWhere, kFalse, kTrue,
    kOneIf, kIntegerOneIf,
    kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum, kNegative, kAbs, kSign, kSquare, kSqrt,
    kRelu, kFloor, kCeil, kRint, kEqual, kNotEqual, kLess, kLessEqual, kGreater, kGreaterEqual,
    kIsNaN, kIsInf, kIsFinite, kNonZero, kToInteger,
    kIntegerAdd, kIntegerSubtract, kIntegerMultiply, kIntegerMaximum, kIntegerMinimum,
    kIntegerNegative, kIntegerAbs, kIntegerSign, kIntegerSquare, kIntegerRelu, kIntegerEqual,
    kIntegerNotEqual, kIntegerLess, kIntegerLessEqual, kIntegerGreater, kIntegerGreaterEqual,
    kIntegerNonZero, kToFloat,
    // These seven need 8-byte lanes.
    kInt32ToInt64, kInt32ToFloat64, kFloat32ToInt64, kFloat32ToFloat64, kInt64ToFloat32,
    kFloat64ToInt32, kFloat64ToFloat32,
    kExp, kExpm1, kLog, kLog1p, kTanh, kSigmoid, kSoftplus, kErf, kErfc,
    kSin, kCos, kPower, kIntegerFloorDivide, kIntegerRemainder,
    kIntegerPower, kFloorDivide, kRemainder, kOpcodes
};

constexpr bool fits_lanes(Opcode opcode, int width) {
    return opcode < kOpcodes && (width == 8 || opcode < kInt32ToInt64 || opcode > kFloat64ToFloat32);
}

// How many operands an opcode reads.
constexpr int arity(Opcode opcode) {
    switch (opcode) {
        case kWhere: return 3;
        case kAnd: case kOr: case kXor: case kAndNot: case kOrNot: case kNotAnd: case kNotOr: case kSame:
        case kAdd: case kSubtract: case kMultiply: case kDivide: case kMaximum: case kMinimum:
        case kEqual: case kNotEqual: case kLess: case kLessEqual: case kGreater: case kGreaterEqual:
        case kIntegerAdd: case kIntegerSubtract: case kIntegerMultiply: case kIntegerMaximum:
        case kIntegerMinimum: case kIntegerEqual: case kIntegerNotEqual: case kIntegerLess:
        case kIntegerLessEqual: case kIntegerGreater: case kIntegerGreaterEqual: return 2;
        default: return opcode >= kPower ? 2 : 1;
    }
}

// About how long one element takes.
constexpr double nanoseconds(Opcode opcode, int width) {
    if (opcode < kExp) return 0.05;
    return (opcode < kSin ? 0.7 : 6) * (width == 8 ? 3 : 1);
}

constexpr Opcode kNone = kOpcodes;

// An op's opcode for each kind of first operand.
struct Translation {
    const char* op;
    Opcode booleans, integers, floats;
};

constexpr Translation kTranslations[] = {
    {"add", kOr, kIntegerAdd, kAdd},
    {"subtract", kNone, kIntegerSubtract, kSubtract},
    {"multiply", kAnd, kIntegerMultiply, kMultiply},
    {"divide", kNone, kNone, kDivide},
    {"floor_divide", kNone, kIntegerFloorDivide, kFloorDivide},
    {"remainder", kNone, kIntegerRemainder, kRemainder},
    {"power", kNone, kIntegerPower, kPower},
    {"maximum", kOr, kIntegerMaximum, kMaximum},
    {"minimum", kAnd, kIntegerMinimum, kMinimum},
    {"negative", kNone, kIntegerNegative, kNegative},
    {"abs", kCopy, kIntegerAbs, kAbs},
    {"sign", kNone, kIntegerSign, kSign},
    {"square", kNone, kIntegerSquare, kSquare},
    {"relu", kNone, kIntegerRelu, kRelu},
    {"floor", kCopy, kCopy, kFloor},
    {"ceil", kCopy, kCopy, kCeil},
    {"rint", kNone, kNone, kRint},
    {"sqrt", kNone, kNone, kSqrt},
    {"exp", kNone, kNone, kExp},
    {"expm1", kNone, kNone, kExpm1},
    {"log", kNone, kNone, kLog},
    {"log1p", kNone, kNone, kLog1p},
    {"tanh", kNone, kNone, kTanh},
    {"sigmoid", kNone, kNone, kSigmoid},
    {"softplus", kNone, kNone, kSoftplus},
    {"erf", kNone, kNone, kErf},
    {"erfc", kNone, kNone, kErfc},
    {"sin", kNone, kNone, kSin},
    {"cos", kNone, kNone, kCos},
    {"equal", kSame, kIntegerEqual, kEqual},
    {"not_equal", kXor, kIntegerNotEqual, kNotEqual},
    {"less", kNotAnd, kIntegerLess, kLess},
    {"less_equal", kNotOr, kIntegerLessEqual, kLessEqual},
    {"greater", kAndNot, kIntegerGreater, kGreater},
    {"greater_equal", kOrNot, kIntegerGreaterEqual, kGreaterEqual},
    {"isnan", kFalse, kFalse, kIsNaN},
    {"isinf", kFalse, kFalse, kIsInf},
    {"isfinite", kTrue, kTrue, kIsFinite},
    {"logical_and", kAnd, kNone, kNone},
    {"logical_or", kOr, kNone, kNone},
    {"logical_xor", kXor, kNone, kNone},
    {"logical_not", kNot, kNone, kNone},
    {"bitwise_and", kAnd, kAnd, kNone},
    {"bitwise_or", kOr, kOr, kNone},
    {"bitwise_xor", kXor, kXor, kNone},
    {"invert", kNot, kNot, kNone},
    {"mask", kAnd, kAnd, kAnd},
    {"where", kWhere, kNone, kNone},
    {"bitcast", kNone, kCopy, kCopy},
};

// A cast's opcode, from a row's dtype to a column's.
constexpr const char* kDTypes[] = {"bool", "int32", "int64", "float32", "float64"};
constexpr Opcode kCasts[5][5] = {
    {kCopy, kIntegerOneIf, kIntegerOneIf, kOneIf, kOneIf},
    {kIntegerNonZero, kCopy, kInt32ToInt64, kToFloat, kInt32ToFloat64},
    {kIntegerNonZero, kCopy, kCopy, kInt64ToFloat32, kToFloat},
    {kNonZero, kToInteger, kFloat32ToInt64, kCopy, kFloat32ToFloat64},
    {kNonZero, kFloat64ToInt32, kToInteger, kFloat64ToFloat32, kCopy},
};

// Whether NumPy's kernel, whose time depends on the values, is clearly faster for ordinary ones.
constexpr bool numpy_is_faster(Opcode opcode, int width) {
    if (opcode == kSin || opcode == kCos) return width == 4;
    if (opcode == kFloorDivide || opcode == kRemainder || opcode == kIntegerRemainder) return width == 8;
    return opcode == kPower || opcode == kIntegerFloorDivide;
}

}  // namespace glovebox
