// For passes that write statements of their own.
#pragma once

#include "kgen/Analysis/Range.h"
#include "kgen/Gradient/NestBuilder.h"

namespace kgen {

/// An integer in a nest, with arithmetic that appends to it.
struct Number {
  template <typename Op> Number with(Number other) const {
    return {nest, nest->make<Op>(value, other.value)};
  }
  /// Of the same width.
  Number constant(int64_t number) const {
    return {nest, nest->make<mlir::arith::ConstantIntOp>(value.getType(), number)};
  }
  Number operator+(Number other) const { return with<mlir::arith::AddIOp>(other); }
  Number operator-(Number other) const { return with<mlir::arith::SubIOp>(other); }
  Number operator*(Number other) const { return with<mlir::arith::MulIOp>(other); }
  Number operator+(int64_t other) const { return *this + constant(other); }
  Number operator<<(int64_t bits) const { return with<mlir::arith::ShLIOp>(constant(bits)); }
  Number operator>>(int64_t bits) const { return with<mlir::arith::ShRSIOp>(constant(bits)); }
  Value operator<(Number other) const {
    return nest->make<mlir::arith::CmpIOp>(mlir::arith::CmpIPredicate::slt, value, other.value);
  }
  /// This where `condition` holds, and 0 elsewhere.
  Number onlyIf(Value condition) const { return {nest, nest->onlyIf(condition, value)}; }
  /// The element of `tensor` at this subscript, as an i64.
  Number in(Value tensor) const { return {nest, nest->toInteger(nest->load(tensor, value), 64)}; }

  gradient::NestBuilder *nest;
  Value value;
};

inline Number numberOf(gradient::NestBuilder &nest, Value value, unsigned bits = 64) {
  return {&nest, nest.toInteger(value, bits)};
}

/// Builds just before an op of a nest.
gradient::NestBuilder before(Operation *op);

SmallVector<kg::SizeAttr> shapeOf(ArrayRef<Value> axes);

/// A dense temporary, declared before `next`. `explain` gives the `reason` for it.
Value temporaryBefore(Operation *next, mlir::Location loc, Type element,
                      ArrayRef<kg::SizeAttr> shape, llvm::StringRef name, llvm::StringRef reason);

/// `size / divisor`, rounded. If it is dynamic, the function around `op` gains a symbol.
kg::SizeAttr quotientOf(Operation *op, kg::SizeAttr size, int64_t divisor, bool roundsUp = false);

/// Copies `value` and what it depends on to the end of `nest`, but for what `copies` already maps.
Value copyInto(gradient::NestBuilder &nest, Value value, mlir::IRMapping &copies);

/// The same, where `copies` maps some axes to i32 positions. Loads at those read 0 out of range.
Value copyAt(gradient::NestBuilder &nest, Value value, mlir::IRMapping &copies);

/// `value` times all the `factors`. Two whose product leaves f32 are both large or both small, so
/// they can go on one after the other; any other two go on together.
Value scaleSafely(mlir::ImplicitLocOpBuilder &b, Ranges &ranges, Value value,
                  ArrayRef<Value> factors);

/// The power of two in `value`, as a normal number.
Value exponentOf(mlir::OpBuilder &b, mlir::Location loc, Value value);

} // namespace kgen
