// Turns a bound op into the kg dialect.
#pragma once

#include "kgen/Frontend/Program.h"

#include "mlir/IR/BuiltinOps.h"

namespace kgen {

/// A module with one function: the op with its calls inlined, one nest per statement. Throws
/// CompileError for what only the sizes and types of this call make wrong. For a gradient, the
/// statements are the forward ones, marked for `differentiate`.
mlir::OwningOpRef<mlir::ModuleOp> instantiate(mlir::MLIRContext &context, const Op &op,
                                              const Binding &binding);

} // namespace kgen
