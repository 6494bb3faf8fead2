// Reverse-mode differentiation of the front end's IR.
//
// For a gradient, the front end emits the forward statements with their results as temporaries, and
// marks what lies beside them. Layouts differ from tensor to tensor, so a mark is a whole view:
// `{argument = 3, offset = [...], type = !kg.tensor<...>}` has the axes of the marked access, over
// the memory of that argument.
#pragma once

#include "kgen/Dialect/Kg.h"

namespace kgen {

/// On a store to a result: where its gradient is read. On a load of an input: where its gradient is
/// written. On an argument, unit: it is a dense gradient that has yet to be written.
constexpr llvm::StringLiteral GradientKey = "kg.gradient";
/// On a store to a result: where the forward call left it.
constexpr llvm::StringLiteral SavedKey = "kg.saved";
/// On a sum, unit: the chain rule made it, so no text prescribes the order of its factors.
constexpr llvm::StringLiteral DerivedKey = "kg.derived";
/// On a value, unit: no result depends on it but for rounding, so its gradient is 0.
constexpr llvm::StringLiteral CancelsKey = "kg.cancels";

/// Whether a gradient that enters a GEMM with 16-bit operands is rounded to their type.
enum class GemmPrecision : uint8_t { Rounded, Exact };

/// Adds the statements that write the marked gradients, and drops those that they do not need. A
/// function with no such argument is left alone.
void differentiate(mlir::func::FuncOp function, GemmPrecision precision);

} // namespace kgen
