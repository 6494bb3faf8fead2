#include "OnlineSum.h"

#include "kgen/Lowering/Scalars.h"

#include <cmath>

using namespace mlir;

namespace kgen {

std::optional<OnlineSum> OnlineSum::match(Operation *op, ArrayRef<Operation *> earlier,
                                          FreeAxes &free) {
  auto sum = dyn_cast<kg::ReduceOp>(op);
  Operation *power = sum ? sum.getValue().getDefiningOp() : nullptr;
  if (!isa_and_present<math::ExpOp, math::Exp2Op>(power) || sum.getKind() != kg::Reduction::Sum ||
      !sum.getBounds().empty())
    return std::nullopt;
  auto varies = [&](Value value) {
    return !intersect(free.of(value), Axes(sum.getAxes())).empty();
  };
  double rate = 1;
  for (Value x = power->getOperand(0); x.getDefiningOp();) {
    for (auto [place, other] : llvm::enumerate(earlier))
      if (auto top = dyn_cast<kg::ReduceOp>(other);
          top && top.getKind() == kg::Reduction::Max && top.getValue() == x &&
          top.getBounds().empty() && sameSet(Axes(top.getAxes()), Axes(sum.getAxes())))
        return OnlineSum{place, x, power, rate};
    Operation *step = x.getDefiningOp();
    if (auto scaling = scalingIn(step)) {
      x = step->getOperand(scaling->first);
      rate *= scaling->second;
    } else if (isa<arith::AddFOp, arith::SubFOp>(step) && !varies(step->getOperand(1))) {
      x = step->getOperand(0);
    } else {
      break;
    }
  }
  return std::nullopt;
}

Value OnlineSum::absorb(Evaluator &evaluator, Builder &b, Value total, Value before, Value after,
                        ArrayRef<Point> points) const {
  auto number = [&](double value) { return b.number(b.getF32Type(), value); };
  Value isFinite = b.pure<arith::CmpFOp>(arith::CmpFPredicate::OLT, b.pure<math::AbsFOp>(after),
                                         number(INFINITY));
  Value shift = b.select(isFinite, after, number(0));
  Ranges ranges;
  auto weigh = [&](Value value) {
    return applyScalarOp(
        b, power, b.pure<arith::MulFOp>(b.pure<arith::SubFOp>(value, shift), number(rate)), ranges);
  };
  // Before an infinite maximum, the total no longer matters, but must not become NaN.
  total = b.select(isFinite, b.pure<arith::MulFOp>(total, weigh(before)), total);
  for (const Point &point : points)
    total = b.pure<arith::AddFOp>(
        total, b.select(point.back().live, weigh(evaluator.at(x, point)), number(0)));
  return total;
}

Value OnlineSum::finish(Evaluator evaluator, Builder &b, Value total, Value top,
                        const Point &point) const {
  evaluator.provide(x, [top](const Point &) { return top; });
  return b.pure<arith::MulFOp>(total, evaluator.at(power->getResult(0), point));
}

} // namespace kgen
