// Finds the results that may overwrite an input.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kgen {

/// The slots (result, parameter) for which a function of launches gives the same answer if both are
/// the very same view of memory.
std::vector<std::pair<int, int>> findInPlacePairs(mlir::func::FuncOp host);

} // namespace kgen
