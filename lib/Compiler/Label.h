// The readable part of a kernel's cache key.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kgen {

/// The op's name, the type, compiled-in sizes and axis order of each tensor, the target and the
/// config, as in "scale-f16.Mx64-f32.64-sm_90-V8_U1_nW4_map".
std::string labelOf(llvm::StringRef op, mlir::func::FuncOp kernel, llvm::StringRef target,
                    llvm::StringRef config);

} // namespace kgen
