// The values that a GEMM's main loop needs beside its tiles, such as scales and zero points.
//
// Each thread loads its own from global memory, and only one for all its elements that share it. A
// load takes longer than a step. But four lanes have the same rows, so each loads for one of the
// next four steps, and passes that on by a shuffle when the step comes.
#pragma once

#include "SharedTile.h"
#include "TileOrder.h"

namespace kgen {

/// A position in the tile along M, N and K: what depends on the thread, plus a constant.
struct Site {
  std::array<Index, 3> own;
  std::array<int64_t, 3> fixed = {};
};

class StepValues {
public:
  StepValues(Kernel &kernel, Problem &problem, const GemmTile &tile)
      : kernel(kernel), b(kernel.b), free(problem.free), tile(tile), loader(kernel, problem.free) {}

  /// Says before the loop that `value` will be asked for at these sites, with `given` known.
  void expect(Value value, Value given, ArrayRef<Site> sites);
  /// Says that only `finish` of an integer will be asked for, so that the lane which loads for a
  /// step can work that out for all four.
  void finishWith(Value value, std::function<Value(Value)> finish);
  /// Before the loop: starts the first loads, and returns what the loop must carry.
  Builder::Values start(Index first);
  /// Starts a step, and returns what to carry on.
  Builder::Values enter(Index step, ValueRange carried);
  /// Whether the site is before the end of the sum.
  Value isInside(const Site &where) { return pointOf(where, step).back().live; }
  Value finishedAt(const Site &where);
  /// `known` is the value of `given` at the site.
  Value at(Value value, const Site &site, Value given = {}, Value known = {});

private:
  using Key = std::tuple<Value, int64_t, int64_t, int64_t>;

  SmallVector<Value> loadsOf(Value value, Value given);
  /// The first of the sites at which `load` is the same element as at `site`.
  Site coarsen(Value load, Site site);
  static Key keyOf(Value load, const Site &coarse) {
    return {load, coarse.fixed[0], coarse.fixed[1], coarse.fixed[2]};
  }
  /// What is expected in the lane's one of the four steps from `first` on, not yet widened.
  Builder::Values loadFrom(Index first);
  Point pointOf(const Site &site, Index step);

  Kernel &kernel;
  Builder &b;
  FreeAxes &free;
  const GemmTile &tile;
  Evaluator loader;
  std::optional<Evaluator> evaluator;
  llvm::MapVector<Key, Site> expected;
  llvm::DenseMap<Key, Value> held;
  llvm::DenseMap<Value, std::array<int64_t, 3>> grains;
  llvm::DenseSet<Value> prepared;
  /// The value of `finishWith`, and its load if that is all that it depends on.
  Value unfinished, finishedLoad;
  std::function<Value(Value)> finish;
  Index step;
  /// What `at` is being asked about.
  Site site;
  Value known;
};

} // namespace kgen
