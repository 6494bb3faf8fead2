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

struct RelaxMath : impl::RelaxMathBase<RelaxMath> {
  void runOnOperation() override {
    getOperation().walk([](kg::NestOp nest) {
      DenseSet<Operation *> coarse;
      for (Operation &op : llvm::reverse(*nest.getBody())) {
        if (op.getNumResults() != 1 ||
            !llvm::all_of(op.getUses(), [&](OpOperand &use) { return hidesError(use, coarse); }))
          continue;
        coarse.insert(&op);
        TypeSwitch<Operation *>(&op).Case<math::ExpOp, math::SinOp, math::CosOp, arith::DivFOp>(
            [](auto fast) { fast.setFastmath(arith::FastMathFlags::afn); });
      }
    });
  }
};

} // namespace
} // namespace kgen
