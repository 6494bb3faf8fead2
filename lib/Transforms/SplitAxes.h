// Gives the digits of a sum's axis axes of their own, so that `w[n, k // 8]` is a plain load.
#pragma once

#include "kgen/Analysis/Axes.h"

namespace kgen {

/// Replaces `sum` if that makes it a GEMM with no computed subscript along its axes. Returns the
/// sum that stands in its place. If the split copy is no GEMM, `respell` may first rewrite its
/// term.
kg::ReduceOp splitDividedAxes(kg::ReduceOp sum, llvm::function_ref<void(kg::ReduceOp)> respell);

} // namespace kgen
