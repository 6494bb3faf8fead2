// How loads and stores walk through memory.
#pragma once

#include "kgen/Analysis/Axes.h"

namespace kgen {

/// A `kg.load`, `kg.store`, `kg.partial` or `kg.merge`. The last two count as their first field.
struct Access {
  static std::optional<Access> of(Operation *op);
  static std::optional<Access> of(Value value);

  kg::TensorType type() const { return mlir::cast<kg::TensorType>(tensor.getType()); }
  bool writes() const { return op->getNumResults() == 0; }
  /// The subscripts that are axes.
  Axes axes() const;
  /// Whether a subscript is data, or an axis stands in two places.
  bool isIrregular() const;
  /// Zero for an axis that is not a subscript.
  kg::SizeAttr strideAlong(Value axis) const;
  /// The axes along which the address moves, from the largest stride in this call to the smallest.
  Axes memoryOrder() const;
  /// The same, with the axes that move a computed subscript by a constant step, as a window's do.
  Axes walkingOrder() const;
  /// The elements that the constant subscripts skip, if that is a constant.
  std::optional<int64_t> constantOffset() const;
  /// Bytes touched in this call.
  int64_t bytes() const { return countOf(memoryOrder()) * type().getElementBytes(); }

  Operation *op;
  Value tensor;
  ValueRange subscripts;
};

/// Whether an argument or temporary may be read and written in any order.
bool isInout(Value root);
/// Whether a load of `root`, in a nest that also stores to it, means the data from before the nest.
/// For any other temporary, such a load means the value that the nest stores.
inline bool holdsEarlierData(Value root) { return !root.getDefiningOp() || isInout(root); }

SmallVector<Access> accessesOf(ArrayRef<Operation *> ops);
SmallVector<Access> accessesOf(kg::NestOp nest);
/// The loads of its nest that `value` is computed from.
SmallVector<Access> loadsBehind(Value value);

/// The access that touches the most bytes; on a tie, a store.
Access largestOf(ArrayRef<Access> accesses);

/// Adjacent flattened axes that an access walks with one stride, as it would a single axis.
struct Run {
  kg::SizeAttr extent, stride;
  /// The number of flat positions in one step along this run.
  kg::SizeAttr inner;
  /// No run lies outside it, so a position along it needs no remainder.
  bool outermost = false;
};

/// The runs of `axes` (outermost first), starting with the innermost. Axes of extent 1 join any
/// run.
SmallVector<Run> runsOf(mlir::MLIRContext *context, ArrayRef<Value> axes,
                        llvm::function_ref<kg::SizeAttr(Value)> strideAlong);
SmallVector<Run> runsOf(const Access &access, ArrayRef<Value> axes);

/// `axes` in the order of `access`'s memory. Those along which it does not move come first.
Axes sortLike(const Access &access, ArrayRef<Value> axes);

/// How many steps along flattened `axes` fit in one aligned access of at most 16 bytes. Elements
/// that constant subscripts interleave count too: pairs of f16 give 4.
int64_t vectorWidth(const Access &access, ArrayRef<Value> axes);

/// Drops the stores to temporaries that nothing reads, and all that only they need.
void eraseUnreadStores(mlir::func::FuncOp function);

} // namespace kgen
