// Which axes the values of a nest vary along, and which ops they depend on.
#pragma once

#include "kgen/Dialect/Kg.h"

#include "llvm/Support/Allocator.h"

namespace kgen {

using mlir::ArrayRef;
using mlir::Operation;
using mlir::SmallVector;
using mlir::Type;
using mlir::Value;
using mlir::ValueRange;

/// Results of `kg.axis` ops, without repeats.
using Axes = SmallVector<Value, 6>;

/// These keep the order of `a`, then that of `b`.
Axes unite(ArrayRef<Value> a, ArrayRef<Value> b);
Axes intersect(ArrayRef<Value> a, ArrayRef<Value> b);
Axes subtract(ArrayRef<Value> a, ArrayRef<Value> b);
bool sameSet(ArrayRef<Value> a, ArrayRef<Value> b);

kg::SizeAttr extentOf(Value axis);
/// The product of the extents.
kg::SizeAttr extentOf(mlir::MLIRContext *context, ArrayRef<Value> axes);
/// The same, in this call.
int64_t countOf(ArrayRef<Value> axes);
/// A number that divides that product in every call.
int64_t multipleOf(ArrayRef<Value> axes);

/// Remembers its answers, so an op must not change after it has been asked about.
class FreeAxes {
public:
  ArrayRef<Value> of(Value value);
  Axes of(ValueRange values);
  /// The points at which a `kg.store` or `kg.partial` writes.
  Axes domainOf(Operation *store);

private:
  llvm::DenseMap<Value, ArrayRef<Value>> known;
  llvm::BumpPtrAllocator storage;
};

/// The roots and the ops of their block that they depend on, in block order. The operands of a
/// value for which `stop` holds are not followed, and its op is left out.
SmallVector<Operation *> sliceOf(ArrayRef<Operation *> roots,
                                 llvm::function_ref<bool(Value)> stop = nullptr);

/// The `kg.store` and `kg.partial` ops of a nest.
SmallVector<Operation *> storesOf(kg::NestOp nest);

/// Where `reduce` begins along `axis`, or null if at 0.
Value startAlong(kg::ReduceOp reduce, Value axis);
/// Where it stops, or null if at the end.
Value endAlong(kg::ReduceOp reduce, Value axis);
/// Where it stops, or null if it runs over the whole axis.
Value boundAlong(kg::ReduceOp reduce, Value axis);

/// Erases the ops of a nest that no store depends on.
void eraseDeadOps(kg::NestOp nest);

} // namespace kgen
