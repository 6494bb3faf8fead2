// The ops that bring an operand's tile from global to shared memory.
#pragma once

#include "SharedTile.h"
#include "TileOrder.h"

namespace kgen {

class Transfers {
public:
  Transfers(Kernel &kernel, Problem &problem, const GemmTile &tile)
      : kernel(kernel), b(kernel.b), tile(tile), free(problem.free),
        evaluator(kernel, problem.free) {}

  /// Before the loop, these load the subscripts that a batch entry or a row takes from a tensor.
  void findEntry(tile::TmaOp op);
  void findRows(tile::CopyOp op);
  /// `stage` counts the steps on from earlier tiles.
  void copy(tile::CopyOp op, Index step, Index stage);
  /// The thread's elements, in the order of its registers.
  SmallVector<Value> fetch(tile::FetchOp op, Index step);
  void put(tile::PutOp op, Index step, ArrayRef<Value> elements);
  void startTma(tile::TmaOp op, Index step, Index stage, Value barrier);
  void clear(tile::ClearOp op, Index step, Index stage);
  /// The bytes that a block receives from it.
  Index bytesOf(tile::TmaOp op);

private:
  SmallVector<Value> boxCoordinatesOf(kg::LoadOp load, GemmDim rows,
                                      const std::array<Index, 5> &origin);
  /// Those of an im2col box, and then its offsets.
  SmallVector<Value> windowCoordinatesOf(kg::LoadOp load, std::array<Index, 5> origin);
  Coordinate inChain(GemmDim dim, Index within, Index step);
  Point pointOf(tile::Side side, const TileLayout &spread, int64_t reg, Index step, bool isWhole);
  /// Among those that load: the block's, or the producer's.
  Index thread() const {
    return kernel.schedule.kind == Kind::Wgmma ? kernel.thread % 128 : kernel.thread;
  }
  Value takesPart(const TileLayout &spread) const {
    return thread() < spread.sizeOf(TileLayout::Thread);
  }

  Kernel &kernel;
  Builder &b;
  const GemmTile &tile;
  FreeAxes &free;
  Evaluator evaluator;
};

} // namespace kgen
