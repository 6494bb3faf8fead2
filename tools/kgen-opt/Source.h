// Reads `.kg` text for kgen-opt, binding it to the call that the command line describes.
#pragma once

#include "mlir/IR/BuiltinOps.h"

namespace kgen {

/// Throws what the front end throws, and ValueError for a malformed flag.
mlir::OwningOpRef<mlir::ModuleOp> readSource(mlir::MLIRContext &context, llvm::StringRef text,
                                             const std::string &path);

/// Whether `--vjp` is given.
bool readsGradient();

} // namespace kgen
