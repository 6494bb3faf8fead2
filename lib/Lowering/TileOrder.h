// Which output tile of a GEMM a block computes.
#pragma once

#include "kgen/Lowering/Evaluator.h"
#include "kgen/Schedule/Gemm.h"

namespace kgen {

/// One block's piece of a GEMM.
struct GemmTile {
  /// The coordinate at `within` the tile, masked unless the tiles fill that dimension exactly.
  Coordinate along(Kernel &kernel, GemmDim dim, Index within) const;

  Layout layout;
  /// The first flat position along each `GemmDim`.
  std::array<Index, 4> origin;
  /// Splits take the steps along K in turn, so that together they read memory in long runs.
  Index split, steps;
};

/// Tiles times splits; a cluster's tiles count as one.
Index tileCount(Kernel &kernel, const Layout &layout);

/// Tiles run down a band of GM rows before they move along N, so that those in progress share their
/// operands in L2. `rank` is the block's place in its cluster. There is always at least one step.
GemmTile locateTile(Kernel &kernel, const Layout &layout, Index number, Index rank);

/// Blocks are dealt to the dies in turn. This gives each die runs of neighbouring tiles instead,
/// which share their operands in that die's L2.
Index gatherOnDies(Kernel &kernel, Index block, Index count);

} // namespace kgen
