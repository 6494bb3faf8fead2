// Spells a sum over groups of scaled sums of products as one sum, which is a GEMM's.
#include "SplitAxes.h"
#include "Statements.h"
#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Transforms/Passes.h"

#include <cmath>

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
  if (!op || !op->hasOneUse() || isPlainSum(dyn_cast<kg::ReduceOp>(op)) || isa<kg::RoundOp>(op))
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

/// The integer that `value` converts to f32, or null.
Value integerIn(Value value) {
  auto round = value.getDefiningOp<kg::RoundOp>();
  return round && round.getTo().isF32() && round.getValue().getType().isInteger() ? round.getValue()
                                                                                  : Value();
}

/// A product of integers in floats, if f32 holds its sum over `axes` exactly; else null.
Value inFloats(Value integer, ArrayRef<Value> axes, Ranges &ranges) {
  auto product = integer.getDefiningOp<arith::MulIOp>();
  if (!product ||
      Ranges::sumOf(ranges.of(product.getLhs()) * ranges.of(product.getRhs()), axes).most > 24)
    return {};
  gradient::NestBuilder nest = before(product);
  auto convert = [&](Value factor) {
    return nest.make<kg::RoundOp>(factor, Type(nest.builder.getF32Type()));
  };
  Value left = convert(product.getLhs());
  return nest.multiply(left, convert(product.getRhs()));
}

void merge(kg::ReduceOp outer, Ranges &ranges) {
  OpOperand *use = innerSumOf(outer.getValueMutable());
  if (!use)
    return;
  auto inner = use->get().getDefiningOp<kg::ReduceOp>();
  if (Value integer = integerIn(use->get())) {
    auto sum = integer.getDefiningOp<kg::ReduceOp>();
    if (sum && sum->hasOneUse() && sum.getKind() == kg::Reduction::Sum && sum.getBounds().empty())
      if (Value term = inFloats(sum.getValue(), Axes(sum.getAxes()), ranges))
        inner = before(sum).sum(term, Axes(sum.getAxes())).getDefiningOp<kg::ReduceOp>();
  }
  if (!inner)
    return;
  FreeAxes free;
  Axes own(inner.getAxes());
  if (intersect(own, unite(free.of(outer.getValue()), Axes(outer.getAxes()))).empty() &&
      Gemm::matchAny(inner, free))
    adopt(outer, *use, inner.getValue(), unite(Axes(outer.getAxes()), own));
}

/// Takes a group's scale out of an operand of small codes, as in `x * (code * scale)`, which tensor
/// cores could not take. In bf16 the sum might then leave f32, so the scale's power of two stays.
void freeCodes(kg::ReduceOp sum, Ranges &ranges) {
  constexpr double Small = 16;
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
    Range range = ranges.of(code);
    if (range.most > Small || range.least < -Small || !isExactIn(code, type, ranges) ||
        intersect(nest.free.of(scale), Axes(sum.getAxes())).empty())
      continue;
    if (type.isBF16()) {
      Value power = exponentOf(nest.builder, nest.loc, scale);
      // bf16's subnormals reach down to 2^-133.
      if (range.least < -7)
        power = nest.make<arith::MaximumFOp>(power, nest.real(std::exp2(-133 - range.least)));
      code = nest.multiply(code, nest.make<kg::RoundOp>(power, type));
      scale = nest.divide(scale, power);
    }
    Value term = nest.multiply(nest.multiply(x, nest.make<kg::RoundOp>(code, type)), scale);
    if (adopt(sum, sum.getValueMutable(), term, Axes(sum.getAxes())))
      return;
  }
}

/// Gathers the scales of a term such as `(a * s) * (b * t)` after the product of its matrices, if a
/// group's sum of that stays in f32 whatever the data.
void freeScales(kg::ReduceOp sum, Ranges &ranges) {
  constexpr size_t MostScales = 3;
  FreeAxes free;
  Axes k(sum.getAxes());
  std::optional<Gemm> gemm = Gemm::matchAny(sum, free);
  if (gemm && !gemm->a.getDefiningOp<arith::MulFOp>() && !gemm->b[0].getDefiningOp<arith::MulFOp>())
    return;
  SmallVector<Value> pending = {sum.getValue()}, matrices, scales;
  while (!pending.empty() && pending.size() + matrices.size() + scales.size() <= 2 + MostScales) {
    Value factor = pending.pop_back_val();
    bool isScale = !subtract(k, free.of(factor)).empty();
    if (Value integer = integerIn(factor); integer && !isScale)
      if (Value product = inFloats(integer, {}, ranges))
        factor = product;
    if (auto product = factor.getDefiningOp<arith::MulFOp>(); product && !isScale)
      pending.append({product.getRhs(), product.getLhs()});
    else
      (isScale ? scales : matrices).push_back(factor);
  }
  auto isNarrow = [&](Value matrix) {
    return isExactIn(matrix, Float16Type::get(sum.getContext()), ranges);
  };
  if (!pending.empty() || matrices.size() != 2 || intersect(free.of(scales), k).empty() ||
      !llvm::all_of(matrices, isNarrow))
    return;
  ImplicitLocOpBuilder b(sum.getLoc(), sum);
  adopt(sum, sum.getValueMutable(),
        scaleSafely(b, ranges, arith::MulFOp::create(b, matrices[0], matrices[1]), scales), k);
}

struct MergeSums : impl::MergeSumsBase<MergeSums> {
  void runOnOperation() override {
    if (getOperation()->hasAttr(kg::LiteralPlanKey))
      return;
    getOperation().walk([](kg::NestOp nest) {
      Ranges ranges;
      for (kg::ReduceOp sum : llvm::filter_to_vector(nest.getOps<kg::ReduceOp>(), isPlainSum)) {
        sum = splitDividedAxes(sum, [&](kg::ReduceOp copy) { freeScales(copy, ranges); });
        merge(sum, ranges);
        freeCodes(sum, ranges);
        freeScales(sum, ranges);
      }
      eraseDeadOps(nest);
    });
  }
};

} // namespace
} // namespace kgen
