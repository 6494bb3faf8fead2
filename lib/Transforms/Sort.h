// A stable sort of the points of some axes by an integer key, written as statements.
//
// Each point gets a record: its key above its own position, less 2^62. No two are equal, so a
// record's place in sorted order is the number of smaller ones. All are negative, so the 0 that is
// read past the end counts as larger than any.
#pragma once

#include "Statements.h"

namespace kgen {

/// The row-major position of `subscripts` in `shape`.
Number flatten(gradient::NestBuilder &nest, ArrayRef<Value> subscripts,
               ArrayRef<kg::SizeAttr> shape);

class Sort {
public:
  /// Keys and positions are below this. It is also a key, for points that go last.
  static constexpr int64_t Nowhere = int64_t{1} << 30;
  using Allocate = llvm::function_ref<Value(llvm::StringRef, Type, ArrayRef<kg::SizeAttr>)>;

  /// Stores the record of each point of `axes`, which are in the nest of `key`.
  Sort(Number key, ArrayRef<Value> axes, Allocate allocate);

  /// Sorts the records, in nests that `next` makes. There is no need if the keys never fall.
  void run(llvm::function_ref<gradient::NestBuilder()> next, Allocate allocate);

  /// Equal for two places if their keys are.
  Value rankAt(Number place) const;
  /// How many points have a key of at most `key`.
  Number countUpTo(Number key) const;
  /// Maps `axes`, which have the sorted ones' extents, to the point at `place`.
  void mapTo(Number place, ArrayRef<Value> axes, mlir::IRMapping &copies) const;

private:
  Number countBelow(Number record, Number first, int64_t bits) const;

  Value records;
  kg::SizeAttr length;
  int64_t count;
  /// The records are in sorted runs of 2 to this power.
  int64_t sortedBits;
};

} // namespace kgen
