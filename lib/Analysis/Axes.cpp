#include "kgen/Analysis/Axes.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace kgen {

Axes unite(ArrayRef<Value> a, ArrayRef<Value> b) {
  Axes result(a);
  llvm::append_range(result, subtract(b, a));
  return result;
}

Axes intersect(ArrayRef<Value> a, ArrayRef<Value> b) {
  return Axes(llvm::make_filter_range(a, [&](Value axis) { return llvm::is_contained(b, axis); }));
}

Axes subtract(ArrayRef<Value> a, ArrayRef<Value> b) {
  return Axes(llvm::make_filter_range(a, [&](Value axis) { return !llvm::is_contained(b, axis); }));
}

bool sameSet(ArrayRef<Value> a, ArrayRef<Value> b) {
  return a.size() == b.size() && subtract(a, b).empty();
}

kg::SizeAttr extentOf(Value axis) { return axis.getDefiningOp<kg::AxisOp>().getExtent(); }

kg::SizeAttr extentOf(MLIRContext *context, ArrayRef<Value> axes) {
  auto extent = kg::SizeAttr::get(context, 1);
  for (Value axis : axes)
    extent = extent * extentOf(axis);
  return extent;
}

int64_t countOf(ArrayRef<Value> axes) {
  int64_t count = 1;
  for (Value axis : axes)
    if (llvm::MulOverflow(count, kg::Symbols(axis.getDefiningOp()).valueOf(extentOf(axis)), count))
      count = INT64_MAX / 64;
  return count;
}

int64_t multipleOf(ArrayRef<Value> axes) {
  int64_t multiple = 1;
  for (Value axis : axes)
    multiple *= kg::Symbols(axis.getDefiningOp()).multipleOf(extentOf(axis));
  return multiple;
}

ArrayRef<Value> FreeAxes::of(Value value) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  Operation *root = value.getDefiningOp();
  if (!root || !isa<kg::NestOp>(root->getParentOp()))
    return {};

  // Operands first, with a stack of our own: a long program is a deep graph.
  SmallVector<Operation *> pending = {root};
  while (!pending.empty()) {
    Operation *op = pending.back();
    size_t before = pending.size();
    for (Value operand : op->getOperands())
      if (Operation *source = operand.getDefiningOp();
          source && source->getBlock() == op->getBlock() && !known.contains(operand))
        pending.push_back(source);
    if (pending.size() > before)
      continue;
    pending.pop_back();
    Axes axes = isa<kg::AxisOp>(op) ? Axes{op->getResult(0)} : of(op->getOperands());
    if (auto reduce = dyn_cast<kg::ReduceOp>(op))
      axes = subtract(axes, Axes(reduce.getAxes()));
    known[op->getResult(0)] = ArrayRef(axes).copy(storage);
  }
  return known[value];
}

Axes FreeAxes::of(ValueRange values) {
  Axes axes;
  for (Value value : values)
    axes = unite(axes, of(value));
  return axes;
}

Axes FreeAxes::domainOf(Operation *store) {
  return unite(of(store->getOperands().drop_front()), of(store->getOperand(0)));
}

SmallVector<Operation *> sliceOf(ArrayRef<Operation *> roots, function_ref<bool(Value)> stop) {
  llvm::SetVector<Operation *> found(roots.begin(), roots.end());
  for (size_t i = 0; i < found.size(); ++i)
    for (Value operand : found[i]->getOperands())
      if (Operation *source = operand.getDefiningOp();
          source && source->getBlock() == found[i]->getBlock() && !(stop && stop(operand)))
        found.insert(source);
  SmallVector<Operation *> slice(found.getArrayRef());
  llvm::sort(slice, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  return slice;
}

SmallVector<Operation *> storesOf(kg::NestOp nest) {
  return llvm::filter_to_vector(llvm::make_pointer_range(*nest.getBody()),
                                llvm::IsaPred<kg::StoreOp, kg::PartialOp>);
}

Value startAlong(kg::ReduceOp reduce, Value axis) {
  for (auto [reduced, start] : llvm::zip(reduce.getAxes(), reduce.getStarts()))
    if (reduced == axis && !matchPattern(start, m_Zero()))
      return start;
  return {};
}

Value endAlong(kg::ReduceOp reduce, Value axis) {
  for (auto [reduced, bound] : llvm::zip(reduce.getAxes(), reduce.getBounds())) {
    if (reduced != axis)
      continue;
    Value size = bound;
    while (isa_and_present<arith::IndexCastOp, arith::ExtSIOp>(size.getDefiningOp()))
      size = size.getDefiningOp()->getOperand(0);
    kg::SizeAttr extent = extentOf(axis);
    APInt constant;
    auto whole = size.getDefiningOp<kg::ExtentOp>();
    if ((whole && whole.getSize() == extent) ||
        (extent.isStatic() && matchPattern(size, m_ConstantInt(&constant)) &&
         constant.getSExtValue() >= extent.getFactor()))
      return {};
    return bound;
  }
  return {};
}

Value boundAlong(kg::ReduceOp reduce, Value axis) {
  if (!startAlong(reduce, axis))
    return endAlong(reduce, axis);
  return reduce.getBounds()[llvm::find(reduce.getAxes(), axis) - reduce.getAxes().begin()];
}

void eraseDeadOps(kg::NestOp nest) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*nest.getBody())))
    if (op.getNumResults() == 1 && op.use_empty())
      op.erase();
}

} // namespace kgen
