#include "Sort.h"

using namespace mlir;

namespace kgen {

using gradient::NestBuilder;

constexpr int64_t PositionBits = 31, Bias = -(int64_t{1} << 62);
/// The first pass sorts runs of 2^7 records, and each later one merges 2^3 runs.
constexpr int64_t FirstBits = 7, MergeBits = 3;

Number flatten(NestBuilder &nest, ArrayRef<Value> subscripts, ArrayRef<kg::SizeAttr> shape) {
  Number position = {&nest, nest.make<arith::ConstantIntOp>(0, 64)};
  for (auto [subscript, extent] : llvm::zip(subscripts, shape))
    position =
        position * numberOf(nest, nest.make<kg::ExtentOp>(extent)) + numberOf(nest, subscript);
  return position;
}

Sort::Sort(Number key, ArrayRef<Value> axes, Allocate allocate)
    : length(extentOf(key.value.getContext(), axes)), count(countOf(axes)),
      sortedBits(llvm::Log2_64_Ceil(std::max<int64_t>(count, 2))) {
  NestBuilder &nest = *key.nest;
  Type wide = nest.builder.getI64Type();
  Value made = allocate("records", wide, shapeOf(axes));
  nest.store(((key << PositionBits) + flatten(nest, axes, shapeOf(axes)) + Bias).value, made, axes);
  OpBuilder builder(made.getDefiningOp()->getNextNode());
  records = kg::ViewOp::create(builder, made.getLoc(), kg::TensorType::getDense(wide, length), made,
                               builder.getArrayAttr({}));
}

void Sort::run(function_ref<NestBuilder()> next, Allocate allocate) {
  // The passes write to these in turn.
  std::array<Value, 2> buffers;
  sortedBits = 0;
  for (int64_t bits = FirstBits; sortedBits == 0 || (int64_t{1} << sortedBits) < count;
       sortedBits += std::exchange(bits, MergeBits)) {
    NestBuilder nest = next();
    Value at = nest.axis("i", length),
          run = nest.axis("run", kg::SizeAttr::get(length.getContext(), int64_t{1} << bits));
    Number record{&nest, nest.load(records, at)};
    Number first = numberOf(nest, at) >> (sortedBits + bits) << (sortedBits + bits);
    Number below = countBelow(record, first + (numberOf(nest, run) << sortedBits), sortedBits);
    std::swap(buffers[0], buffers[1]);
    if (!buffers[0]) {
      buffers[0] = allocate("sorted", nest.builder.getI64Type(), length);
      buffers[0].getDefiningOp()->setAttr(kg::InoutKey, nest.builder.getUnitAttr());
    }
    records = buffers[0];
    nest.store(record.value, records, (first + Number{&nest, nest.sum(below.value, run)}).value);
  }
}

/// How many of the 2^bits sorted records from `first` on are below `record`, by binary search.
Number Sort::countBelow(Number record, Number first, int64_t bits) const {
  Number below = first.constant(0);
  for (int64_t bit = bits - 1; bit >= -1; --bit) {
    int64_t step = int64_t{1} << std::max<int64_t>(bit, 0);
    below = below + first.constant(step).onlyIf((first + below + (step - 1)).in(records) < record);
  }
  return below;
}

Value Sort::rankAt(Number place) const { return (place.in(records) >> PositionBits).value; }

Number Sort::countUpTo(Number key) const {
  Number next = ((key + 1) << PositionBits) + Bias;
  return countBelow(next, next.constant(0), sortedBits);
}

void Sort::mapTo(Number place, ArrayRef<Value> axes, IRMapping &copies) const {
  NestBuilder &nest = *place.nest;
  Number position = place.in(records);
  position = position.with<arith::AndIOp>(position.constant((int64_t{1} << PositionBits) - 1));
  position.value = nest.make<kg::RoundOp>(position.value, Type(nest.builder.getI32Type()));
  for (Value axis : llvm::reverse(axes)) {
    Number digit = position, extent{&nest, nest.lengthOf(axis, 32)};
    if (axis != axes.front()) {
      position = position.with<arith::FloorDivSIOp>(extent);
      digit = digit - position * extent;
    }
    copies.map(axis, digit.value);
  }
}

} // namespace kgen
