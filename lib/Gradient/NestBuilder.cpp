#include "kgen/Gradient/NestBuilder.h"

#include "kgen/Gradient/Gradient.h"

using namespace mlir;

namespace kgen::gradient {

Value NestBuilder::real(double value) {
  return make<kg::LiteralOp>(builder.getF32Type(), builder.getF64FloatAttr(value));
}

Value NestBuilder::toInteger(Value value, unsigned bits) {
  Type type = builder.getIntegerType(bits);
  if (value.getType().isIndex())
    return make<arith::IndexCastOp>(type, value);
  return value.getType() == type ? value : make<arith::ExtSIOp>(type, value);
}

Value NestBuilder::equal(Value a, Value b) {
  return make<arith::CmpIOp>(arith::CmpIPredicate::eq, a, b);
}

Value NestBuilder::onlyIf(Value condition, Value value) {
  Type type = value.getType();
  return make<arith::SelectOp>(condition, value,
                               type.isF32() ? real(0)
                                            : make<arith::ConstantOp>(builder.getZeroAttr(type)));
}

Value NestBuilder::axis(StringRef hint, kg::SizeAttr extent) {
  std::string name = hint.str();
  while (
      llvm::any_of(nest.getOps<kg::AxisOp>(), [&](kg::AxisOp op) { return op.getName() == name; }))
    name += "_";
  return make<kg::AxisOp>(StringRef(name), extent);
}

SmallVector<Value> NestBuilder::axesOf(Value tensor) {
  SmallVector<Value> axes;
  for (kg::SizeAttr extent : cast<kg::TensorType>(tensor.getType()).getShape())
    axes.push_back(axis("i" + std::to_string(axes.size()), extent));
  return axes;
}

Value NestBuilder::lengthOf(Value axis, unsigned bits) {
  return toInteger(make<kg::ExtentOp>(extentOf(axis)), bits);
}

Value NestBuilder::volumeOf(ArrayRef<Value> axes) {
  kg::SizeAttr volume = extentOf(builder.getContext(), axes);
  if (volume.isStatic())
    return real(static_cast<double>(volume.getFactor()));
  Value count = toInteger(make<kg::ExtentOp>(volume), countOf(axes) > INT32_MAX ? 64 : 32);
  return make<kg::RoundOp>(count, Type(builder.getF32Type()));
}

Value NestBuilder::sum(Value value, ArrayRef<Value> axes) {
  Axes varying = intersect(axes, free.of(value)), repeated = kgen::subtract(axes, varying);
  if (!varying.empty()) {
    value = make<kg::ReduceOp>(kg::Reduction::Sum, value, ValueRange(varying), ValueRange(),
                               ValueRange());
    value.getDefiningOp()->setAttr(DerivedKey, builder.getUnitAttr());
  }
  return repeated.empty() ? value : multiply(value, volumeOf(repeated));
}

Value NestBuilder::loadPadded(Value tensor, ValueRange subscripts) {
  auto op = kg::LoadOp::create(builder, loc, tensor, subscripts);
  op.setPadded(true);
  return op;
}

kg::StoreOp NestBuilder::store(Value value, Value tensor, ValueRange subscripts) {
  // Like the front end, leave out what can never write anything.
  if (llvm::any_of(cast<kg::TensorType>(tensor.getType()).getShape(),
                   [](kg::SizeAttr extent) { return extent.is(0); }))
    return {};
  return kg::StoreOp::create(builder, loc, value, tensor, subscripts);
}

} // namespace kgen::gradient
