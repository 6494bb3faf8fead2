#include "kgen/Analysis/Copies.h"

using namespace mlir;

namespace kgen {

std::vector<SmallVector<Operation *, 2>> copiesIn(func::FuncOp function) {
  std::vector<SmallVector<Operation *, 2>> sets;
  std::map<std::vector<const void *>, size_t> numbers;
  DenseMap<Value, Value> leaders;
  for (auto nest : function.getOps<kg::NestOp>())
    for (Operation &op : nest.getOps()) {
      if (op.getNumResults() != 1)
        continue;
      std::vector<const void *> key = {op.getName().getAsOpaquePointer(),
                                       op.getResult(0).getType().getAsOpaquePointer()};
      if (!isa<kg::AxisOp>(op))
        key.push_back(op.getPropertiesAsAttribute().getAsOpaquePointer());
      size_t operands = isa<kg::LoadOp, kg::ReduceOp>(op) ? 1 : op.getNumOperands();
      for (Value operand : op.getOperands().take_front(operands))
        key.push_back(leaders.lookup_or(operand, kg::rootOf(operand)).getAsOpaquePointer());
      auto [number, isNew] = numbers.try_emplace(std::move(key), sets.size());
      if (isNew)
        sets.emplace_back();
      sets[number->second].push_back(&op);
      leaders[op.getResult(0)] = sets[number->second].front()->getResult(0);
    }
  return sets;
}

} // namespace kgen
