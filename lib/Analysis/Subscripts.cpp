#include "kgen/Analysis/Subscripts.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace kgen {
namespace {

/// The lowest and the highest value. Both fit i32, so nothing on the way has wrapped.
using Interval = std::optional<std::pair<int64_t, int64_t>>;

Interval spanning(std::initializer_list<int64_t> values) {
  auto [low, high] = std::minmax(values);
  return llvm::isInt<32>(low) && llvm::isInt<32>(high) ? Interval({low, high}) : std::nullopt;
}

Interval derive(Operation *op, function_ref<Interval(Value)> of) {
  if (auto axis = dyn_cast<kg::AxisOp>(op))
    return spanning({0, std::max<int64_t>(countOf(axis.getResult()) - 1, 0)});
  if (auto extent = dyn_cast<kg::ExtentOp>(op))
    return spanning({kg::Symbols(op).valueOf(extent.getSize())});
  if (isa<arith::IndexCastOp, arith::ExtSIOp>(op))
    return of(op->getOperand(0));
  if (!isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::FloorDivSIOp>(op))
    return std::nullopt;
  Interval left = of(op->getOperand(0)), right = of(op->getOperand(1));
  if (!left || !right)
    return std::nullopt;
  auto [a, b] = *left;
  auto [c, d] = *right;
  if (isa<arith::AddIOp>(op))
    return spanning({a + c, b + d});
  if (isa<arith::SubIOp>(op))
    return spanning({a - d, b - c});
  if (isa<arith::MulIOp>(op))
    return spanning({a * c, a * d, b * c, b * d});
  return a >= 0 && c > 0 ? spanning({a / d, b / c}) : std::nullopt;
}

} // namespace

std::optional<int64_t> stepAlong(Value subscript, Value axis, FreeAxes &free) {
  auto varies = [&](Value value) { return llvm::is_contained(free.of(value), axis); };
  if (!varies(subscript))
    return 0;
  DenseMap<Value, int64_t> steps;
  for (Operation *op : sliceOf(subscript.getDefiningOp(), [&](Value v) { return !varies(v); })) {
    auto stepOf = [&](unsigned operand) { return steps.lookup(op->getOperand(operand)); };
    std::optional<int64_t> step;
    // A sum that has wrapped in 32 bits does not go on evenly in 64.
    if (isa<kg::AxisOp, arith::IndexCastOp>(op) ||
        (isa<arith::ExtSIOp>(op) && op->getOperand(0).getDefiningOp<arith::IndexCastOp>()))
      step = 1;
    else if (isa<arith::AddIOp, arith::SubIOp>(op))
      step = isa<arith::AddIOp>(op) ? stepOf(0) + stepOf(1) : stepOf(0) - stepOf(1);
    else if (isa<arith::MulIOp>(op))
      for (unsigned side : {0, 1})
        if (std::optional<int64_t> factor = getConstantIntValue(op->getOperand(side));
            factor && llvm::isInt<32>(*factor))
          step = *factor * stepOf(1 - side);
    if (!step || !llvm::isInt<32>(*step))
      return std::nullopt;
    steps[op->getResult(0)] = *step;
  }
  return steps[subscript];
}

bool staysInRange(kg::LoadOp load) {
  DenseMap<Value, Interval> known;
  auto of = [&](Value value) {
    std::optional<int64_t> constant = getConstantIntValue(value);
    return constant ? spanning({*constant}) : known.lookup(value);
  };
  for (Operation *op : sliceOf(load.getOperation()))
    known[op->getResult(0)] = derive(op, of);
  kg::Symbols symbols(load);
  return llvm::all_of(
      llvm::zip(load.getSubscripts(), load.getTensor().getType().getShape()), [&](auto pair) {
        auto [subscript, extent] = pair;
        Interval range = of(subscript);
        return subscript.getType().isIndex() ||
               (range && range->first >= 0 && range->second < symbols.valueOf(extent));
      });
}

} // namespace kgen
