// Gives both operands of a GEMM one type that the tensor cores take.
#include "kgen/Analysis/Range.h"
#include "kgen/Schedule/Gemm.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_NARROWOPERANDS
#include "kgen/Passes.h.inc"

namespace {

/// Whether some path from `sum` reaches a store with no rounding to 16 bits or fewer.
bool keepsFullPrecision(kg::ReduceOp sum) {
  llvm::SetVector<Operation *> reached;
  reached.insert(sum);
  for (size_t i = 0; i < reached.size(); ++i) {
    auto store = dyn_cast<kg::StoreOp>(reached[i]);
    if (store && store.getTensor().getType().getElementBytes() >= 4)
      return true;
    auto round = dyn_cast<kg::RoundOp>(reached[i]);
    if (!round || round.getTo().getIntOrFloatBitWidth() >= 32)
      reached.insert_range(reached[i]->getUsers());
  }
  return false;
}

/// Whether the tensor cores take the operands as they are, and sum them accurately enough. Even
/// with promotion, short fp8 sums leave an error of about 1e-4.
bool isServed(kg::ReduceOp sum, const Gemm &gemm, const Settings &settings) {
  bool isShort = settings.target.hasShortFp8Sums && !settings.fastAccumulate &&
                 sum.getType().isF32() && storageTypeOf(gemm.a).getIntOrFloatBitWidth() == 8;
  return hasNarrowInstruction(gemm, settings.target) && !(isShort && keepsFullPrecision(sum));
}

/// A temporary that is read at computed subscripts stays in memory. If all that it holds was
/// rounded to one narrow type, or is exact in the `other` operand's, it may as well have that type.
void narrowTemporary(Value operand, Value other, Ranges &ranges) {
  auto load = operand.getDefiningOp<kg::LoadOp>();
  auto temporary = load ? load.getTensor().getDefiningOp<kg::AllocOp>() : kg::AllocOp();
  if (!temporary || !temporary.getType().getElementType().isF32())
    return;
  auto narrowestFor = [&](kg::StoreOp store) {
    Value value = store.getValue();
    if (auto copied = value.getDefiningOp<kg::LoadOp>();
        copied && copied->getParentOp()->isBeforeInBlock(load->getParentOp()))
      narrowTemporary(value, other, ranges);
    Type own = storageTypeOf(value), wanted = storageTypeOf(other);
    return own.isF32() && isExactIn(value, wanted, ranges) ? wanted : own;
  };
  llvm::SmallSetVector<Type, 2> types;
  for (Operation *user : temporary->getUsers())
    if (auto store = dyn_cast<kg::StoreOp>(user))
      types.insert(narrowestFor(store));
    else if (!isa<kg::LoadOp>(user))
      types.insert(Type());
  kg::TensorType old = temporary.getType();
  if (types.size() == 1 && types[0] && (types[0].isF16() || types[0].isBF16()))
    temporary.getResult().setType(kg::TensorType::get(old.getContext(), types[0], old.getShape(),
                                                      old.getStrides(), old.getAlignment()));
}

void narrow(kg::ReduceOp sum, const Settings &settings, FreeAxes &free, Ranges &ranges) {
  std::optional<Gemm> gemm = Gemm::matchAny(sum, free);
  // With few rows, a cast pays only if it lets the tensor cores' operand stay packed.
  bool hasFewRows = gemm && !Gemm::match(sum, free) && !Gemm::hasManyRows(sum, gemm->m, gemm->n);
  if (gemm && !hasFewRows) {
    narrowTemporary(gemm->a, gemm->b[0], ranges);
    narrowTemporary(gemm->b[0], gemm->a, ranges);
  }
  if (!gemm || isServed(sum, *gemm, settings))
    return;
  OpBuilder builder(sum);
  std::array operands = {gemm->a, gemm->b[0]};
  SmallVector<Type, 2> types = {builder.getI8Type()};
  if (sum.getType().isF32())
    types = {builder.getF16Type(), builder.getBF16Type()};
  // What is subnormal in f16 is normal in bf16.
  if (settings.target.flushesSubnormalOperands)
    std::ranges::reverse(types);
  for (Type type : types) {
    if (!llvm::all_of(operands, [&](Value operand) { return isExactIn(operand, type, ranges); }))
      continue;
    // Cast before the multiply, so that GEMMs which share an operand still do after CSE.
    Operation *product = productOf(sum, free);
    builder.setInsertionPoint(product);
    for (OpOperand &operand : product->getOpOperands())
      operand.set(builder.createOrFold<kg::RoundOp>(sum.getLoc(), operand.get(), type));
    if (hasFewRows && !Gemm::matchAny(sum, free).value_or(*gemm).unpacks())
      product->setOperands(operands);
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
