// The kernel that is being distributed to threads, and the entry point of each family.
#pragma once

#include "kgen/Dialect/Tile.h"
#include "kgen/Lowering/Builder.h"
#include "kgen/Schedule/Problem.h"

namespace kgen {

struct Kernel {
  /// The thread's program goes into `lowered`, whose arguments stand for those of `tiled`.
  Kernel(mlir::func::FuncOp tiled, mlir::func::FuncOp lowered, const Schedule &schedule);

  /// The pointer, scalar or tensor map that an argument of the tiled function has become.
  Value argument(Value tiledArgument) {
    return lowered.getArgument(mlir::cast<mlir::BlockArgument>(tiledArgument).getArgNumber());
  }
  Index size(kg::SizeAttr size);
  Index extent(ArrayRef<Value> axes) { return size(extentOf(b.getContext(), axes)); }
  Index blocksAlong(const Dim &dim) {
    return dim.blocks ? b.index(dim.blocks) : divideCeil(extent(dim.axes), dim.tile());
  }

  /// Whether a tensor may be read before `waitForPredecessor`.
  bool isIndependent(Value tensor);
  /// Waits for the previous kernel. Must come before any store to global memory, and any load of a
  /// tensor that is not `kg.independent`. The blocks that programmatic dependent launch may start
  /// early run `meanwhile` first, unless that kernel is known to have just touched this one's
  /// inputs.
  void waitForPredecessor(llvm::function_ref<void()> meanwhile = nullptr);

  mlir::func::FuncOp tiled, lowered;
  Builder b;
  Settings settings;
  Schedule schedule;
  int64_t threads, lanes;
  bool overlaps;
  Index thread;

private:
  /// Whether this kernel is memory-bound, and knows nothing of what the previous kernel writes.
  bool leads();
  /// Whether the next kernel may start only after this one's wait.
  bool releasesLate();
};

/// A nest's part of the grid: how many blocks, and what block number `i` of those does.
struct Section {
  Index blocks;
  std::function<void(Index)> emit;
};

Section lowerMap(Kernel &kernel, Problem &problem);
Section lowerPlain(Kernel &kernel, Problem &problem);
Section lowerReduce(Kernel &kernel, Problem &problem);
Section lowerScan(Kernel &kernel, Problem &problem);
Section lowerGemm(Kernel &kernel, Problem &problem);
/// A persistent kernel: each block loops over tiles, through all the nests.
void lowerPersistent(Kernel &kernel, const Problems &problems);

} // namespace kgen
