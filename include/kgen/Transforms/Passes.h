// kgen's passes and their pipeline. dialects/Passes.td describes each pass.
#pragma once

#include "kgen/Dialect/Tile.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Pass/PassManager.h"

namespace kgen {

#define GEN_PASS_DECL
#include "kgen/Passes.h.inc"
#define GEN_PASS_REGISTRATION
#include "kgen/Passes.h.inc"

void registerDialects(mlir::DialectRegistry &registry);

/// Whether kgen-choose-schedule would succeed. Changes and reports nothing.
bool canBeScheduled(mlir::ModuleOp module);

/// The scheduling passes that come before `kgen-choose-schedule`.
void addFusionPasses(mlir::OpPassManager &passes);
/// From the front end's IR to groups with schedules: all of planning but `kgen-tile`.
void addSchedulingPasses(mlir::OpPassManager &passes);
/// From the front end's IR to launches of tiled kernels. This runs for every new call shape.
void addPlanningPasses(mlir::OpPassManager &passes);
/// From tiled kernels to IR that can be printed as source. This runs only when the cache misses.
void addLoweringPasses(mlir::OpPassManager &passes);

} // namespace kgen
