// How long a reduce schedule takes.
//
// The terms are physical: bytes over bandwidth, instructions over issue rate, and the latency of a
// block times its waves. Their weights are in Costs.def.
#pragma once

#include "kgen/Schedule/Reduce.h"

namespace kgen {

/// What a launch has to do, whatever its schedule.
struct ReduceWork {
  ReduceWork(Problem &problem, const ReduceShape &shape);

  /// The two launches of a split: the first reduces, and the last merges `count` partials and
  /// stores.
  ReduceWork firstHalf() const;
  ReduceWork secondHalf(int64_t count) const;

  /// The count of `axes` that the schedule is chosen for.
  int64_t nominal(ArrayRef<Value> axes, bool areKept = true) const;

  int64_t kept = 0, length = 0, elementBytes;
  /// The elements of a slab's row, its kept points, and the elements of each.
  int64_t slab = 0, columns = 0, inner;
  /// The largest tensors that it reads, and the smaller ones that change along a sweep too.
  int64_t loads = 0, sideLoads = 0;
  /// The widest element of those that change along a sweep.
  int64_t widestBytes = 1;
  double read = 0, written = 0;
  /// Its long sweeps, and their instructions per element.
  int reduceSweeps = 0, storeSweeps = 0, reduceOps = 0, storeOps = 0;
  bool hasShortSweep = false, isStacked = false, isCrowded = false;
  /// A sweep or the slab has a dynamic length. Counts are then rounded, so that few kernels serve
  /// all.
  bool isRagged = false;
  /// Its reductions compute something costly for each element.
  bool hasCostly = false;
  int64_t partials = 0;
  /// The states of all its reductions, and how many those are.
  int64_t stateBytes = 0, reductions = 0;
};

/// At most what the tables through which threads exchange their states can take.
int64_t sharedBytesOf(const ReduceWork &work, const Schedule &schedule);

/// Microseconds for `blocks` blocks, each of whose threads sweeps `depth` vectors.
double reduceCost(const ReduceWork &work, const Schedule &schedule, int64_t blocks, int64_t depth,
                  const Settings &settings);

} // namespace kgen
