// Decides where a multiply and an add become one fused multiply-add.
#include "kgen/Analysis/Copies.h"
#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Sources.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_FORMFMA
#include "kgen/Passes.h.inc"

namespace {

constexpr auto Contract = arith::FastMathFlags::contract;

bool isInput(Value value) {
  return !value.getDefiningOp() || value.getDefiningOp<kg::LoadOp>() ||
         matchPattern(value, m_Constant());
}

class FmaFormer {
public:
  explicit FmaFormer(func::FuncOp function) : sets(copiesIn(function)) {
    for (auto [number, copies] : llvm::enumerate(sets))
      for (Operation *op : copies)
        numbers[op] = number;
    findSignSensitive(function);
  }

  void run() {
    // Decide first: a rewrite changes the uses that other decisions count.
    SmallVector<std::pair<Operation *, unsigned>> fused;
    for (ArrayRef<Operation *> copies : sets) {
      if (isa<arith::MulFOp>(copies.front()) && isOnlySummed(copies))
        for (Operation *op : copies)
          cast<arith::MulFOp>(op).setFastmath(Contract);
      for (unsigned side : {0, 1})
        if (llvm::all_of(copies, [&](Operation *op) { return canFuse(op, side); })) {
          for (Operation *op : copies)
            fused.emplace_back(op, side);
          break;
        }
    }
    for (auto [op, side] : fused)
      fuse(op, side);
  }

private:
  /// Finds the values and tensors whose sign or zero may reach a root, a logarithm or a divisor.
  void findSignSensitive(func::FuncOp function) {
    auto nests = llvm::to_vector(function.getOps<kg::NestOp>());
    for (kg::NestOp nest : llvm::reverse(nests))
      for (Operation &op : llvm::reverse(*nest.getBody())) {
        if (auto store = dyn_cast<kg::StoreOp>(op);
            store && sensitive.contains(kg::rootOf(store.getTensor())))
          sensitive.insert(store.getValue());
        if (isa<math::SqrtOp, math::RsqrtOp, math::LogOp, math::PowFOp, arith::DivFOp>(op))
          sensitive.insert(op.getOperand(isa<arith::DivFOp>(op)));
        if (op.getNumResults() == 1 && op.getResult(0).getType().isF32() &&
            sensitive.contains(op.getResult(0)) && !ranges.of(op.getResult(0)).sign)
          sensitive.insert_range(llvm::map_range(op.getOperands(), kg::rootOf));
      }
  }

  /// Two factors of 16 bits or fewer multiply without rounding, so fusing changes no bit.
  bool isExact(Operation *product) {
    return llvm::all_of(product->getOperandTypes(), llvm::IsaPred<Float32Type>) &&
           llvm::all_of(
               product->getOperands(),
               [](Value factor) { return storageTypeOf(factor).getIntOrFloatBitWidth() < 32; }) &&
           (ranges.of(product->getOperand(0)) * ranges.of(product->getOperand(1))).isNormal();
  }

  bool isOnlySummed(ArrayRef<Operation *> products) {
    return isExact(products.front()) || llvm::all_of(products, [](Operation *product) {
             return llvm::all_of(product->getUsers(), [](Operation *user) {
               auto reduce = dyn_cast<kg::ReduceOp>(user);
               return reduce && reduce.getKind() == kg::Reduction::Sum;
             });
           });
  }

  /// Whether the product on one side of `sum` may enter it unrounded.
  bool canFuse(Operation *sum, unsigned side) {
    if (!isa<arith::AddFOp, arith::SubFOp>(sum))
      return false;
    auto product = sum->getOperand(side).getDefiningOp<arith::MulFOp>();
    Value addend = sum->getOperand(1 - side);
    if (!product || matchPattern(addend, m_AnyZeroFloat()))
      return false;
    if (isExact(product))
      return true;
    // No other use may see the rounded product.
    for (Operation *copy : sets[numbers[product]])
      if (!copy->hasOneUse() || numbers.lookup_or(*copy->user_begin(), -1) != numbers[sum])
        return false;
    auto add = dyn_cast<arith::AddFOp>(sum);
    if (!ranges.mayCancel(sum) || (add && add.getFastmath() == Contract))
      return true;
    // A sum that is exactly 0 as written would become the product's rounding error, of either sign.
    if (sensitive.contains(sum->getResult(0)))
      return false;
    // The addend's own rounding might have cancelled the product's, as in `a * b - c * d`. So might
    // that of a subtrahend, which can be a maximum that an earlier call saved.
    return add && isInput(addend) &&
           (sources.bringsMore(addend, product) || llvm::all_of(product->getOperands(), isInput));
  }

  static void fuse(Operation *sum, unsigned side) {
    OpBuilder builder(sum);
    Operation *product = sum->getOperand(side).getDefiningOp();
    Value a = product->getOperand(0), addend = sum->getOperand(1 - side);
    if (isa<arith::SubFOp>(sum)) {
      Value &negated = side == 0 ? addend : a;
      negated = arith::NegFOp::create(builder, sum->getLoc(), negated);
    }
    sum->replaceAllUsesWith(
        math::FmaOp::create(builder, sum->getLoc(), a, product->getOperand(1), addend));
  }

  std::vector<SmallVector<Operation *, 2>> sets;
  DenseMap<Operation *, size_t> numbers;
  DenseSet<Value> sensitive;
  Ranges ranges;
  Sources sources;
};

struct FormFma : impl::FormFmaBase<FormFma> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      FmaFormer(function).run();
    getOperation().walk(eraseDeadOps);
  }
};

} // namespace
} // namespace kgen
