// What is known of a subscript that is computed from axes, as a window's is.
#pragma once

#include "kgen/Analysis/Axes.h"

namespace kgen {

/// The lowest and the highest value of an integer.
using Interval = std::optional<std::pair<int64_t, int64_t>>;
/// For the sizes of this call. Empty unless all on the way is known to fit i32, and so never wraps.
Interval intervalOf(Value value);

/// What one step along `axis` adds to `subscript`; empty unless that is the same constant
/// everywhere.
std::optional<int64_t> stepAlong(Value subscript, Value axis, FreeAxes &free);

/// The divisor, if `value` is `axis // divisor` or a shift that means the same; else 0.
int64_t divisorIn(Value value, Value axis);

/// The flat positions of `axes` fall into runs of this length, in each of which `value` is the
/// same. 0 if it is the same at all of them.
int64_t plateauOf(Value value, ArrayRef<Value> axes, FreeAxes &free);

/// Whether the sizes of this call show that no subscript of `load` is ever out of range.
bool staysInRange(kg::LoadOp load);

/// Whether the sizes of this call show that `subscripts` name every element of `tensor`.
bool reachAll(mlir::ValueRange subscripts, Value tensor, FreeAxes &free);

/// Folds the arithmetic that `op` depends on, which the front end leaves as it was written.
void foldOperandsOf(Operation *op);

} // namespace kgen
