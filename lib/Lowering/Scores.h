// The ops between a chain's first GEMMs and its second ones.
//
// A lane has some columns of a few rows. For each of those rows it keeps its own part of every
// reduction, and the lanes of a row combine their parts once, after the loop. Only the running
// maximum is exchanged in each step, since all the weights of a row must be relative to one value.
#pragma once

#include "SharedTile.h"
#include "TileOrder.h"

namespace kgen {

class Scores {
public:
  /// `layout` is that of the scores' accumulators.
  Scores(Kernel &kernel, Problem &problem, const GemmTile &tile, const TileLayout &layout,
         Index warp);

  void map(tile::MapOp op, ValueRange accumulators, Index step);
  void rescale(Value accumulators, const TileLayout &spread);
  /// The thread's elements, in the order of its registers.
  SmallVector<Value> convert(tile::ConvertOp op, Value accumulators);
  void clear(tile::ClearOp op, Index step, Index stage);
  void finish();
  /// Gives an epilogue the finished reductions of rows.
  void provideRows(Evaluator &evaluator);

private:
  void mapOnce(tile::MapOp op, ValueRange accumulators, Index first, bool isWhole);
  /// Takes in the terms of a step, and makes `evaluator` weigh against the new maximum.
  void moveTop(Evaluator &evaluator, ArrayRef<Point> points, ArrayRef<Value> live);
  Point pointOf(size_t row);
  size_t rowOf(const TileLayout &spread, int64_t reg) const;
  Value get(Value registers, size_t position);
  void set(Value value, Value registers, size_t position);
  Value identityOf(kg::Reduction kind);
  Value join(kg::Reduction kind, Value x, Value y);
  Value acrossLanes(kg::Reduction kind, Value value);

  Kernel &kernel;
  Builder &b;
  Problem &problem;
  const Chain &chain;
  const GemmTile &tile;
  const TileLayout &layout;
  /// The thread's first position in the tile, and how far each of its rows is from there.
  Place own;
  SmallVector<int64_t> rows;
  /// A register for each row: of each reduction, and the factor that repairs the weighted sums.
  llvm::DenseMap<Operation *, Value> states;
  Value repair;
};

} // namespace kgen
