#include "kgen/Analysis/Subscripts.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

#include <numeric>

using namespace mlir;

namespace kgen {
namespace {

Interval spanning(std::initializer_list<int64_t> values) {
  auto [low, high] = std::minmax(values);
  return llvm::isInt<32>(low) && llvm::isInt<32>(high) ? Interval({low, high}) : std::nullopt;
}

/// `y` if `op` is `x - x // y * y`, which is how `x % y` is built.
Value modulusOf(Operation *op) {
  auto product =
      isa<arith::SubIOp>(op) ? op->getOperand(1).getDefiningOp<arith::MulIOp>() : arith::MulIOp();
  auto quotient =
      product ? product.getLhs().getDefiningOp<arith::FloorDivSIOp>() : arith::FloorDivSIOp();
  return quotient && quotient.getLhs() == op->getOperand(0) && quotient.getRhs() == product.getRhs()
             ? quotient.getRhs()
             : Value();
}

Interval derive(Operation *op, function_ref<Interval(Value)> of) {
  if (auto axis = dyn_cast<kg::AxisOp>(op))
    return spanning({0, std::max<int64_t>(countOf(axis.getResult()) - 1, 0)});
  if (auto extent = dyn_cast<kg::ExtentOp>(op))
    return spanning({kg::Symbols(op).valueOf(extent.getSize())});
  if (isa<arith::IndexCastOp, arith::ExtSIOp>(op))
    return of(op->getOperand(0));
  if (Value modulus = modulusOf(op))
    if (Interval range = of(modulus); range && range->first > 0)
      return spanning({0, range->second - 1});
  if (!isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::FloorDivSIOp, arith::MinSIOp,
           arith::MaxSIOp>(op))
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
  if (isa<arith::MinSIOp>(op))
    return spanning({std::min(a, c), std::min(b, d)});
  if (isa<arith::MaxSIOp>(op))
    return spanning({std::max(a, c), std::max(b, d)});
  return a >= 0 && c > 0 ? spanning({a / d, b / c}) : std::nullopt;
}

} // namespace

int64_t divisorIn(Value value, Value axis) {
  Operation *op = value.getDefiningOp();
  auto cast = isa_and_present<arith::FloorDivSIOp, arith::ShRSIOp>(op)
                  ? op->getOperand(0).getDefiningOp<arith::IndexCastOp>()
                  : nullptr;
  int64_t by =
      cast && cast.getIn() == axis ? getConstantIntValue(op->getOperand(1)).value_or(0) : 0;
  if (by <= 0 || isa<arith::FloorDivSIOp>(op))
    return std::max<int64_t>(by, 0);
  return by < 31 ? int64_t{1} << by : 0;
}

int64_t plateauOf(Value value, ArrayRef<Value> axes, FreeAxes &free) {
  size_t place = axes.size();
  while (place > 0 && !llvm::is_contained(free.of(value), axes[place - 1]))
    --place;
  if (place == 0)
    return 0;
  Value axis = axes[place - 1];
  int64_t divisor = place > 1 ? multipleOf(axis) : 0;
  auto isQuotient = [&](Value each) {
    divisor = std::gcd(divisor, divisorIn(each, axis));
    return divisorIn(each, axis) > 0;
  };
  if (llvm::is_contained(sliceOf(value.getDefiningOp(), isQuotient), axis.getDefiningOp()))
    divisor = 1;
  return divisor * multipleOf(axes.drop_front(place));
}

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
        (isa<arith::ExtSIOp>(op) && intervalOf(op->getOperand(0))))
      step = isa<kg::AxisOp>(op) ? 1 : stepOf(0);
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

Interval intervalOf(Value value) {
  DenseMap<Value, Interval> known;
  auto of = [&](Value each) {
    std::optional<int64_t> constant = getConstantIntValue(each);
    return constant ? spanning({*constant}) : known.lookup(each);
  };
  if (Operation *root = value.getDefiningOp())
    for (Operation *op : sliceOf(root))
      known[op->getResult(0)] = derive(op, of);
  return of(value);
}

bool staysInRange(kg::LoadOp load) {
  kg::Symbols symbols(load);
  for (auto [subscript, extent] :
       llvm::zip(load.getSubscripts(), load.getTensor().getType().getShape()))
    if (!subscript.getType().isIndex())
      if (Interval range = intervalOf(subscript);
          !range || range->first < 0 || range->second >= symbols.valueOf(extent))
        return false;
  return true;
}

bool reachAll(ValueRange subscripts, Value tensor, FreeAxes &free) {
  Axes used;
  for (auto [subscript, extent] :
       llvm::zip(subscripts, cast<kg::TensorType>(tensor.getType()).getShape())) {
    Interval range = intervalOf(subscript);
    Axes own(free.of(subscript));
    if (!range || own.empty() || !intersect(own, used).empty() || range->first > 0 ||
        range->second + 1 < kg::Symbols(own[0].getDefiningOp()).valueOf(extent))
      return false;
    used = unite(used, own);
    SmallVector<std::pair<int64_t, int64_t>> steps;
    for (Value axis : own) {
      std::optional<int64_t> step = stepAlong(subscript, axis, free);
      if (!step || countOf(axis) == 0)
        return false;
      steps.emplace_back(countOf(axis) > 1 ? std::abs(*step) : 0, countOf(axis));
    }
    llvm::sort(steps);
    // The smaller steps reach this many neighbours, so the next may be as long and leave no gap.
    int64_t run = 1;
    for (auto [step, count] : steps) {
      if (step > run)
        return false;
      run += step * (count - 1);
    }
  }
  return true;
}

void foldOperandsOf(Operation *op) {
  for (Operation *each : sliceOf(op)) {
    if (!isa<kg::RoundOp, kg::ExtentOp>(each) &&
        (!isa<arith::ArithDialect>(each->getDialect()) || each->getResult(0).getType().isF32()))
      continue;
    OpBuilder builder(each);
    if (SmallVector<Value> folded; succeeded(builder.tryFold(each, folded)) && !folded.empty())
      each->replaceAllUsesWith(folded);
  }
}

} // namespace kgen
