// Loads what the forward call saved, in place of computing it again.
#pragma once

#include "Views.h"

namespace kgen::gradient {

/// Replaces each value that is computed just as one that a store marked `kg.saved` writes, whatever
/// its statement and the names of its axes.
void loadSavedValues(mlir::func::FuncOp function, Views &views);

} // namespace kgen::gradient
