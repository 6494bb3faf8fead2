// Spells a sum over groups of scaled sums of products as one sum, which is a GEMM's.
#include "SplitAxes.h"
#include "Statements.h"
#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_MERGESUMS
#include "kgen/Passes.h.inc"

namespace {

bool isPlainSum(kg::ReduceOp op) {
  return op && op.getKind() == kg::Reduction::Sum && op.getType().isF32() && op.getBounds().empty();
}

/// The operand of `value` that is an inner sum, or a multiple of one that nothing else uses.
OpOperand *innerSumOf(OpOperand &use, int depth = 4) {
  Operation *op = use.get().getDefiningOp();
  if (!op || !op->hasOneUse() || isPlainSum(dyn_cast<kg::ReduceOp>(op)))
    return op && op->hasOneUse() ? &use : nullptr;
  if (depth > 0 && isa<arith::MulFOp, arith::DivFOp>(op))
    for (OpOperand &each : op->getOpOperands().take_front(isa<arith::MulFOp>(op) ? 2 : 1))
      if (OpOperand *found = innerSumOf(each, depth - 1))
        return found;
  return nullptr;
}

/// Gives `sum` another term and other axes, if that makes it a GEMM's.
bool adopt(kg::ReduceOp sum, OpOperand &use, Value term, ArrayRef<Value> axes) {
  Value old = use.get();
  Axes before(sum.getAxes());
  unsigned index = use.getOperandNumber();
  Operation *user = use.getOwner();
  use.set(term);
  sum.getAxesMutable().assign(axes);
  if (FreeAxes free; Gemm::matchAny(sum, free))
    return true;
  sum.getAxesMutable().assign(before);
  user->setOperand(index, old);
  return false;
}

void merge(kg::ReduceOp outer) {
  OpOperand *use = innerSumOf(outer.getValueMutable());
  if (!use)
    return;
  auto inner = use->get().getDefiningOp<kg::ReduceOp>();
  FreeAxes free;
  Axes own(inner.getAxes());
  if (intersect(own, unite(free.of(outer.getValue()), Axes(outer.getAxes()))).empty() &&
      Gemm::matchAny(inner, free))
    adopt(outer, *use, inner.getValue(), unite(Axes(outer.getAxes()), own));
}

/// Takes a group's scale out of an operand of small codes, as in `x * (code * scale)`, which tensor
/// cores could not take. In bf16 the sum might then leave f32, so the scale's power of two stays.
void freeCodes(kg::ReduceOp sum, Ranges &ranges) {
  constexpr double Small = 8;
  auto product = sum.getValue().getDefiningOp<arith::MulFOp>();
  for (unsigned side = 0; product && side < 4; ++side) {
    Value x = product->getOperand(side / 2);
    auto scaled = product->getOperand(1 - side / 2).getDefiningOp<arith::MulFOp>();
    Type type = storageTypeOf(x);
    if (!scaled || !(type.isF16() || type.isBF16()) ||
        !subtract(Axes(sum.getAxes()), FreeAxes().of(x)).empty())
      continue;
    Value code = scaled->getOperand(side % 2), scale = scaled->getOperand(1 - side % 2);
    gradient::NestBuilder nest = before(sum);
    if (Range range = ranges.of(code); range.most > Small || range.least < -1 ||
                                       !isExactIn(code, type, ranges) ||
                                       intersect(nest.free.of(scale), Axes(sum.getAxes())).empty())
      continue;
    if (type.isBF16()) {
      Value power = exponentOf(nest.builder, nest.loc, scale);
      code = nest.multiply(code, nest.make<kg::RoundOp>(power, type));
      scale = nest.divide(scale, power);
    }
    Value term = nest.multiply(nest.multiply(x, nest.make<kg::RoundOp>(code, type)), scale);
    if (adopt(sum, sum.getValueMutable(), term, Axes(sum.getAxes())))
      return;
  }
}

struct MergeSums : impl::MergeSumsBase<MergeSums> {
  void runOnOperation() override {
    if (getOperation()->hasAttr(kg::LiteralPlanKey))
      return;
    getOperation().walk([](kg::NestOp nest) {
      Ranges ranges;
      for (kg::ReduceOp sum : llvm::filter_to_vector(nest.getOps<kg::ReduceOp>(), isPlainSum)) {
        sum = splitDividedAxes(sum);
        merge(sum);
        freeCodes(sum, ranges);
      }
      eraseDeadOps(nest);
    });
  }
};

} // namespace
} // namespace kgen
