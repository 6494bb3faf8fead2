#include "kgen/Analysis/Shifts.h"

#include "kgen/Analysis/Range.h"

#include <cmath>
#include <numbers>

using namespace mlir;

namespace kgen {
namespace {

/// How a value responds when t is added to the shift: it becomes `value * exp(gain * t) + slope *
/// t`. At most one of the two is not 0. NaN stands for any other response.
struct Response {
  bool operator==(const Response &) const = default;
  bool isNone() const { return *this == Response(); }
  double slope = 0, gain = 0;
};

constexpr Response Other = {NAN, NAN};

Response join(Operation *op, Response x, Response y, double sign) {
  if (x.gain == 0 && y.gain == 0)
    return {x.slope + sign * y.slope, 0};
  return x == y || foldedValueOf(op->getOperand(1)) == 0 ? x : Other;
}

Response respond(Operation *op, ArrayRef<Response> of, ArrayRef<Value> axes) {
  Response x = of.front(), y = of.back();
  auto constant = [&](unsigned place) { return foldedValueOf(op->getOperand(place)); };
  auto power = [&](double base) { return x.gain == 0 ? Response{0, x.slope * base} : Other; };
  return TypeSwitch<Operation *, Response>(op)
      .Case([&](kg::RoundOp round) { return isa<FloatType>(round.getTo()) ? x : Other; })
      .Case([&](arith::NegFOp) { return Response{-x.slope, x.gain}; })
      .Case([&](arith::AddFOp) { return join(op, x, y, 1); })
      .Case([&](arith::SubFOp) { return join(op, x, y, -1); })
      .Case([&](arith::MulFOp) {
        if (x.slope == 0 && y.slope == 0)
          return Response{0, x.gain + y.gain};
        return Response{x.slope != 0 ? x.slope * constant(1) : y.slope * constant(0), 0};
      })
      .Case([&](arith::DivFOp) {
        return x.slope == 0 && y.slope == 0 ? Response{0, x.gain - y.gain}
                                            : Response{x.slope / constant(1), 0};
      })
      .Case([&](math::ExpOp) { return power(1); })
      .Case([&](math::Exp2Op) { return power(std::numbers::ln2); })
      .Case([&](math::LogOp) { return x.slope == 0 ? Response{x.gain, 0} : Other; })
      .Case([&](arith::CmpFOp) { return x.slope == 0 && constant(1) == 0 ? Response() : Other; })
      .Case([&](arith::SelectOp) {
        auto follows = [&](unsigned place, Response other) {
          return other.slope == 0 ? constant(place) == 0 : std::isinf(constant(place));
        };
        if (!x.isNone())
          return Other;
        return of[1] == y || follows(2, of[1]) ? of[1] : follows(1, y) ? y : Other;
      })
      .Case([&](kg::ReduceOp reduce) {
        bool adds =
            reduce.getKind() == kg::Reduction::Sum || reduce.getKind() == kg::Reduction::Mean;
        bool isOneAmount = intersect(axes, Axes(reduce.getAxes())).empty();
        return adds && isOneAmount && x.slope == 0 &&
                       llvm::all_of(of.drop_front(), [](Response r) { return r.isNone(); })
                   ? x
                   : Other;
      })
      .Default(Other);
}

} // namespace

bool mayBeShift(Operation *op) {
  auto isMaximum = [](Operation *each) {
    auto reduce = dyn_cast_if_present<kg::ReduceOp>(each);
    return reduce && reduce.getKind() == kg::Reduction::Max && reduce.getType().isF32();
  };
  return isMaximum(op) ||
         (isa<arith::SelectOp, arith::MaximumFOp>(op) &&
          llvm::any_of(op->getOperands(), [&](Value v) { return isMaximum(v.getDefiningOp()); }));
}

bool cancels(ArrayRef<Operation *> shifts, FreeAxes &free) {
  ArrayRef<Value> axes = free.of(shifts.front()->getResult(0));
  DenseMap<Value, Response> responses;
  for (Operation *shift : shifts)
    responses[shift->getResult(0)] = {1, 0};
  for (Operation &op : *shifts.front()->getBlock()) {
    auto of = llvm::map_to_vector(op.getOperands(), [&](Value v) { return responses.lookup(v); });
    if (llvm::all_of(of, [](Response each) { return each.isNone(); }))
      continue;
    if (op.getNumResults() == 0)
      return false;
    responses.try_emplace(op.getResult(0), respond(&op, of, axes));
  }
  return true;
}

} // namespace kgen
