// What the two kinds of product kernel share: the order of tiles, and the epilogue.
#pragma once

#include "kgen/Lowering/Evaluator.h"
#include "kgen/Schedule/Gemm.h"

namespace kgen {

/// One block's piece of a product.
struct GemmTile {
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

Index placeOf(ArrayRef<Digit> digits, Index lane, int64_t reg);

/// Turns a thread's sums into stores.
class Epilogue {
public:
  /// One (m, n) that the thread holds.
  struct Element {
    /// Within the tile.
    Index row, column;
    /// Its accumulator for the first sum.
    int64_t position;
  };

  /// The accumulators of one sum are `stride` from those of the next.
  Epilogue(Kernel &kernel, Problem &problem, const Layout &layout, const GemmTile &tile,
           Value accumulators, int64_t stride);

  /// Starts the loads that the stores will need.
  void prefetch(ArrayRef<Element> elements);
  /// The registers that those take.
  int64_t prefetchRegisters(ArrayRef<Element> elements);
  /// What a `kg.store` writes, in its tensor's type.
  Value valueOf(Operation *store, const Element &element);
  /// Writes to global memory. `stores` are `kg.store`s or `kg.partial`s.
  void store(ArrayRef<Operation *> stores, ArrayRef<Element> elements, Value allowed);

private:
  Point pointOf(const Element &element);

  Kernel &kernel;
  const Layout &layout;
  const GemmTile &tile;
  FreeAxes &free;
  Evaluator evaluator;
  SmallVector<Value> loads;
  /// The accumulator for each (row offset, column offset) that has been asked about.
  llvm::DenseMap<std::pair<int64_t, int64_t>, int64_t> positions;
};

} // namespace kgen
