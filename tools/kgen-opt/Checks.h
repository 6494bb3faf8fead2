// What the passes take for granted. The JIT builds only IR that has it, and so does not check.
#pragma once

#include "kgen/Dialect/Kg.h"

#include "mlir/Pass/PassInstrumentation.h"

namespace kgen {

/// Checks what the verifiers of single ops cannot see: that ops are where they belong, symbols are
/// declared, and schedules and tiles suit their nests.
mlir::LogicalResult checkModule(mlir::ModuleOp module);

/// The part of that for one group, whose nests are sound.
mlir::LogicalResult checkSchedule(kg::GroupOp group);

/// Stops a pass whose input fails those checks, or is not at the stage that the pass is for.
std::unique_ptr<mlir::PassInstrumentation> createPassGuard();

} // namespace kgen
