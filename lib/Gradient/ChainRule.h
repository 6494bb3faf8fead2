// The derivative of each op, within one statement.
#pragma once

#include "NestBuilder.h"

#include "kgen/Gradient/Gradient.h"

namespace kgen::gradient {

/// If `value` is a GEMM of two 16-bit operands, their type; otherwise null.
Type operandTypeOf(Value value, FreeAxes &free);

/// Why a gradient may be exactly 0 where the forward values behind it are NaN or infinite.
enum class Guard : uint8_t {
  None,
  /// A choice that looks at those values, as `relu` does.
  Choice,
  /// A bound, a gather, or a condition on other data, which may hide anything.
  Mask,
};

/// The guard of a sum of two gradients. An element that one of them always uses is never hidden.
inline Guard joinGuards(Guard a, Guard b) {
  return std::min(a, b) == Guard::None ? Guard::None : std::max(a, b);
}

struct Gradient {
  Value value;
  Guard guard = Guard::None;
};

/// Appends to the nest the gradient of each load that `result` depends on through `active` values,
/// given the gradient `seed` at each point of `domain`. Each varies only along the axes of its
/// load.
SmallVector<std::pair<kg::LoadOp, Gradient>> applyChainRule(NestBuilder &nest, Value result,
                                                            Gradient seed, ArrayRef<Value> domain,
                                                            const llvm::DenseSet<Value> &active,
                                                            GemmPrecision precision);

} // namespace kgen::gradient
