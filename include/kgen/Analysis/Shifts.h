// Finds the maxima that are subtracted only to keep an exponential in range, as a softmax's is.
#pragma once

#include "kgen/Analysis/Axes.h"

namespace kgen {

/// Whether `op` is a maximum of floats, or a guard on one such as `where(top == -inf, 0, top)`.
bool mayBeShift(Operation *op);

/// Whether no store of the nest would change, rounding apart, if any amount were added to `shifts`.
/// They are copies of one value.
bool cancels(ArrayRef<Operation *> shifts, FreeAxes &free);

} // namespace kgen
