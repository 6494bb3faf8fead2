// What `kgen-select-mma` does for a chain of GEMMs.
#pragma once

#include "kgen/Dialect/Tile.h"
#include "kgen/Schedule/Chain.h"

namespace kgen {

/// `op` is one of the chain's GEMMs, and those before it have been selected.
mlir::LogicalResult selectInChain(tile::MmaOp op, Problem &problem, const Schedule &schedule);

} // namespace kgen
