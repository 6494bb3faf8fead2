// Lowers `tile.store`: turns a thread's accumulators into the nest's stores.
#pragma once

#include "SharedTile.h"
#include "TileOrder.h"

namespace kgen {

class Epilogue {
public:
  /// `registers` holds the op's accumulators.
  Epilogue(Kernel &kernel, Problem &problem, const GemmTile &tile, tile::StoreOp op,
           Value registers, Index warp);

  /// Before the main loop: starts the first loads, if they fit beside that many live accumulators.
  void prefetch(int64_t accumulators);
  void run();
  Evaluator &getEvaluator() { return evaluator; }

private:
  /// The registers of the first sum in some columns of a warp's 16 rows. The work goes a chunk at a
  /// time, which bounds the registers that its loads take.
  using Chunk = SmallVector<int64_t>;
  /// Stores that go through one tensor map, in the order in which their columns interleave.
  struct Staged {
    Value map, buffer;
    SmallVector<Access, 2> stores;
  };

  Shift shiftOf(int64_t reg) const { return layout.positionOf(TileLayout::Register, reg); }
  Point pointOf(int64_t reg);
  int64_t registersToLoad(const Chunk &chunk);
  void startLoads(const Chunk &chunk);
  Value mayStore();
  /// For the blocks that start in this register.
  void storePools(int64_t reg);
  void storeDirectly(const Chunk &chunk);
  void storeWidely(const Chunk &chunk);
  void storeBox(const Staged &box, ArrayRef<int64_t> registers);

  Kernel &kernel;
  Builder &b;
  const GemmTile &tile;
  FreeAxes &free;
  Evaluator evaluator;
  const TileLayout &layout;
  Index warp, lane;
  /// The position of the warp in the tile, and of the lane in the warp.
  Place corner, own;
  /// What the columns lie along.
  GemmDim across = NDim;
  SmallVector<Value> loads;
  SmallVector<Operation *> direct, pooled;
  SmallVector<Staged, 1> staged;
  SmallVector<Chunk, 0> chunks;
  /// The register for each (row offset, column offset) that has been asked about.
  llvm::DenseMap<std::pair<int64_t, int64_t>, int64_t> positions;
  /// Whether the stores that TMA cannot do have 16-bit elements, in aligned runs of eight.
  bool widens = false;
  bool looksAhead = false;
  int64_t boxesStored = 0;
};

} // namespace kgen
