#include "Statements.h"

#include <cmath>

using namespace mlir;

namespace kgen {

gradient::NestBuilder before(Operation *op) {
  gradient::NestBuilder nest(cast<kg::NestOp>(op->getParentOp()));
  nest.builder.setInsertionPoint(op);
  nest.loc = op->getLoc();
  return nest;
}

SmallVector<kg::SizeAttr> shapeOf(ArrayRef<Value> axes) {
  return llvm::map_to_vector(axes, [](Value axis) { return extentOf(axis); });
}

Value temporaryBefore(Operation *next, Location loc, Type element, ArrayRef<kg::SizeAttr> shape,
                      StringRef name, StringRef reason) {
  OpBuilder builder(next);
  auto made = kg::AllocOp::create(builder, loc, kg::TensorType::getDense(element, shape), name);
  made->setAttr(kg::ReasonKey, builder.getStringAttr(reason));
  return made;
}

kg::SizeAttr quotientOf(Operation *op, kg::SizeAttr size, int64_t divisor, bool roundsUp) {
  MLIRContext *context = op->getContext();
  int64_t value = (kg::Symbols(op).valueOf(size) + (roundsUp ? divisor - 1 : 0)) / divisor;
  if (size.isStatic())
    return kg::SizeAttr::get(context, value);
  auto function = op->getParentOfType<func::FuncOp>();
  NamedAttrList table(function->getAttrOfType<DictionaryAttr>(kg::SymbolsKey));
  std::string name = "blocks";
  for (int number = 1; table.get(name); ++number)
    name = "blocks." + std::to_string(number);
  table.set(name, kg::SymbolAttr::get(context, value, 1));
  function->setAttr(kg::SymbolsKey, table.getDictionary(context));
  return kg::SizeAttr::get(context, 1, StringAttr::get(context, name));
}

Value copyInto(gradient::NestBuilder &nest, Value value, IRMapping &copies) {
  if (Operation *root = value.getDefiningOp();
      root && isa<kg::NestOp>(root->getParentOp()) && !copies.contains(value))
    for (Operation *op : sliceOf(root, [&](Value each) { return copies.contains(each); }))
      if (auto axis = dyn_cast<kg::AxisOp>(op))
        copies.map(axis.getResult(), nest.axis(axis.getName(), axis.getExtent()));
      else
        nest.builder.clone(*op, copies);
  return copies.lookupOrDefault(value);
}

Value copyAt(gradient::NestBuilder &nest, Value value, IRMapping &copies) {
  Operation *root = value.getDefiningOp();
  if (!root || !isa<kg::NestOp>(root->getParentOp()) || copies.contains(value))
    return copies.lookupOrDefault(value);
  for (Operation *op : sliceOf(root, [&](Value each) { return copies.contains(each); })) {
    if (isa<kg::AxisOp>(op)) {
      copyInto(nest, op->getResult(0), copies);
      continue;
    }
    Operation *copy = nest.builder.clone(*op, copies);
    if (auto load = dyn_cast<kg::LoadOp>(op)) {
      if (llvm::all_of(load.getSubscripts().getTypes(), llvm::IsaPred<IndexType>) &&
          !llvm::equal(op->getOperandTypes(), copy->getOperandTypes()))
        cast<kg::LoadOp>(copy).setPadded(true);
      continue;
    }
    OpBuilder builder(copy);
    for (auto [was, is] : llvm::zip(op->getOperands(), copy->getOpOperands()))
      if (was.getType() != is.get().getType())
        is.set(arith::IndexCastOp::create(builder, op->getLoc(), was.getType(), is.get()));
  }
  return copies.lookup(value);
}

Value scaleSafely(ImplicitLocOpBuilder &b, Ranges &ranges, Value value, ArrayRef<Value> factors) {
  using Test = arith::CmpFPredicate;
  auto real = [&](float number) -> Value {
    return arith::ConstantOp::create(b, b.getF32FloatAttr(number));
  };
  if (factors.empty())
    return value;
  Value pending = factors.front();
  for (Value factor : factors.drop_front()) {
    Value both = arith::MulFOp::create(b, pending, factor);
    if ((ranges.of(pending) * ranges.of(factor)).isNormal()) {
      pending = both;
      continue;
    }
    Value size = math::AbsFOp::create(b, both);
    Value fits = arith::AndIOp::create(
        b, arith::CmpFOp::create(b, Test::OLT, size, real(INFINITY)),
        arith::OrIOp::create(b, arith::CmpFOp::create(b, Test::OGE, size, real(0x1p-126F)),
                             arith::CmpFOp::create(b, Test::OEQ, factor, real(0))));
    value = arith::MulFOp::create(b, value, arith::SelectOp::create(b, fits, real(1), pending));
    pending = arith::SelectOp::create(b, fits, both, factor);
  }
  return arith::MulFOp::create(b, value, pending);
}

Value exponentOf(OpBuilder &b, Location loc, Value value) {
  auto real = [&](float number) -> Value {
    return arith::ConstantOp::create(b, loc, b.getF32FloatAttr(number));
  };
  Value bits = arith::BitcastOp::create(b, loc, b.getI32Type(), value);
  bits = arith::AndIOp::create(b, loc, bits, arith::ConstantIntOp::create(b, loc, 0x7F800000, 32));
  Value power = arith::BitcastOp::create(b, loc, b.getF32Type(), bits);
  power = arith::MaximumFOp::create(b, loc, power, real(0x1p-126F));
  return arith::MinimumFOp::create(b, loc, power, real(0x1p127F));
}

} // namespace kgen
