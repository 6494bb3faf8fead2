// Gives both operands of a GEMM one type that the tensor cores take.
#include "kgen/Analysis/Range.h"
#include "kgen/Schedule/Gemm.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_NARROWOPERANDS
#include "kgen/Passes.h.inc"

namespace {

void narrow(kg::ReduceOp sum, const Settings &settings, FreeAxes &free, Ranges &ranges) {
  std::optional<Gemm> gemm = Gemm::match(sum, free);
  if (!gemm || hasNarrowInstruction(*gemm, settings.target))
    return;
  OpBuilder builder(sum);
  std::array operands = {gemm->a, gemm->b[0]};
  SmallVector<Type, 2> types = {builder.getI8Type()};
  if (sum.getType().isF32())
    types = {builder.getF16Type(), builder.getBF16Type()};
  for (Type type : types) {
    if (!llvm::all_of(operands, [&](Value operand) { return isExactIn(operand, type, ranges); }))
      continue;
    // Cast before the multiply, so that GEMMs which share an operand still do after CSE.
    Operation *product = sum.getValue().getDefiningOp();
    builder.setInsertionPoint(product);
    for (OpOperand &operand : product->getOpOperands())
      operand.set(builder.createOrFold<kg::RoundOp>(sum.getLoc(), operand.get(), type));
    return;
  }
}

struct NarrowOperands : impl::NarrowOperandsBase<NarrowOperands> {
  void runOnOperation() override {
    if (getOperation()->hasAttr(kg::LiteralPlanKey))
      return;
    Settings settings(getOperation());
    FreeAxes free;
    Ranges ranges;
    getOperation().walk([&](kg::ReduceOp sum) { narrow(sum, settings, free, ranges); });
  }
};

} // namespace
} // namespace kgen
