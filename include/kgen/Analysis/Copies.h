// Finds the ops that may be copies of one value of the program.
//
// Forwarding evaluates a temporary again for each set of subscripts that it is read with: softmax
// has `x[m, n] * s` under its maximum, and `x[m, j] * s` under its sum. A rewrite that changes
// rounding must treat such copies alike, or the value would not have the same bits at each use.
#pragma once

#include "kgen/Analysis/Axes.h"

namespace kgen {

/// The function's ops that have a result, in sets that differ only in subscripts. The operands of a
/// set's ops are in earlier sets, subscripts aside.
std::vector<SmallVector<Operation *, 2>> copiesIn(mlir::func::FuncOp function);

} // namespace kgen
