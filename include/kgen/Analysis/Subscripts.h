// What is known of a subscript that is computed from axes, as a window's is.
#pragma once

#include "kgen/Analysis/Axes.h"

namespace kgen {

/// What one step along `axis` adds to `subscript`; empty unless that is the same constant
/// everywhere.
std::optional<int64_t> stepAlong(Value subscript, Value axis, FreeAxes &free);

/// Whether the sizes of this call show that no subscript of `load` is ever out of range.
bool staysInRange(kg::LoadOp load);

} // namespace kgen
