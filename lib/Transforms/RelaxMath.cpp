// Allows fast functions where their error is lost in rounding.
#include "kgen/Analysis/Copies.h"
#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Sources.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Transforms/Passes.h"

#include <cmath>

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_RELAXMATH
#include "kgen/Passes.h.inc"

namespace {

/// What holds for every path from a value to a store.
using Tolerance = unsigned;
enum : uint8_t {
  /// It is rounded to 16 bits or fewer.
  Narrow = 1,
  /// A relative error of a few f32 ulps does not show.
  Ulps = 2,
  /// Nor does one of 2^-16.
  Coarse = 4,
  /// It passes no root, divisor or exponent, so a small absolute error stays small.
  Linear = 8,
  Everything = 15,
};

bool has(Tolerance tolerance, Tolerance wanted) { return (tolerance & wanted) == wanted; }
bool isNarrowFloat(Type type) { return isa<FloatType>(type) && type.getIntOrFloatBitWidth() < 32; }

/// Whether `op` tests a value for 0 or an infinity.
bool isUnmovedByRelativeErrors(Operation *op) {
  using Test = arith::CmpFPredicate;
  auto compare = dyn_cast<arith::CmpFOp>(op);
  if (!compare || !llvm::is_contained({Test::OEQ, Test::UNE}, compare.getPredicate()))
    return false;
  double limit = foldedValueOf(compare.getRhs());
  return limit == 0 || std::isinf(limit);
}

bool isOnlyAddedToOne(Operation *op) {
  return llvm::all_of(op->getUses(), [](OpOperand &use) {
    return isa<arith::AddFOp>(use.getOwner()) &&
           foldedValueOf(use.getOwner()->getOperand(1 - use.getOperandNumber())) == 1;
  });
}

class Relaxer {
public:
  void run(func::FuncOp function) {
    std::vector<SmallVector<Operation *, 2>> sets = copiesIn(function);
    for (ArrayRef<Operation *> copies : llvm::reverse(sets)) {
      Tolerance common = Everything;
      for (Operation *op : copies)
        for (OpOperand &use : op->getUses())
          common &= toleranceOf(use);
      for (Operation *op : copies)
        tolerances[op] = common;
    }
    for (ArrayRef<Operation *> copies : sets)
      relax(copies, tolerances[copies.front()]);
    function.walk(eraseDeadOps);
  }

private:
  Tolerance toleranceOf(OpOperand &use) {
    Operation *user = use.getOwner();
    if (auto store = dyn_cast<kg::StoreOp>(user))
      return isNarrowFloat(store.getTensor().getType().getElementType()) ? Everything : Linear;
    if (isUnmovedByRelativeErrors(user))
      return Narrow | Ulps | Coarse;
    if (!user->getResult(0).getType().isF32())
      return 0;
    Tolerance after = tolerances.lookup(user), narrow = after & Narrow;
    // Terms that cancel by chance magnify their own rounding about as much as a few ulps more.
    Tolerance mixed =
        has(after, Narrow | Linear) ? Narrow | Linear | Ulps : after & (Narrow | Linear);
    return TypeSwitch<Operation *, Tolerance>(user)
        .Case([&](kg::RoundOp round) {
          return isNarrowFloat(round.getTo()) ? after | Narrow | Ulps | Coarse : after;
        })
        .Case<arith::MulFOp, arith::NegFOp, math::AbsFOp, arith::SelectOp, arith::MaximumFOp,
              arith::MinimumFOp>([&](auto) { return after; })
        .Case([&](arith::DivFOp) { return use.getOperandNumber() == 0 ? after : after & ~Linear; })
        .Case<math::SqrtOp, math::RsqrtOp>([&](auto) { return after & ~Linear; })
        .Case<arith::AddFOp, arith::SubFOp>([&](auto) {
          Value other = user->getOperand(1 - use.getOperandNumber());
          if (!ranges.mayCancel(user) || matchPattern(other, m_AnyZeroFloat()))
            return after;
          return sources.bringsMore(other, use.get()) ? mixed : narrow;
        })
        .Case([&](kg::ReduceOp reduce) {
          kg::Reduction kind = reduce.getKind();
          if (kind == kg::Reduction::Var)
            return narrow;
          bool adds = kind == kg::Reduction::Sum || kind == kg::Reduction::Mean;
          return adds && !ranges.of(use.get()).sign ? mixed : after;
        })
        .Case<math::ExpOp, kg::WeightOp>(
            [&](auto) { return has(after, Coarse) ? narrow | Ulps : narrow; })
        .Case<kg::SigmoidOp, math::TanhOp, math::ErfOp>([&](auto) { return after & ~Coarse; })
        .Default(Tolerance{});
  }

  /// Whether `angle` is short, or a product, which is seldom exact enough for the fast form's
  /// absolute error to show.
  bool isShortOrRounded(Value angle) {
    constexpr double LongestAngle = 23;
    auto product = angle.getDefiningOp<arith::MulFOp>();
    if (ranges.of(angle).most <= LongestAngle || !product)
      return ranges.of(angle).most <= LongestAngle;
    return llvm::none_of(product->getOperands(),
                         [](Value factor) { return matchPattern(factor, m_Constant()); }) &&
           llvm::any_of(product->getOperands(),
                        [](Value factor) { return storageTypeOf(factor).isF32(); });
  }

  /// Whether `op` is only added to and scaled on its way to f16, where 2^`size` would round to 0.
  bool hidesSubnormals(Operation *op, double size = -126, int steps = 4) {
    return llvm::all_of(op->getUses(), [&](OpOperand &use) {
      Operation *user = use.getOwner();
      auto store = dyn_cast<kg::StoreOp>(user);
      if (auto round = dyn_cast<kg::RoundOp>(user); store || round)
        return size <
               Range::of(store ? store.getTensor().getType().getElementType() : round.getTo())
                       .least -
                   1;
      if (steps == 0 || !isa<arith::MulFOp, arith::AddFOp>(user))
        return false;
      Value other = user->getOperand(1 - use.getOperandNumber());
      // x * sigmoid(x) is small wherever the sigmoid is subnormal.
      double gain = isa<arith::AddFOp>(user)                               ? 0
                    : isa<kg::SigmoidOp>(op) && other == op->getOperand(0) ? 7
                                                                           : ranges.of(other).most;
      return hidesSubnormals(user, size + gain, steps - 1);
    });
  }

  void relax(ArrayRef<Operation *> copies, Tolerance tolerance) {
    using Flags = arith::FastMathFlags;
    auto allowIf = [](bool condition) { return condition ? Flags::afn : Flags::none; };
    Flags flags =
        TypeSwitch<Operation *, Flags>(copies.front())
            .Case([&](math::ExpOp) { return allowIf(has(tolerance, Ulps)); })
            .Case([&](kg::SigmoidOp) {
              return allowIf(
                  llvm::all_of(copies, [&](Operation *op) { return hidesSubnormals(op); }));
            })
            .Case([&](math::TanhOp) { return allowIf(has(tolerance, Coarse)); })
            .Case([&](math::ErfOp) {
              // Adding 1 leaves an absolute error of an ulp of 1 anyway.
              return allowIf(has(tolerance, Narrow | Linear) &&
                             llvm::all_of(copies, isOnlyAddedToOne));
            })
            .Case<math::SinOp, math::CosOp>([&](auto wave) {
              return allowIf(has(tolerance, Ulps | Linear) && isShortOrRounded(wave.getOperand()));
            })
            .Case([&](arith::DivFOp) {
              // These never magnify a relative error, and are not exact at exact quotients either.
              bool levelsOff =
                  has(tolerance, Ulps) && llvm::all_of(copies, [](Operation *op) {
                    return llvm::all_of(op->getUsers(), llvm::IsaPred<math::TanhOp, math::ErfOp>);
                  });
              return has(tolerance, Coarse) || levelsOff ? Flags::afn
                     : has(tolerance, Narrow)            ? Flags::arcp
                                                         : Flags::none;
            })
            .Default(Flags::none);
    for (Operation *op : copies) {
      if (flags != Flags::none)
        op->setAttr("fastmath", arith::FastMathFlagsAttr::get(op->getContext(), flags));
      if (auto product = dyn_cast<arith::MulFOp>(op); product && has(tolerance, Ulps))
        regroup(product);
    }
  }

  /// Rewrites `(x * a) * b` as `x * (a * b)` if many points then share the second product, and that
  /// cannot leave the range of f32.
  void regroup(arith::MulFOp outer) {
    for (unsigned side : {0, 1, 2, 3}) {
      auto inner = outer->getOperand(side / 2).getDefiningOp<arith::MulFOp>();
      if (!inner || !inner->hasOneUse())
        continue;
      Value x = inner->getOperand(side % 2), a = inner->getOperand(1 - side % 2),
            b = outer->getOperand(1 - side / 2);
      Axes shared = unite(free.of(a), free.of(b));
      if (shared.size() >= free.of(x).size() || !subtract(shared, free.of(x)).empty() ||
          !(ranges.of(a) * ranges.of(b)).isNormal())
        continue;
      OpBuilder builder(outer);
      outer->setOperands({x, arith::MulFOp::create(builder, outer.getLoc(), a, b)});
      return;
    }
  }

  FreeAxes free;
  Ranges ranges;
  Sources sources;
  DenseMap<Operation *, Tolerance> tolerances;
};

struct RelaxMath : impl::RelaxMathBase<RelaxMath> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      Relaxer().run(function);
  }
};

} // namespace
} // namespace kgen
