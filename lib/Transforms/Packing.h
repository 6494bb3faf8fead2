// Packs the stores of a nest into kernels: the second half of fusion.
#pragma once

#include "kgen/Analysis/Structure.h"

namespace kgen {

/// Stores that will share a nest.
struct Bundle {
  SmallVector<Operation *> stores;
  llvm::SetVector<Operation *> major;
  Family family = Family::Map;
  /// The `kg.scan` of a bundle that is otherwise a map.
  Operation *scan = nullptr;
  /// What the reductions keep; for a map, the domain.
  Axes kept;
  Gemm gemm;
  Chain chain;
  /// Arguments and temporaries, not views.
  llvm::DenseSet<Value> reads, writes;
  /// The iterations of its largest reduction or store.
  int64_t work = 0;
};

/// Independent bundles that will share a launch, of which the first decides the schedule.
using Group = std::vector<Bundle>;

struct Packing {
  std::vector<Group> launches;
  /// Stores that are in no launch: wherever they ran, they could read what has been overwritten.
  SmallVector<Operation *> stranded;
};

/// Puts each store in a launch that takes it, or else in a new one. Requires that the slice of each
/// fits a family.
Packing pack(kg::NestOp nest, FreeAxes &free);

/// The iterations of a reduction in this call.
int64_t workOf(Operation *reduction, FreeAxes &free);

} // namespace kgen
