// The simt dialect. dialects/SimtOps.td describes it.
#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "kgen/SimtDialect.h.inc"
#define GET_TYPEDEF_CLASSES
#include "kgen/SimtTypes.h.inc"
#define GET_OP_CLASSES
#include "kgen/SimtOps.h.inc"

namespace kgen::simt {

constexpr llvm::StringLiteral MultipleKey = "simt.multiple", AlignKey = "simt.align",
                              SharedKey = "simt.shared", MinBlocksKey = "simt.min_blocks",
                              WavesKey = "simt.waves";

} // namespace kgen::simt
