// A store that `sums`, and what the ways to lower it share.
#pragma once

#include "kgen/Gradient/NestBuilder.h"

namespace kgen {

struct Scatter {
  explicit Scatter(kg::StoreOp store);

  /// Appends to the store's own nest, just before the store.
  gradient::NestBuilder here() const;
  /// A new nest, after the store's and those that this has already made.
  gradient::NestBuilder next();
  /// A dense temporary, named after the store's.
  Value allocate(llvm::StringRef suffix, Type element, ArrayRef<kg::SizeAttr> shape) const;
  /// Stores the terms in a temporary with these axes.
  Value saveTerms(ArrayRef<Value> axes) const;

  mutable kg::StoreOp store;
  kg::NestOp last;
  /// The axes of the terms; those that are subscripts; and the others, which are summed.
  Axes domain, kept, summed;
  /// The places of the subscripts that are computed.
  SmallVector<size_t> computed;
};

/// Whether the keys that `sumInSortedOrder` makes can hold this scatter's positions.
bool isSortable(const Scatter &scatter);
/// Adds statements that do the scatter's work in time about linear in its terms.
void sumInSortedOrder(const Scatter &scatter);

} // namespace kgen
