// How each back end spells the types and the one-instruction wrappers that kernel bodies use.
#pragma once

#include "kgen/Target/MatrixInstruction.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kgen {

/// The C++ name of a type other than `index`.
std::string spell(mlir::Type type);

/// The template name and arguments that call a `simt.mma` or `simt.wgmma`'s instruction.
std::string spellMma(mlir::Operation *op);

/// The fixed wrappers of the target, then those of the instructions that `kernel` uses whose number
/// of operands depends on their shape.
std::string preludeFor(mlir::func::FuncOp kernel, const Target &target);

} // namespace kgen
