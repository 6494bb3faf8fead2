// Works out from a chain's bounds and masks which keys each row sees.
#pragma once

#include "kgen/Schedule/Problem.h"

namespace kgen {

/// Adds a `tile.keys`, with the scalars that it takes. `keys` are flattened in this order.
void addVisibleKeys(mlir::ImplicitLocOpBuilder &b, Problem &problem, ArrayRef<Value> keys);

} // namespace kgen
