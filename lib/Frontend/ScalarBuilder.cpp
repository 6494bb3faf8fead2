#include "ScalarBuilder.h"

#include "Ast.h"

#include <numbers>

using namespace mlir;

namespace kgen {
namespace {

using Create = Value (*)(OpBuilder &, Location, ValueRange);

template <typename OpType> Value create(OpBuilder &builder, Location loc, ValueRange operands) {
  return OpType::create(builder, loc, operands[0].getType(), operands, ArrayRef<NamedAttribute>());
}

/// The functions that are one op each. A form is null if no call can need it.
struct Direct {
  std::string_view name;
  Create floats, integers = nullptr;
};

constexpr auto DirectOps = std::to_array<Direct>({
    {"+", create<arith::AddFOp>, create<arith::AddIOp>},
    {"-", create<arith::SubFOp>, create<arith::SubIOp>},
    {"*", create<arith::MulFOp>, create<arith::MulIOp>},
    {"maximum", create<arith::MaximumFOp>, create<arith::MaxSIOp>},
    {"minimum", create<arith::MinimumFOp>, create<arith::MinSIOp>},
    {"abs", create<math::AbsFOp>, create<math::AbsIOp>},
    {"/", create<arith::DivFOp>},
    {"sqrt", create<math::SqrtOp>},
    {"rsqrt", create<math::RsqrtOp>},
    {"exp", create<math::ExpOp>},
    {"log", create<math::LogOp>},
    {"pow", create<math::PowFOp>},
    {"exp2", create<math::Exp2Op>},
    {"log1p", create<math::Log1pOp>},
    {"floor", create<math::FloorOp>},
    {"round", create<math::RoundEvenOp>},
    {"&", nullptr, create<arith::AndIOp>},
    {"|", nullptr, create<arith::OrIOp>},
    {"^", nullptr, create<arith::XOrIOp>},
    {"sin", create<math::SinOp>},
    {"cos", create<math::CosOp>},
    {"tanh", create<math::TanhOp>},
    {"erf", create<math::ErfOp>},
    {"sigmoid", create<kg::SigmoidOp>},
});

struct Comparison {
  std::string_view name;
  arith::CmpFPredicate floats;
  arith::CmpIPredicate integers;
};

constexpr auto Comparisons = std::to_array<Comparison>({
    {"<", arith::CmpFPredicate::OLT, arith::CmpIPredicate::slt},
    {"<=", arith::CmpFPredicate::OLE, arith::CmpIPredicate::sle},
    {">", arith::CmpFPredicate::OGT, arith::CmpIPredicate::sgt},
    {">=", arith::CmpFPredicate::OGE, arith::CmpIPredicate::sge},
    {"==", arith::CmpFPredicate::OEQ, arith::CmpIPredicate::eq},
    {"!=", arith::CmpFPredicate::UNE, arith::CmpIPredicate::ne},
});

} // namespace

Type ScalarBuilder::join(Type a, Type b) {
  return a.isF32() || (a.isInteger(64) && !b.isF32()) ? a : b;
}

DType ScalarBuilder::dtypeOf(Type number) { return kg::toDType(number).value_or(DType::I32); }

Type ScalarBuilder::integerType(int64_t value) {
  return builder.getIntegerType(llvm::isInt<32>(value) ? 32 : 64);
}

Value ScalarBuilder::integer(int64_t value, Location loc) {
  return arith::ConstantOp::create(builder, loc, builder.getIntegerAttr(integerType(value), value));
}

Value ScalarBuilder::real(double value, Location loc) {
  return kg::LiteralOp::create(builder, loc, builder.getF32Type(), builder.getF64FloatAttr(value));
}

Value ScalarBuilder::toNumber(Value value) {
  if (!value.getType().isInteger(1))
    return value;
  return arith::ExtUIOp::create(builder, value.getLoc(), builder.getI32Type(), value);
}

Value ScalarBuilder::toCondition(Value value) {
  if (value.getType().isInteger(1))
    return value;
  return apply("!=", {value, integer(0, value.getLoc())}, value.getLoc());
}

Value ScalarBuilder::convert(Value value, Type type) {
  value = toNumber(value);
  Location loc = value.getLoc();
  if (value.getType() == type)
    return value;
  if (auto constant = value.getDefiningOp<arith::ConstantIntOp>(); constant && type.isF32())
    return real(static_cast<double>(constant.value()), loc);
  if (value.getType().isInteger(32) && type.isInteger(64))
    return arith::ExtSIOp::create(builder, loc, type, value);
  return kg::RoundOp::create(builder, loc, value, type);
}

Value ScalarBuilder::asStored(Value value, DType type) {
  return type == DType::Bool ? toCondition(value) : value;
}

Value ScalarBuilder::cast(Value value, DType type, Location loc) {
  if (type == DType::Bool)
    return toCondition(value);
  return kg::RoundOp::create(builder, loc, toNumber(value), kg::toType(builder.getContext(), type));
}

SmallVector<Value> ScalarBuilder::promote(ArrayRef<Value> operands, Type type) {
  for (Value operand : operands)
    if (!operand.getType().isInteger(1))
      type = join(type, operand.getType());
  return llvm::map_to_vector(operands, [&](Value operand) { return convert(operand, type); });
}

Value ScalarBuilder::apply(std::string_view name, ArrayRef<Value> operands, Location loc) {
  if (name == "identity")
    return operands[0];
  if (name == "and" || name == "or" || name == "not") {
    Value a = toCondition(operands[0]);
    if (name == "not")
      return arith::XOrIOp::create(builder, loc, a,
                                   arith::ConstantIntOp::create(builder, loc, 1, 1));
    Value b = toCondition(operands[1]);
    return (name == "and" ? create<arith::AndIOp> : create<arith::OrIOp>)(builder, loc, {a, b});
  }
  if (name == "where") {
    Value condition = toCondition(operands[0]);
    SmallVector<Value> choices = promote(operands.drop_front(), builder.getI32Type());
    return arith::SelectOp::create(builder, loc, condition, choices[0], choices[1]);
  }
  if (ast::findBuiltin(name)->needsIntegers)
    return applyToIntegers(name, operands, loc);
  if (ast::findBuiltin(name)->result == ast::Builtin::Result::Float)
    return applyToFloats(name, promote(operands, builder.getF32Type()), loc);
  return applyToNumbers(name, promote(operands, builder.getI32Type()), loc);
}

Value ScalarBuilder::applyToNumbers(std::string_view name, ArrayRef<Value> operands, Location loc) {
  Value x = operands[0];
  bool isFloat = x.getType().isF32();
  if (name == "square")
    return apply("*", {x, x}, loc);
  if (name == "relu")
    return apply("maximum", {x, integer(0, loc)}, loc);
  // In this order, the gradient at either limit goes to x.
  if (name == "clamp")
    return apply("minimum", {operands[2], apply("maximum", {operands[1], x}, loc)}, loc);
  if (name == "isnan")
    return apply("!=", {x, x}, loc);
  if ((name == "floor" || name == "round") && !isFloat)
    return x;
  if (name == "u-")
    return isFloat ? create<arith::NegFOp>(builder, loc, x) : apply("-", {integer(0, loc), x}, loc);
  if (const auto *comparison = std::ranges::find(Comparisons, name, &Comparison::name);
      comparison != Comparisons.end()) {
    if (isFloat)
      return arith::CmpFOp::create(builder, loc, comparison->floats, x, operands[1]);
    return arith::CmpIOp::create(builder, loc, comparison->integers, x, operands[1]);
  }
  const Direct &direct = *std::ranges::find(DirectOps, name, &Direct::name);
  return (isFloat ? direct.floats : direct.integers)(builder, loc, operands);
}

Value ScalarBuilder::applyToIntegers(std::string_view name, ArrayRef<Value> given, Location loc) {
  auto isCondition = [](Value value) { return value.getType().isInteger(1); };
  if (name == "&" || name == "|" || name == "^")
    return applyToNumbers(name,
                          llvm::all_of(given, isCondition) ? SmallVector<Value>(given)
                                                           : promote(given, builder.getI32Type()),
                          loc);

  SmallVector<Value> operands = promote(given, builder.getI32Type());
  Value x = operands.front(), y = operands.back();
  auto number = [&](int64_t value) { return convert(integer(value, loc), x.getType()); };
  auto with = [&](std::string_view other, Value a, int64_t b) {
    return apply(other, {a, number(b)}, loc);
  };
  auto choose = [&](Value test, Value a, Value b) { return apply("where", {test, a, b}, loc); };
  if (name == "e2m1") {
    // Twice the eight magnitudes, four bits each.
    Value table = number(static_cast<int32_t>(0xC8643210));
    Value twice = with("&", apply(">>", {table, with("*", with("&", x, 7), 4)}, loc), 15);
    Value size = apply("*", {twice, real(0.5, loc)}, loc);
    return choose(with("&", x, 8), apply("u-", size, loc), size);
  }
  // MLIR leaves the other counts, and the divisors 0 and -1, undefined for some operands.
  if (name == "<<" || name == ">>") {
    int64_t width = x.getType().getIntOrFloatBitWidth();
    Value count = apply("clamp", {y, number(0), number(width - 1)}, loc);
    if (name == ">>")
      return create<arith::ShRSIOp>(builder, loc, {x, count});
    return choose(with("<", y, width), create<arith::ShLIOp>(builder, loc, {x, count}), number(0));
  }
  Value isSpecial = apply("or", {with("==", y, 0), with("==", y, -1)}, loc);
  Value quotient = create<arith::FloorDivSIOp>(builder, loc, {x, choose(isSpecial, number(1), y)});
  if (name == "//")
    return choose(isSpecial, apply("*", {x, y}, loc), quotient);
  return choose(isSpecial, number(0), apply("-", {x, apply("*", {quotient, y}, loc)}, loc));
}

Value ScalarBuilder::applyToFloats(std::string_view name, ArrayRef<Value> operands, Location loc) {
  Value x = operands[0];
  auto times = [&](Value a, Value b) { return apply("*", {a, b}, loc); };
  auto scaled = [&](Value a, double by) { return times(a, real(by, loc)); };
  auto plusOne = [&](Value a) { return apply("+", {a, real(1, loc)}, loc); };
  if (name == "silu")
    return times(x, apply("sigmoid", x, loc));
  if (name == "gelu") {
    Value error = apply("erf", scaled(x, 1 / std::numbers::sqrt2), loc);
    return times(x, scaled(plusOne(error), 0.5));
  }
  if (name == "gelu_tanh") {
    // (1 + tanh(u)) / 2 is sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
    Value cubic = times(x, plusOne(scaled(times(x, x), 0.044715)));
    return times(x, apply("sigmoid", scaled(cubic, std::sqrt(8 / std::numbers::pi)), loc));
  }
  return applyToNumbers(name, operands, loc);
}

} // namespace kgen
