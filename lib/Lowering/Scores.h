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

  /// Starts the loads that a step's map has for each key, so that they arrive during its first
  /// GEMMs. Each lane takes keys of its own, and the map gets them by shuffles.
  void startLoads(Index step);
  void map(tile::MapOp op, ValueRange accumulators, Index step);
  void rescale(Value accumulators, const TileLayout &spread);
  /// The thread's elements, in the order of its registers.
  SmallVector<Value> convert(tile::ConvertOp op, Value accumulators);
  void finish();
  /// All of a deep chain's epilogue: maps one tile of `accumulators`, and saves the warp's
  /// partials.
  void reduceTile(Value accumulators);
  /// Gives an epilogue the finished reductions of rows.
  void provideRows(Evaluator &evaluator);

private:
  void mapOnce(ValueRange accumulators, ValueRange weights, Index first, bool isWhole);
  /// Takes in the terms of a step, and makes `evaluator` weigh against the new maximum.
  void moveTop(Evaluator &evaluator, ArrayRef<Point> points, ArrayRef<Value> live);
  SmallVector<Value> weighFast(ArrayRef<Value> terms, ArrayRef<Value> tops, double rate);
  void storeRows(Index partial, Value allowed);
  Point pointOf(size_t row);
  size_t rowOf(const TileLayout &spread, int64_t reg) const;
  Value get(Value registers, size_t position);
  void set(Value value, Value registers, size_t position);
  State stateOf(Operation *reduce, size_t row);
  void setState(const State &state, Operation *reduce, size_t row);
  State acrossLanes(const Reducer &reducer, State state);

  Kernel &kernel;
  Builder &b;
  Problem &problem;
  const Chain &chain;
  const GemmTile &tile;
  const TileLayout &layout;
  /// The dimension of the keys.
  const Dim &keys;
  /// The position of the warp in the tile and of the thread, and how far each of the thread's rows
  /// is from there.
  Place corner, own;
  SmallVector<int64_t> rows;
  /// A register for each row: of each field of each reduction, and the factor that repairs the
  /// weighted sums.
  llvm::DenseMap<Operation *, SmallVector<Value, 2>> states;
  Value repair;
  /// The loads that vary with the key and not with the row, and this step's values of each.
  SmallVector<Value> keyLoads;
  llvm::MapVector<Value, SmallVector<Value>> loaded;
  Evaluator shared;
};

} // namespace kgen
