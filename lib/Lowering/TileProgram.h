// Lowers a `tile.program` op by op, for one output tile.
#pragma once

#include "Ring.h"
#include "TileOrder.h"

namespace kgen {

using Rings = llvm::DenseMap<Value, Ring *>;

/// Where a block of a persistent kernel stands: the steps and the tiles that it has behind it.
struct Progress {
  Rings *rings = nullptr;
  Index steps, tiles;
};

void lowerProgram(Kernel &kernel, Problem &problem, tile::ProgramOp program, const GemmTile &tile,
                  Index warp, Progress progress);

} // namespace kgen
