// The derivative of each op, within one statement.
#pragma once

#include "kgen/Gradient/NestBuilder.h"

#include "kgen/Gradient/Gradient.h"

#include "llvm/ADT/SparseBitVector.h"

namespace kgen::gradient {

/// A set of GEMMs, by number.
using Gemms = llvm::SparseBitVector<>;
/// The floats and tensors that depend on an input whose gradient is wanted, each with the GEMMs on
/// the way from there.
using Active = llvm::DenseMap<Value, Gemms>;

/// The terms of a GEMM: two operands, times a constant.
struct GemmProduct {
  std::array<Value, 2> operands;
  double scale = 1;
};

/// The product that `value` sums, if that makes it a GEMM.
std::optional<GemmProduct> gemmProductOf(Value value, FreeAxes &free);

/// If `value` is a GEMM of narrow operands, the 16-bit type that holds both; otherwise null.
Type operandTypeOf(Value value, FreeAxes &free);

/// Why a gradient may be exactly 0 where the forward values behind it are NaN or infinite.
enum class Guard : uint8_t {
  None,
  /// A choice that looks at the result of each GEMM behind it, as `relu` does.
  Choice,
  /// A bound, a subscript, or any other condition. It may hide anything.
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
                                                            const Active &active,
                                                            GemmPrecision precision);

} // namespace kgen::gradient
