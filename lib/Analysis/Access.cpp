#include "kgen/Analysis/Access.h"

#include "kgen/Analysis/Subscripts.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

#include <numeric>

using namespace mlir;

namespace kgen {

std::optional<Access> Access::of(Operation *op) {
  using Result = std::optional<Access>;
  return TypeSwitch<Operation *, Result>(op)
      .Case<kg::LoadOp, kg::StoreOp>(
          [&](auto access) { return Access{op, access.getTensor(), access.getSubscripts()}; })
      .Case<kg::PartialOp, kg::MergeOp>(
          [&](auto access) { return Access{op, access.getFields()[0], access.getSubscripts()}; })
      .Default(Result());
}

std::optional<Access> Access::of(Value value) {
  return value.getDefiningOp() ? of(value.getDefiningOp()) : std::nullopt;
}

Axes Access::axes() const {
  Axes found;
  for (Value subscript : subscripts)
    if (subscript.getDefiningOp<kg::AxisOp>())
      found = unite(found, subscript);
  return found;
}

bool Access::isIrregular() const {
  return llvm::any_of(subscripts, [&](Value subscript) {
    return !subscript.getType().isIndex() ||
           (subscript.getDefiningOp<kg::AxisOp>() && llvm::count(subscripts, subscript) > 1);
  });
}

kg::SizeAttr Access::strideAlong(Value axis) const {
  for (auto [subscript, stride] : llvm::zip(subscripts, type().getStrides()))
    if (subscript == axis)
      return stride;
  return kg::SizeAttr::get(op->getContext(), 0);
}

Axes Access::memoryOrder() const {
  // Static extents of 1 are left out, but dynamic ones are not: the order must suit other calls
  // too.
  Axes order;
  for (Value axis : axes())
    if (!strideAlong(axis).is(0) && !extentOf(axis).is(1))
      order.push_back(axis);
  kg::Symbols symbols(op);
  auto rank = [&](Value axis) {
    kg::SizeAttr stride = strideAlong(axis);
    // A symbol is 0 in an empty call, and in a kernel, which serves many.
    int64_t size = std::abs(symbols.valueOf(stride));
    return std::tuple(size == 0 ? INT64_MAX : size, stride.getSymbols().size(), stride.getFactor());
  };
  llvm::stable_sort(order, [&](Value a, Value b) { return rank(a) > rank(b); });
  return order;
}

Axes Access::walkingOrder() const {
  Axes order = memoryOrder();
  if (!isIrregular())
    return order;
  FreeAxes free;
  kg::Symbols symbols(op);
  llvm::MapVector<Value, double> distances;
  auto lengthOf = [&](kg::SizeAttr stride) {
    int64_t size = std::abs(symbols.valueOf(stride));
    return static_cast<double>(size == 0 && !stride.isStatic() ? INT64_MAX : size);
  };
  for (Value axis : order)
    distances[axis] = lengthOf(strideAlong(axis));
  for (auto [subscript, stride] : llvm::zip(subscripts, type().getStrides()))
    for (Value axis : free.of(subscript))
      if (int64_t step = stepAlong(subscript, axis, free).value_or(0);
          step != 0 && !stride.is(0) && !extentOf(axis).is(1))
        distances.try_emplace(axis, lengthOf(stride) * static_cast<double>(std::abs(step)));
  if (distances.size() == order.size())
    return order;
  order = Axes(distances.keys());
  // Of two that move one subscript alike, the longer goes inside.
  auto rank = [&](Value axis) {
    kg::SizeAttr extent = extentOf(axis);
    return std::pair(-distances[axis], extent.isStatic() ? extent.getFactor() : INT64_MAX);
  };
  llvm::stable_sort(order, [&](Value a, Value b) { return rank(a) < rank(b); });
  return order;
}

std::optional<int64_t> Access::constantOffset() const {
  int64_t offset = 0;
  for (auto [subscript, stride] : llvm::zip(subscripts, type().getStrides())) {
    int64_t position = getConstantIntValue(subscript).value_or(0);
    if (position != 0 && !stride.isStatic())
      return std::nullopt;
    offset += position * stride.getFactor();
  }
  return offset;
}

bool isInout(Value root) {
  auto argument = dyn_cast<BlockArgument>(root);
  if (!argument)
    return root.getDefiningOp()->hasAttr(kg::InoutKey);
  return cast<func::FuncOp>(argument.getOwner()->getParentOp())
             .getArgAttr(argument.getArgNumber(), kg::InoutKey) != nullptr;
}

SmallVector<Access> accessesOf(ArrayRef<Operation *> ops) {
  SmallVector<Access> accesses;
  for (Operation *op : ops)
    if (std::optional<Access> access = Access::of(op))
      accesses.push_back(*access);
  return accesses;
}

SmallVector<Access> accessesOf(kg::NestOp nest) {
  return accessesOf(llvm::to_vector(llvm::make_pointer_range(*nest.getBody())));
}

SmallVector<Access> loadsBehind(Value value) {
  Operation *source = value.getDefiningOp();
  return source ? accessesOf(sliceOf(source)) : SmallVector<Access>();
}

Access largestOf(ArrayRef<Access> accesses) {
  // Axes are counted first so that the answer does not change with the dynamic sizes.
  auto rank = [](const Access &access) {
    return std::tuple(access.memoryOrder().size(), access.bytes(), access.writes());
  };
  return *llvm::max_element(accesses, [&](auto &a, auto &b) { return rank(a) < rank(b); });
}

SmallVector<Run> runsOf(MLIRContext *context, ArrayRef<Value> axes,
                        function_ref<kg::SizeAttr(Value)> strideAlong) {
  SmallVector<Run> runs;
  auto inner = kg::SizeAttr::get(context, 1);
  for (Value axis : llvm::reverse(axes)) {
    kg::SizeAttr extent = extentOf(axis), stride = strideAlong(axis);
    if (extent.is(1))
      continue;
    if (!runs.empty() && stride == runs.back().stride * runs.back().extent)
      runs.back().extent = runs.back().extent * extent;
    else
      runs.push_back({extent, stride, inner});
    inner = inner * extent;
  }
  if (!runs.empty())
    runs.back().outermost = true;
  return runs;
}

SmallVector<Run> runsOf(const Access &access, ArrayRef<Value> axes) {
  return runsOf(access.op->getContext(), axes,
                [&](Value axis) { return access.strideAlong(axis); });
}

Axes sortLike(const Access &access, ArrayRef<Value> axes) {
  Axes moving = intersect(access.walkingOrder(), axes);
  return unite(subtract(axes, moving), moving);
}

int64_t vectorWidth(const Access &access, ArrayRef<Value> axes) {
  SmallVector<Run> runs = runsOf(access, axes);
  if (runs.empty() || !runs[0].stride.isStatic())
    return 1;
  kg::Symbols symbols(access.op);
  kg::TensorType type = access.type();
  int64_t step = runs[0].stride.getFactor();
  if (step != 1 && step != 2 && step != 4)
    return 1;

  // Elements that every vector's address and the run's length are a multiple of.
  int64_t aligned = std::max<int64_t>(type.getAlignment() / type.getElementBytes(), 1);
  aligned = std::gcd(aligned, step * symbols.multipleOf(runs[0].extent));
  for (const Run &run : llvm::drop_begin(runs))
    aligned = std::gcd(aligned, symbols.multipleOf(run.stride));
  for (auto [subscript, stride, extent] :
       llvm::zip(access.subscripts, type.getStrides(), type.getShape())) {
    bool interleaved = stride.isStatic() && stride.getFactor() > 0 && stride.getFactor() < step;
    if (!llvm::is_contained(axes, subscript) && !extent.is(1) && !interleaved)
      aligned = std::gcd(aligned, symbols.multipleOf(stride));
  }
  return std::max<int64_t>(aligned / step, 1);
}

void eraseUnreadStores(func::FuncOp function) {
  DenseSet<Value> read;
  auto clean = [&](kg::NestOp nest) {
    for (auto store : llvm::to_vector(nest.getOps<kg::StoreOp>()))
      if (Value root = kg::rootOf(store.getTensor()); root.getDefiningOp() && !read.contains(root))
        store.erase();
    eraseDeadOps(nest);
    for (auto load : nest.getOps<kg::LoadOp>())
      read.insert(kg::rootOf(load.getTensor()));
    if (nest.getBody()->empty())
      nest.erase();
  };
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(function.front()))) {
    if (auto nest = dyn_cast<kg::NestOp>(op)) {
      clean(nest);
    } else if (auto group = dyn_cast<kg::GroupOp>(op)) {
      for (kg::NestOp each : group.getNests())
        clean(each);
      if (group.getBody()->empty())
        group.erase();
    } else if (isa<kg::AllocOp, kg::ViewOp>(op) && op.use_empty()) {
      op.erase();
    }
  }
}

} // namespace kgen
