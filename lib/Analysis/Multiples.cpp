#include "kgen/Analysis/Multiples.h"

#include "kgen/Dialect/Simt.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

#include <numeric>

using namespace mlir;

namespace kgen {

int64_t Multiples::of(Value index) {
  if (auto found = known.find(index); found != known.end())
    return found->second;
  int64_t multiple = derive(index);
  return known[index] = multiple;
}

int64_t Multiples::derive(Value index) {
  if (std::optional<int64_t> constant = getConstantIntValue(index))
    return std::abs(*constant);
  if (auto argument = dyn_cast<BlockArgument>(index)) {
    Operation *owner = argument.getOwner()->getParentOp();
    if (auto loop = dyn_cast<scf::ForOp>(owner); loop && index == loop.getInductionVar())
      return std::gcd(of(loop.getLowerBound()), of(loop.getStep()));
    if (auto function = dyn_cast<func::FuncOp>(owner))
      if (auto fact =
              function.getArgAttrOfType<IntegerAttr>(argument.getArgNumber(), simt::MultipleKey))
        return fact.getInt();
    return 1;
  }

  Operation *op = index.getDefiningOp();
  if (isa<arith::MulIOp>(op)) {
    int64_t a = of(op->getOperand(0)), b = of(op->getOperand(1)), product = 0;
    return llvm::MulOverflow(a, b, product) ? std::max(a, b) : product;
  }
  if (isa<arith::AddIOp, arith::SubIOp, arith::RemUIOp, arith::MinSIOp, arith::MaxSIOp,
          arith::SelectOp>(op)) {
    ValueRange operands = op->getOperands().take_back(2);
    return std::gcd(of(operands[0]), of(operands[1]));
  }
  if (isa<arith::XOrIOp>(op)) {
    int64_t bits = of(op->getOperand(0)) | of(op->getOperand(1));
    return bits & -bits;
  }
  if (isa<arith::DivUIOp>(op))
    if (int64_t divisor = getConstantIntValue(op->getOperand(1)).value_or(0);
        divisor > 0 && of(op->getOperand(0)) % divisor == 0)
      return of(op->getOperand(0)) / divisor;
  return 1;
}

} // namespace kgen
