// Hands the target and the options to the passes.
#pragma once

#include "kgen/Compiler/Compiler.h"

#include "mlir/IR/BuiltinOps.h"

namespace kgen {

/// Records them as attributes of `module`.
void applyOptions(mlir::ModuleOp module, const Target &target, const CompileOptions &options);

} // namespace kgen
