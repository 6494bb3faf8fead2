// Which output tile of a GEMM a block computes.
#pragma once

#include "kgen/Lowering/Evaluator.h"
#include "kgen/Schedule/Gemm.h"

namespace kgen {

/// One block's piece of a GEMM.
struct GemmTile {
  /// The coordinate at `within` the tile, masked unless the tiles fill that dimension exactly.
  Coordinate along(Kernel &kernel, GemmDim dim, Index within) const;
  /// Along K. A chain's steps run backwards.
  Index firstTermOf(Index step) const;
  bool isChain() const { return layout.size() > DDim; }

  /// A `tile.keys`, for all the tile's rows together, or the range of a GEMM's terms.
  struct Keys {
    Index from, below, wholeFrom, wholeBelow;
    bool mayPassEnd = true, areAllWhole = false, hasStart = false;
  };

  Layout layout;
  /// The first flat position along each `GemmDim`.
  std::array<Index, 5> origin;
  /// Splits take the steps along K in turn, so that together they read memory in long runs.
  Index split, steps;
  Keys keys;
  bool isRanged = false;
};

/// Tiles times splits; a cluster's tiles count as one.
Index tileCount(Kernel &kernel, const Layout &layout);

/// The same for a GEMM, less those that are not needed. This may load, as `locateTile` may.
Index tileCount(Kernel &kernel, Problem &problem);

/// Tiles run down a band of GM rows before they move along N, so that those in progress share their
/// operands in L2. `rank` is the block's place in its cluster. There is always at least one step.
/// If batch entries gather an operand, their neighbours may share it, so bands run through the
/// batch.
GemmTile locateTile(Kernel &kernel, Problem &problem, Index number, Index rank);

/// The same for a chain. Tiles run through GM batch entries before they move along M, and those
/// that see the most keys go first. It may load bounds, and all lanes of a warp must call it.
GemmTile locateChainTile(Kernel &kernel, Problem &problem, Index number);
/// How many keys the tiles along M see. Under a causal mask, that grows or shrinks steadily.
enum class Work : uint8_t { Equal, Sloped, Irregular };
Work workOfTiles(Problem &problem);

/// Blocks are dealt to the dies in turn. This gives each die runs of neighbouring tiles instead,
/// which share their operands in that die's L2.
Index gatherOnDies(Kernel &kernel, Index block, Index count);

} // namespace kgen
