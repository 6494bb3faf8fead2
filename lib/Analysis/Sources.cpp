#include "kgen/Analysis/Sources.h"

using namespace mlir;

namespace kgen {

bool Sources::bringsMore(Value value, Value other) {
  llvm::SparseBitVector<> own = of(value);
  return !of(other).contains(own);
}

const llvm::SparseBitVector<> &Sources::of(Value value) {
  auto isKnown = [&](Value each) { return known.contains(each); };
  if (isKnown(value))
    return known[value];
  if (!value.getDefiningOp()) {
    known[value].set(count++);
    return known[value];
  }
  for (Operation *op : sliceOf(value.getDefiningOp(), isKnown)) {
    llvm::SparseBitVector<> sources;
    if (isa<kg::LoadOp, kg::AxisOp, kg::ReduceOp>(op))
      sources.set(count++);
    else
      for (Value operand : op->getOperands())
        sources |= of(operand);
    known[op->getResult(0)] = std::move(sources);
  }
  return known[value];
}

} // namespace kgen
