// Appends arithmetic to a nest.
#pragma once

#include "kgen/Analysis/Axes.h"

namespace kgen::gradient {

class NestBuilder {
public:
  explicit NestBuilder(kg::NestOp nest)
      : nest(nest), loc(nest.getLoc()), builder(mlir::OpBuilder::atBlockEnd(nest.getBody())) {}

  template <typename Op, typename... Operands> Value make(Operands... operands) {
    return Op::create(builder, loc, operands...);
  }
  /// No text prescribes its rounding, so it may fuse with a product.
  Value add(Value a, Value b) {
    return make<mlir::arith::AddFOp>(a, b, mlir::arith::FastMathFlags::contract);
  }
  Value subtract(Value a, Value b) { return make<mlir::arith::SubFOp>(a, b); }
  Value multiply(Value a, Value b) { return make<mlir::arith::MulFOp>(a, b); }
  Value divide(Value a, Value b) { return make<mlir::arith::DivFOp>(a, b); }
  Value negate(Value a) { return make<mlir::arith::NegFOp>(a); }
  Value real(double value);
  Value index(int64_t value) { return make<mlir::arith::ConstantIndexOp>(value); }
  Value toInteger(Value value, unsigned bits);
  Value equal(Value a, Value b);
  /// `value` where `condition` holds, and 0 elsewhere.
  Value onlyIf(Value condition, Value value);

  /// A new axis, named after `hint`.
  Value axis(llvm::StringRef hint, kg::SizeAttr extent);
  /// A new axis for each of the tensor's.
  SmallVector<Value> axesOf(Value tensor);
  /// The extent of an axis as an integer.
  Value lengthOf(Value axis, unsigned bits);
  /// The number of points of `axes`, as a float.
  Value volumeOf(ArrayRef<Value> axes);
  Value sum(Value value, ArrayRef<Value> axes);

  Value load(Value tensor, ValueRange subscripts) { return make<kg::LoadOp>(tensor, subscripts); }
  /// Reads 0 out of range.
  Value loadPadded(Value tensor, ValueRange subscripts);
  /// Null if the tensor is always empty.
  kg::StoreOp store(Value value, Value tensor, ValueRange subscripts);

  kg::NestOp nest;
  mlir::Location loc;
  mlir::OpBuilder builder;
  FreeAxes free;
};

} // namespace kgen::gradient
