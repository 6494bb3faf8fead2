// Schedules for the nests of the reduce family.
//
// In `rows`, TX threads sweep each kept point together, and a block has TY such teams. It suits
// data that is contiguous along reduced axes.
//
// In `columns`, a block has a *slab* of TX vectors along contiguous kept axes, with any short
// reduced axes inside those, and TY threads sweep the remaining axes.
//
// Either can spread a long sweep over several blocks. CL blocks form a cluster, and exchange their
// partials through shared memory. SP blocks write theirs to a workspace, and a second launch goes
// on from there. A sweep that needs no loop keeps its data in registers for the next sweep.
#pragma once

#include "kgen/Analysis/Needed.h"
#include "kgen/Schedule/Problem.h"

namespace kgen {

/// How the accesses of a reduce nest lie in memory.
struct ReduceShape {
  explicit ReduceShape(Problem &problem);

  /// Whether a sweep is worth spreading over blocks. Each block repeats the short ones.
  bool isLong(const Sweep &sweep) const;
  bool hasLongStores() const;
  /// The points that a sweep covers for each kept point.
  int64_t lengthOf(const Sweep &sweep) const;
  /// The axes of a sweep that are not in the slab.
  Axes sweptAxes(const Sweep &sweep, Kind kind) const;

  /// How many steps along `axes` a thread takes with one access, at most `limit`.
  int64_t widthOf(const Access &access, ArrayRef<Value> axes, int64_t limit) const;

  SmallVector<Sweep> sweeps;
  /// The order of a sum must not depend on the number of rows, or on their stride, which is
  /// arbitrary if there is one row. So the rows count as outermost in memory, wherever they lie.
  bool isInvariant;
  /// The slab runs along batch-invariant rows, so `columns` is used only if it is asked for.
  bool slabHasRows = false;
  /// The points of the stacked axes.
  int64_t stacked;
  /// The largest access of each sweep, and that of the whole nest.
  SmallVector<std::optional<Access>> leaders;
  Access dominant{};
  /// The axes of the nest's largest access, from the outermost.
  Axes order;
  /// The kept and the reduced axes of the slab. The first is empty if `columns` cannot be used.
  Axes slabKept, slabReduced;
  /// The points of the longest sweep.
  int64_t longest = 0;
  /// The nest reads several large tensors of narrow elements. If `columns` holds them from one
  /// sweep to the next, it keeps them packed and computes again all that is not costly.
  bool isCrowded = false;

  /// The axes along which an access moves, from the outermost.
  Axes orderOf(const Access &access) const;

private:
  Access leaderOf(ArrayRef<Access> accesses) const;
  void findSlab(Problem &problem, Axes axes);

  Axes rows;
};

void offerReduce(Problem &problem, const Settings &settings, const Schedule &given,
                 Contest &contest);

/// A parallel dimension, a swept one for each sweep, and for `columns` the slab.
Layout reduceLayout(Problem &problem, const Schedule &schedule);

/// Under `rows`, the bound beyond which a nest's results are not needed, if there is one.
std::optional<Need> skippedBy(Problem &problem, const Schedule &schedule);
/// Whether the kernel is persistent: a fixed number of blocks loop over the needed points, so that
/// a large extent costs nothing. That requires one bound for the whole kernel, and no cluster.
bool takesTurns(Problem &problem, const Schedule &schedule);

/// The reductions that `schedule` splits between launches.
SmallVector<kg::ReduceOp> splitReductionsOf(Problem &problem, const Schedule &schedule);

} // namespace kgen
