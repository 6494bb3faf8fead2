// How large and how small the values of a nest can be, whatever the data.
#pragma once

#include "kgen/Analysis/Axes.h"

namespace kgen {

/// Bounds on the magnitude of a value where it is finite and not 0, as powers of two.
struct Range {
  static Range of(Type storage);
  /// The bounds on the exact product, which may lie outside f32.
  Range operator*(const Range &other) const;
  /// Whether f32 holds every such value with all its bits.
  bool isNormal() const { return least >= -126 && most <= 127; }

  double least, most;
  /// 1 if the value is never negative, -1 if it is never positive, and otherwise 0.
  int sign = 0;
};

/// Remembers its answers, so an op must not change its value after it has been asked about.
class Ranges {
public:
  Range of(Value value);
  /// Whether an `arith.addf` or `arith.subf` may lose leading bits.
  bool mayCancel(Operation *sum);
  /// The bounds on a sum over `axes` of terms within `range`.
  static Range sumOf(Range range, ArrayRef<Value> axes);

private:
  Range derive(Operation *op);

  llvm::DenseMap<Value, Range> known;
};

/// NaN unless `value` is made of constants in the ways that scales are.
double foldedValueOf(Value value);
/// If `op` scales an operand by a moderate, positive constant: that operand, and the scale.
std::optional<std::pair<unsigned, double>> scalingIn(Operation *op);

/// The special cases that the data of a `mean` or `var` may hold. Handling each costs a few
/// instructions.
struct Hazards {
  /// Bounds may leave out elements that come before others.
  bool gaps = false;
  /// Sums of deviations, or of their squares, may leave f32.
  bool overflow = false;
  /// The spread may lie in the last bits of f32. A variance's state then has a fourth field: the
  /// residue that rounding its mean has left.
  bool residue = false;
};
bool needsResidue(kg::ReduceOp reduce);
Hazards hazardsOf(kg::ReduceOp reduce, Ranges &ranges);

/// Whether a tensor of type `to` holds every value that `value` can have.
bool isExactIn(Value value, Type to, Ranges &ranges);

} // namespace kgen
