// Allows fast functions where their error is lost in rounding.
#include "kgen/Analysis/Axes.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_RELAXMATH
#include "kgen/Passes.h.inc"

namespace {

bool isNarrowFloat(Type type) { return isa<FloatType>(type) && type.getIntOrFloatBitWidth() < 32; }

/// Whether a few f32 ulps of error in this operand go unseen, given the ops where that is so
/// already.
bool hidesError(OpOperand &use, const DenseSet<Operation *> &coarse) {
  Operation *user = use.getOwner();
  if (auto store = dyn_cast<kg::StoreOp>(user))
    return isNarrowFloat(store.getTensor().getType().getElementType());
  if (auto round = dyn_cast<kg::RoundOp>(user))
    return isNarrowFloat(round.getTo());
  return coarse.contains(user) && user->getResult(0).getType().isF32() &&
         !isa<math::SinOp, math::CosOp, math::PowFOp, math::LogOp>(user);
}

/// Rewrites `(x * a) * b` as `x * (a * b)` if many points then share the second product.
void regroup(arith::MulFOp outer, FreeAxes &free) {
  for (unsigned side : {0, 1, 2, 3}) {
    auto inner = outer->getOperand(side / 2).getDefiningOp<arith::MulFOp>();
    if (!inner || !inner->hasOneUse())
      continue;
    Value x = inner->getOperand(side % 2), a = inner->getOperand(1 - side % 2),
          b = outer->getOperand(1 - side / 2);
    Axes shared = unite(free.of(a), free.of(b));
    if (shared.size() >= free.of(x).size() || !subtract(shared, free.of(x)).empty())
      continue;
    OpBuilder builder(outer);
    outer->setOperands({x, arith::MulFOp::create(builder, outer.getLoc(), a, b)});
    return;
  }
}

struct RelaxMath : impl::RelaxMathBase<RelaxMath> {
  void runOnOperation() override {
    getOperation().walk([](kg::NestOp nest) {
      DenseSet<Operation *> coarse;
      for (Operation &op : llvm::reverse(*nest.getBody())) {
        if (op.getNumResults() != 1 ||
            !llvm::all_of(op.getUses(), [&](OpOperand &use) { return hidesError(use, coarse); }))
          continue;
        coarse.insert(&op);
        TypeSwitch<Operation *>(&op)
            .Case<math::ExpOp, math::SinOp, math::CosOp, math::TanhOp, arith::DivFOp>(
                [](auto fast) { fast.setFastmath(arith::FastMathFlags::afn); });
      }
      FreeAxes free;
      for (auto product : nest.getOps<arith::MulFOp>())
        if (coarse.contains(product))
          regroup(product, free);
      eraseDeadOps(nest);
    });
  }
};

} // namespace
} // namespace kgen
