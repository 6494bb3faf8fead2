// Finds values that only bounded reductions read, such as attention's scores over a partly filled
// cache. They need not be computed beyond the bound.
#pragma once

#include "kgen/Analysis/Access.h"

namespace kgen {

/// Only the points at which `axis` is below `bound` matter.
struct Need {
  bool operator==(const Need &) const = default;
  Value axis, bound;
};

/// Whether a kernel can tell cheaply, before it computes `value`, which points are below `bound`.
bool canBound(Value bound, Value axis, Value value, FreeAxes &free);

/// The bound beyond which no use of `value` reads it, if they all have the same one.
std::optional<Need> needOf(Value value, FreeAxes &free);

/// The bound that the `kg.needed` values of all these stores have in common, if any.
std::optional<Need> markedNeedOf(ArrayRef<Operation *> stores);

} // namespace kgen
