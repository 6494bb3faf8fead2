// Adds up the gradients that the loads of a tensor send back to it.
//
// Temporaries are written once, so each load's term gets a temporary of its own, and whoever needs
// the total adds them. Forwarding then removes those temporaries. Only a tensor that is read
// through views which overlap, or which leave a gap, has its total accumulated in memory.
#pragma once

#include "ChainRule.h"
#include "Views.h"

namespace kgen::gradient {

/// What a subscript is: a constant, or empty for the whole axis.
using Place = std::optional<int64_t>;

struct Term {
  /// Has an axis for each place that is not a constant.
  Value temporary;
  SmallVector<Place> places;
  Guard guard = Guard::None;
};

class Terms {
public:
  explicit Terms(Views &views) : views(views) {}

  /// Notes a view, whose gradient is zero until something is added.
  void declare(Value view) { byRoot[kg::rootOf(view)][view]; }
  /// Stores `gradient`, which is that of a load of `view` at `subscripts`.
  void add(NestBuilder &nest, Value view, ValueRange subscripts, Gradient gradient);

  /// All that was added to the elements that a store to `view` at `places` writes. Terms that came
  /// through other views are first brought together, by new nests.
  SmallVector<Term> collect(Value view, ArrayRef<Place> places);
  /// Writes the sum of `terms` to `target` at `places`, in a new nest. Returns whether that took
  /// one store for each constant along some axis.
  bool write(ArrayRef<Term> terms, Value target, ArrayRef<Place> places, Value plus = {});
  /// Writes every element of an argument, from the terms of its views.
  void finish(Value argument);

private:
  using ByView = llvm::MapVector<Value, SmallVector<Term>>;

  bool isPartition(const ByView &parts, Value root) const;
  /// A new f32 tensor with the layout of `root`, which holds the sum of `parts`.
  Value accumulate(const ByView &parts, Value root);

  Views &views;
  llvm::DenseMap<Value, ByView> byRoot;
};

/// The guard of the sum of `terms`, at the elements of `view` that `places` name.
Guard guardOf(ArrayRef<Term> terms, Value view, ArrayRef<Place> places);

SmallVector<Place> placesOf(ValueRange subscripts);

} // namespace kgen::gradient
