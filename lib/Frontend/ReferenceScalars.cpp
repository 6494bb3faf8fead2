#include "ReferenceScalars.h"

#include <cmath>
#include <cstring>
#include <numeric>

using namespace mlir;

namespace kgen::reference {
namespace {

constexpr double NaN = std::numeric_limits<double>::quiet_NaN();
constexpr double Infinity = std::numeric_limits<double>::infinity();

/// `function` takes one, two or three cells.
template <typename Function> RowFunction eachCell(Function function) {
  return [function](Cell *results, const Cell *const *operands, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      if constexpr (std::is_invocable_v<Function, Cell>)
        results[i] = function(operands[0][i]);
      else if constexpr (std::is_invocable_v<Function, Cell, Cell>)
        results[i] = function(operands[0][i], operands[1][i]);
      else
        results[i] = function(operands[0][i], operands[1][i], operands[2][i]);
    }
  };
}

template <typename Function> RowFunction onFloats(Function function) {
  if constexpr (std::is_invocable_v<Function, double>)
    return eachCell([=](Cell a) { return Cell{.real = function(a.real)}; });
  else
    return eachCell([=](Cell a, Cell b) { return Cell{.real = function(a.real, b.real)}; });
}

/// Integer arithmetic wraps, as it does in a kernel.
template <typename Function> RowFunction onIntegers(Type type, Function function) {
  unsigned bits = std::max(type.getIntOrFloatBitWidth(), 32U);
  return eachCell([=](Cell a, Cell b) {
    return Cell{.integer = llvm::SignExtend64(function(a.integer, b.integer), bits)};
  });
}

RowFunction constant(Cell value) {
  return [value](Cell *results, const Cell *const *, size_t count) {
    std::fill_n(results, count, value);
  };
}

double roundFloat(APFloat value, FloatType to) {
  bool inexact = false, isNumber = !value.isNaN(), negative = value.isNegative();
  value.convert(to.getFloatSemantics(), APFloat::rmNearestTiesToEven, &inexact);
  if (to.getWidth() == 8 && isNumber && !value.isFinite())
    value = APFloat::getLargest(to.getFloatSemantics(), negative);
  return value.convertToDouble();
}

RowFunction rounding(Type from, Type to) {
  auto toFloat = dyn_cast<FloatType>(to);
  if (toFloat && from.isF32())
    return onFloats([=](double a) { return roundFloat(APFloat(a), toFloat); });
  if (toFloat)
    return eachCell([=](Cell a) {
      APFloat exact(APFloat::IEEEquad());
      exact.convertFromAPInt(APInt(64, a.integer, true), true, APFloat::rmNearestTiesToEven);
      return Cell{.real = roundFloat(exact, toFloat)};
    });
  if (!from.isF32())
    return eachCell([=](Cell a) { return Cell{.integer = saturate(a.integer, to)}; });
  return eachCell([=](Cell a) {
    if (std::isnan(a.real))
      return Cell{.integer = 0};
    int64_t limit = a.real < 0 ? INT64_MIN : INT64_MAX;
    return Cell{.integer = saturate(std::abs(a.real) < 0x1p63 ? std::llrint(a.real) : limit, to)};
  });
}

double maximum(double a, double b) {
  return llvm::maximum(APFloat(a), APFloat(b)).convertToDouble();
}

} // namespace

RowFunction rowFunctionOf(Operation *op, const kg::Symbols &symbols) {
  Type type = op->getResult(0).getType();
  return TypeSwitch<Operation *, RowFunction>(op)
      .Case([](kg::LiteralOp op) { return constant({.real = op.getValue().convertToDouble()}); })
      .Case([&](kg::ExtentOp op) { return constant({.integer = symbols.valueOf(op.getSize())}); })
      .Case([&](arith::ConstantOp op) {
        APInt value = cast<IntegerAttr>(op.getValue()).getValue();
        return constant({.integer = type.isInteger(1) ? value.isOne() : value.getSExtValue()});
      })
      .Case([](kg::RoundOp op) { return rounding(op.getValue().getType(), op.getTo()); })
      .Case([](kg::SigmoidOp) { return onFloats([](double a) { return 1 / (1 + std::exp(-a)); }); })
      .Case([](arith::AddFOp) { return onFloats(std::plus<double>()); })
      .Case([](arith::SubFOp) { return onFloats(std::minus<double>()); })
      .Case([](arith::MulFOp) { return onFloats(std::multiplies<double>()); })
      .Case([](arith::DivFOp) { return onFloats(std::divides<double>()); })
      .Case([](arith::NegFOp) { return onFloats(std::negate<double>()); })
      .Case([](arith::MaximumFOp) { return onFloats(maximum); })
      .Case([](arith::MinimumFOp) {
        return onFloats([](double a, double b) { return -maximum(-a, -b); });
      })
      .Case([](math::AbsFOp) { return onFloats([](double a) { return std::abs(a); }); })
      .Case([](math::SqrtOp) { return onFloats([](double a) { return std::sqrt(a); }); })
      .Case([](math::RsqrtOp) { return onFloats([](double a) { return 1 / std::sqrt(a); }); })
      .Case([](math::ExpOp) { return onFloats([](double a) { return std::exp(a); }); })
      .Case([](math::LogOp) { return onFloats([](double a) { return std::log(a); }); })
      .Case([](math::Exp2Op) { return onFloats([](double a) { return std::exp2(a); }); })
      .Case([](math::Log1pOp) { return onFloats([](double a) { return std::log1p(a); }); })
      .Case([](math::FloorOp) { return onFloats([](double a) { return std::floor(a); }); })
      .Case([](math::RoundEvenOp) { return onFloats([](double a) { return std::nearbyint(a); }); })
      .Case([](math::SinOp) { return onFloats([](double a) { return std::sin(a); }); })
      .Case([](math::CosOp) { return onFloats([](double a) { return std::cos(a); }); })
      .Case([](math::TanhOp) { return onFloats([](double a) { return std::tanh(a); }); })
      .Case([](math::ErfOp) { return onFloats([](double a) { return std::erf(a); }); })
      .Case(
          [](math::PowFOp) { return onFloats([](double a, double b) { return std::pow(a, b); }); })
      .Case([&](arith::AddIOp) { return onIntegers(type, std::plus<uint64_t>()); })
      .Case([&](arith::SubIOp) { return onIntegers(type, std::minus<uint64_t>()); })
      .Case([&](arith::MulIOp) { return onIntegers(type, std::multiplies<uint64_t>()); })
      .Case([&](arith::AndIOp) { return onIntegers(type, std::bit_and<uint64_t>()); })
      .Case([&](arith::OrIOp) { return onIntegers(type, std::bit_or<uint64_t>()); })
      .Case([&](arith::XOrIOp) { return onIntegers(type, std::bit_xor<uint64_t>()); })
      .Case([&](arith::ShLIOp) {
        return onIntegers(type, [](uint64_t a, int64_t b) { return a << b; });
      })
      .Case([&](arith::ShRSIOp) {
        return onIntegers(type, [](int64_t a, int64_t b) { return a >> b; });
      })
      .Case([&](arith::FloorDivSIOp) {
        return onIntegers(type, llvm::divideFloorSigned<int64_t, int64_t>);
      })
      .Case([&](arith::MaxSIOp) { return onIntegers(type, std::ranges::max); })
      .Case([&](arith::MinSIOp) { return onIntegers(type, std::ranges::min); })
      .Case([&](math::AbsIOp) {
        return eachCell([bits = type.getIntOrFloatBitWidth()](Cell a) {
          return Cell{.integer = llvm::SignExtend64(llvm::AbsoluteValue(a.integer), bits)};
        });
      })
      .Case([](arith::CmpFOp op) {
        return eachCell([predicate = op.getPredicate()](Cell a, Cell b) {
          return Cell{.integer =
                          arith::applyCmpPredicate(predicate, APFloat(a.real), APFloat(b.real))};
        });
      })
      .Case([](arith::CmpIOp op) {
        return eachCell([predicate = op.getPredicate()](Cell a, Cell b) {
          return Cell{.integer = arith::applyCmpPredicate(predicate, APInt(64, a.integer),
                                                          APInt(64, b.integer))};
        });
      })
      .Case([](arith::SelectOp) {
        return eachCell([](Cell condition, Cell a, Cell b) { return condition.integer ? a : b; });
      })
      .Case<arith::ExtUIOp, arith::ExtSIOp, arith::IndexCastOp>(
          [](auto) { return eachCell([](Cell a) { return a; }); })
      .Default([](Operation *op) -> RowFunction {
        throw std::logic_error("the reference lacks " + op->getName().getStringRef().str());
      });
}

Cell decode(const char *address, Type storage) {
  unsigned width = storage.getIntOrFloatBitWidth();
  uint64_t bits = 0;
  std::memcpy(&bits, address, width / 8);
  if (auto type = dyn_cast<FloatType>(storage))
    return {.real = APFloat(type.getFloatSemantics(), APInt(width, bits)).convertToDouble()};
  return {.integer = storage.isUnsignedInteger() ? static_cast<int64_t>(bits)
                                                 : llvm::SignExtend64(bits, width)};
}

int64_t saturate(int64_t value, Type storage) {
  auto [lowest, highest] = kg::limitsOf(storage);
  return std::clamp(value, lowest, highest);
}

void Accumulator::add(ArrayRef<Cell> values, int64_t first, int64_t step) {
  if (kind == kg::Reduction::Var) {
    for (Cell value : values) {
      long double change = value.real - mean;
      mean += change / static_cast<long double>(++count);
      squares += change * (value.real - mean);
    }
  } else if (kind != kg::Reduction::Sum && kind != kg::Reduction::Mean) {
    for (Cell value : values)
      consider(value, std::exchange(first, first + step));
  } else if (type.isF32()) {
    count += std::ssize(values);
    sum = std::accumulate(values.begin(), values.end(), sum,
                          [](long double total, Cell value) { return total + value.real; });
  } else {
    for (Cell value : values)
      integerSum += value.integer;
  }
}

/// NaN beats every number, and of two equals the earlier wins.
void Accumulator::consider(Cell value, int64_t position) {
  std::partial_ordering order =
      type.isF32() ? value.real <=> best.real : value.integer <=> best.integer;
  if (kind == kg::Reduction::Min)
    order = 0 <=> order;
  if (order == std::partial_ordering::unordered)
    order = std::isnan(value.real) <=> std::isnan(best.real);
  if (count++ == 0 || order > 0 || (order == 0 && position < bestPosition)) {
    best = value;
    bestPosition = position;
  }
}

Cell Accumulator::result() const {
  bool lowest = kind == kg::Reduction::Max;
  switch (kind) {
  case kg::Reduction::Sum:
    if (type.isF32())
      return {.real = static_cast<double>(sum)};
    return {.integer = llvm::SignExtend64(integerSum, type.getIntOrFloatBitWidth())};
  case kg::Reduction::Mean:
    return {.real = count ? static_cast<double>(sum / count) : NaN};
  case kg::Reduction::Var:
    return {.real = count ? static_cast<double>(squares / count) : NaN};
  case kg::Reduction::ArgMax:
    return {.integer = bestPosition};
  default:
    if (count)
      return best;
    if (type.isF32())
      return {.real = lowest ? -Infinity : Infinity};
    return {.integer = saturate(lowest ? INT64_MIN : INT64_MAX, type)};
  }
}

} // namespace kgen::reference
