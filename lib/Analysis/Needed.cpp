#include "kgen/Analysis/Needed.h"

using namespace mlir;

namespace kgen {
namespace {

/// The bound along `axis` at which every chain of uses of `value` ends; null unless all have the
/// same.
Value commonBound(Value value, Value axis, FreeAxes &free) {
  llvm::SetVector<Operation *> reached(value.user_begin(), value.user_end());
  Axes crossed;
  Value common;
  for (size_t i = 0; i < reached.size(); ++i) {
    Operation *op = reached[i];
    auto reduce = dyn_cast<kg::ReduceOp>(op);
    auto needed = dyn_cast<kg::NeededOp>(op);
    if (reduce)
      crossed = unite(crossed, Axes(reduce.getAxes()));
    if ((reduce && llvm::is_contained(reduce.getAxes(), axis)) ||
        (needed && needed.getAxis() == axis)) {
      Value bound = reduce ? boundAlong(reduce, axis) : needed.getBound();
      if (!bound || (common && bound != common))
        return {};
      common = bound;
    } else if (op->getNumResults() == 0 || isa<kg::ScanOp>(op)) {
      return {};
    } else {
      reached.insert_range(op->getUsers());
    }
  }
  // Past a reduction over an axis, the same axis stands for another variable.
  return common && intersect(free.of(common), crossed).empty() ? common : Value();
}

} // namespace

bool canBound(Value bound, Value axis, Value value, FreeAxes &free) {
  Operation *source = bound.getDefiningOp();
  return source && isa<kg::NestOp>(source->getParentOp()) &&
         llvm::is_contained(free.of(value), axis) &&
         subtract(free.of(bound), subtract(free.of(value), axis)).empty() &&
         llvm::none_of(sliceOf(source), [](Operation *op) {
           auto load = dyn_cast<kg::LoadOp>(op);
           return isa<kg::ReduceOp, kg::MergeOp, kg::ScanOp>(op) ||
                  (load && !holdsEarlierData(kg::rootOf(load.getTensor())));
         });
}

std::optional<Need> needOf(Value value, FreeAxes &free) {
  for (Value axis : free.of(value))
    if (Value bound = commonBound(value, axis, free); bound && canBound(bound, axis, value, free))
      return Need{axis, bound};
  return std::nullopt;
}

std::optional<Need> markedNeedOf(ArrayRef<Operation *> stores) {
  std::optional<Need> common;
  for (Operation *store : stores) {
    auto needed = store->getOperand(0).getDefiningOp<kg::NeededOp>();
    if (!needed || (common && common != Need{needed.getAxis(), needed.getBound()}))
      return std::nullopt;
    common = {needed.getAxis(), needed.getBound()};
  }
  return common;
}

} // namespace kgen
