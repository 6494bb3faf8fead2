// Lets a GEMM's epilogue start the reductions that the next kernel does on its result.
//
// A norm whose rows do not fit in registers reads its input twice. If a GEMM has just made that
// input, each warp can reduce small blocks of its accumulators, as `kg.pool`s. The norm's first
// pass then reads only those:
//
//   sum, max, min, mean    the same reduction of the blocks' results
//   var                    the mean of their variances, plus the variance of their means
#pragma once

#include "kgen/Schedule/Problem.h"

namespace kgen {

struct EpilogueStatistics {
  /// Empty unless all the major reductions of `reader` can start in the epilogue of `writer`.
  static std::optional<EpilogueStatistics> match(Problem &writer, const Schedule &schedule,
                                                 Problem &reader);
  /// Also moves those reductions to a group of their own, and leaves `reader` elementwise.
  void apply();

  Problem *writer, *reader;
  kg::StoreOp store;
  kg::LoadOp load;
  /// The two sides of the stored matrix, as each nest names them.
  Axes storedRows, storedColumns, rows, columns;
  /// How many of the innermost `rows` and `columns` are reduced.
  size_t sweptRows = 0, sweptColumns = 0;
};

} // namespace kgen
