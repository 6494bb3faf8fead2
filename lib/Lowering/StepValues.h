// The values that a GEMM's main loop needs beside its tiles, such as scales and zero points.
//
// Each thread loads its own from global memory, and only one for all its elements that share it. If
// they are few, it does so a step ahead, and they cross the loop's back edge in registers.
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
  /// Loads what is expected for a step, or nothing if that would take too many registers.
  Builder::Values load(Index step);
  /// Starts a step, with what `load` has given for it.
  void enter(Index step, ValueRange loaded);
  /// Whether the site is before the end of the sum.
  Value isInside(const Site &where) { return pointOf(where, step).back().live; }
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
  Index step;
  /// What `at` is being asked about.
  Site site;
  Value known;
};

} // namespace kgen
