// One thread's own part in the sweeps of a reduce nest: its points, its loads and its accumulators.
#pragma once

#include "OnlineSum.h"
#include "kgen/Schedule/Reduce.h"

namespace kgen {

/// For each run of a thread's slab positions that lies in one kept point, each reduction's state.
using Runs = SmallVector<SmallVector<State>>;

/// A thread that keeps 64 narrow elements from its reduction to its store takes 100 registers or
/// more if ptxas has the choice. Packed, they fit in this many, and another block fits beside it.
constexpr int64_t PackedRegisters = 80;

bool holdsMany(Kernel &kernel, Problem &problem);

class Sweeper {
protected:
  Sweeper(Kernel &kernel, Problem &problem, Index block);

  const Dim &dimOf(const Sweep &sweep) const { return layout[1 + (&sweep - sweeps.begin())]; }
  /// Waits for the previous kernel, and starts the loads that can be.
  void start();
  void store(const Sweep &sweep);
  /// The thread's own states.
  Runs accumulate(const Sweep &sweep, ArrayRef<Operation *> ops);

  Kernel &kernel;
  Builder &b;
  Problem &problem;
  Evaluator evaluator;
  Layout layout;
  SmallVector<Sweep> sweeps;
  bool columns;
  int64_t cluster, width, height;
  Index x, y;
  /// False for the threads that only fill the last warp.
  Value active;
  /// Which of the blocks that spread a sweep this is.
  Index split;
  /// The thread's points before any sweep: one, or one for each of its positions in the slab.
  SmallVector<Point> origins;
  Index firstResult;
  Axes slabKept;
  /// The points of the slab's reduced axes.
  int64_t reduced = 1;
  /// For the current sweep: how many of a thread's positions are sure to belong to the same result,
  /// and the reducers.
  int64_t together = 1;
  SmallVector<Reducer> reducers;

private:
  using Step =
      llvm::function_ref<Builder::Values(ArrayRef<Point>, Value first, ValueRange carried)>;

  bool takesOneStep(const Sweep &sweep) const;
  Index startOf(const Sweep &sweep);
  Index limitOf(const Sweep &sweep);
  /// The thread's points in the step that begins at `start`, with the slab's positions innermost.
  /// If `rolled`, only its first vector.
  SmallVector<Point> pointsOf(const Sweep &sweep, Index start, Index limit, bool rolled = false);
  static SmallVector<Value> rootsOf(const Sweep &sweep);
  /// Whether a sweep's points are known at the start, since no bound decides them.
  static bool startsUnaided(const Sweep &sweep);
  /// Whether they can be found at the start, from bounds that need no reduction, and if
  /// `independentOnly` nothing that the previous kernel writes.
  bool canLocate(const Sweep &sweep, bool independentOnly);
  void prefetchToL2();
  /// Starts the loads of later sweeps, where the registers can be spared, so that they are in
  /// flight during the first one's barriers.
  void prefetch(bool independentOnly);
  Builder::Values forEachStep(const Sweep &sweep, ValueRange carried, Step step);
  /// The same points, a vector at a time and loaded anew: slower, but little code and few
  /// registers.
  Builder::Values forEachVector(const Sweep &sweep, ValueRange carried, Step step);
  /// Whether an accumulator that takes `count` points per iteration takes enough for an outlier to
  /// matter.
  bool isMany(const Sweep &sweep, size_t count) const;
  /// How many points an accumulator takes in all.
  Index shareOf(const Sweep &sweep);
  /// Lets this sweep's loop do the work of the next, if all of that is online sums.
  void findOnlineSums(const Sweep &sweep, ArrayRef<Operation *> ops);
  Runs finishOnlineSums(const Sweep &sweep);
  Runs accumulate(const Sweep &sweep, ArrayRef<Operation *> ops, bool isRepair);

  /// Whether narrow elements wait for later sweeps as they were loaded, in fewer registers.
  bool staysPacked = columns && (ReduceShape(problem).isCrowded || holdsMany(kernel, problem));
  /// The sums that one sweep has started for the next, and the thread's states with theirs last.
  SmallVector<OnlineSum> online;
  Runs pending;
};

} // namespace kgen
