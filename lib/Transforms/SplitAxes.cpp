#include "SplitAxes.h"

#include "Statements.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Analysis/Subscripts.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace kgen {
namespace {

/// `tensor` with the axis at `place` split in two, of which the inner has `length`.
Value splitView(Value tensor, size_t place, int64_t length, Operation *before) {
  auto type = cast<kg::TensorType>(tensor.getType());
  SmallVector<kg::SizeAttr> shape(type.getShape()), strides(type.getStrides());
  OpBuilder builder(before);
  MLIRContext *context = before->getContext();
  shape.insert(shape.begin() + place,
               kg::SizeAttr::get(context, shape[place].getFactor() / length));
  shape[place + 1] = kg::SizeAttr::get(context, length);
  strides.insert(strides.begin() + place, strides[place] * length);
  auto view = tensor.getDefiningOp<kg::ViewOp>();
  return kg::ViewOp::create(
      builder, before->getLoc(),
      kg::TensorType::get(context, type.getElementType(), shape, strides, type.getAlignment()),
      kg::rootOf(tensor), view ? view.getOffset() : builder.getArrayAttr({}));
}

/// A copy of `sum` in which `axis` is `outer * length + inner`; null if a load cannot follow.
kg::ReduceOp split(kg::ReduceOp sum, Value axis, int64_t length) {
  gradient::NestBuilder nest = before(sum);
  auto size = [&](int64_t value) { return kg::SizeAttr::get(sum.getContext(), value); };
  Value outer = nest.axis("word", size(countOf(axis) / length)),
        inner = nest.axis("part", size(length));
  IRMapping copies;
  for (Operation *op : sliceOf(sum.getValue().getDefiningOp())) {
    Value result = op->getResult(0);
    if (result == axis || !llvm::is_contained(nest.free.of(result), axis))
      continue;
    auto number = [&](Value digit) {
      return numberOf(nest, digit, result.getType().getIntOrFloatBitWidth());
    };
    if (int64_t divisor = divisorIn(result, axis); divisor > 0 && divisor % length == 0) {
      Number high = number(outer);
      copies.map(result,
                 divisor == length
                     ? high.value
                     : high.with<arith::FloorDivSIOp>(high.constant(divisor / length)).value);
    } else if (auto product = isa<arith::SubIOp>(op)
                                  ? op->getOperand(1).getDefiningOp<arith::MulIOp>()
                                  : nullptr;
               product && divisorIn(product.getLhs(), axis) == length &&
               getConstantIntValue(product.getRhs()) == length &&
               op->getOperand(0) == product.getLhs().getDefiningOp()->getOperand(0)) {
      copies.map(result, number(inner).value);
    } else if (isa<arith::IndexCastOp>(op) && op->getOperand(0) == axis) {
      copies.map(result, (number(outer) * number(outer).constant(length) + number(inner)).value);
    } else if (auto load = dyn_cast<kg::LoadOp>(op)) {
      Value tensor = load.getTensor();
      SmallVector<Value> subscripts;
      for (auto [subscript, extent] :
           llvm::zip(load.getSubscripts(), load.getTensor().getType().getShape())) {
        if (subscript == axis && extent != extentOf(axis))
          return nullptr;
        if (subscript == axis)
          tensor = splitView(tensor, subscripts.size(), length, sum->getParentOp());
        if (subscript == axis)
          subscripts.append({outer, inner});
        else if (divisorIn(subscript, axis) == length && extent == extentOf(outer))
          subscripts.push_back(outer);
        else
          subscripts.push_back(copies.lookupOrDefault(subscript));
      }
      copies.map(result, load.getPadded() ? nest.loadPadded(tensor, subscripts)
                                          : nest.load(tensor, subscripts));
    } else if (llvm::is_contained(op->getOperands(), axis)) {
      return nullptr;
    } else {
      nest.builder.clone(*op, copies);
    }
  }
  auto copy = cast<kg::ReduceOp>(nest.builder.clone(*sum, copies));
  Axes axes(sum.getAxes());
  auto *place = llvm::find(axes, axis);
  *place = inner;
  axes.insert(place, outer);
  copy.getAxesMutable().assign(axes);
  return copy;
}

/// The axis with the smallest divisor in a subscript, and that divisor.
std::pair<Value, int64_t> dividedAxisOf(kg::ReduceOp sum) {
  std::pair<Value, int64_t> found;
  for (const Access &load : loadsBehind(sum.getValue()))
    for (Value subscript : load.subscripts)
      for (Value axis : sum.getAxes())
        if (int64_t divisor = divisorIn(subscript, axis);
            divisor > 1 && extentOf(axis).isStatic() && countOf(axis) > 0 &&
            countOf(axis) % divisor == 0 && (!found.first || divisor < found.second))
          found = {axis, divisor};
  return found;
}

} // namespace

kg::ReduceOp splitDividedAxes(kg::ReduceOp sum, function_ref<void(kg::ReduceOp)> respell) {
  constexpr int MostSplits = 3;
  kg::ReduceOp latest = sum;
  for (int count = 0; latest && count < MostSplits; ++count)
    if (auto [axis, divisor] = dividedAxisOf(latest); axis)
      latest = split(latest, axis, divisor);
  if (!latest || latest == sum)
    return sum;
  FreeAxes free;
  if (!Gemm::matchAny(latest, free))
    respell(latest);
  free = FreeAxes();
  if (!Gemm::matchAny(latest, free) ||
      llvm::any_of(loadsBehind(latest.getValue()), [&](const Access &load) {
        return !subtract(intersect(free.of(load.subscripts), Axes(latest.getAxes())), load.axes())
                    .empty();
      }))
    return sum;
  sum.replaceAllUsesWith(latest.getResult());
  return latest;
}

} // namespace kgen
