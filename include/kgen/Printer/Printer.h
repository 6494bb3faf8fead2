// Prints a kernel that has been distributed to threads as CUDA or HIP.
#pragma once

#include "kgen/Target/Launch.h"
#include "kgen/Target/Target.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kgen {

/// The body is the same language for every back end, and holds no name from the user's program. An
/// op that has no spelling is a located error.
mlir::FailureOr<KernelSource> printKernel(mlir::func::FuncOp kernel, const Target &target);

} // namespace kgen
