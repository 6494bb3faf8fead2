// The derivative of each op, within one statement.
#pragma once

#include "NestBuilder.h"

#include "kgen/Gradient/Gradient.h"

namespace kgen::gradient {

/// If `value` is a matrix product of two 16-bit factors, their type; otherwise null.
Type operandTypeOf(Value value, FreeAxes &free);

/// Appends to the nest the gradient of each load that `result` depends on through `active` values,
/// given the gradient `seed` at each point of `domain`. Each varies only along the axes of its
/// load.
SmallVector<std::pair<kg::LoadOp, Value>> applyChainRule(NestBuilder &nest, Value result,
                                                         Value seed, ArrayRef<Value> domain,
                                                         const llvm::DenseSet<Value> &active,
                                                         GemmPrecision precision);

} // namespace kgen::gradient
