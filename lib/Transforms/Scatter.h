// A store that `sums`, and what the ways to lower it share.
#pragma once

#include "kgen/Gradient/NestBuilder.h"

namespace kgen {

struct Scatter {
  explicit Scatter(kg::StoreOp store);

  /// A new nest, after the store's and those that this has already made.
  gradient::NestBuilder next();
  /// A dense temporary, named after the store's.
  Value allocate(llvm::StringRef suffix, Type element, ArrayRef<kg::SizeAttr> shape) const;
  /// Stores a value of the store's nest in a temporary with these axes.
  Value save(Value value, ArrayRef<Value> axes) const;

  mutable kg::StoreOp store;
  kg::NestOp last;
  /// The axes of the terms; those that are subscripts; and the others, which are summed.
  Axes domain, kept, summed;
  /// The places of the subscripts that are computed.
  SmallVector<size_t> computed;
};

/// A subscript that is `(step * axis + rest) // divisor`, where no other depends on `axis`.
struct Window {
  Value axis, numerator;
  int64_t step, divisor;
};

/// Whether `subscript` names the element at `row`, which is an axis.
Value isAt(gradient::NestBuilder &nest, Value row, Value subscript);

/// Adds a statement in which each element works out which terms go to it. `windows` has an entry
/// for each computed subscript; those that are none are compared with the element's position.
void invertWindows(Scatter &scatter, ArrayRef<std::optional<Window>> windows);

/// The scatter's value, if it is an outer product for each record, as an expert's gradient is.
Operation *outerProductOf(const Scatter &scatter);
/// Whether the keys that `sumInSortedOrder` makes can hold this scatter's positions.
bool isSortable(const Scatter &scatter);
/// Adds statements that do the scatter's work in time about linear in its terms.
void sumInSortedOrder(const Scatter &scatter);

} // namespace kgen
