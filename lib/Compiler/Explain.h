// Describes a plan to its user.
#pragma once

#include "kgen/Frontend/Program.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kgen {

/// Both take the function of `op` when its groups have their schedules, but are not yet kernels.
std::string explain(const Op &op, mlir::func::FuncOp function);
/// Empty unless the plan is several times slower than it need be.
std::string warningFor(const Op &op, mlir::func::FuncOp function);

} // namespace kgen
