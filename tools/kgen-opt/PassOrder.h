// The order in which passes may run.
#pragma once

#include "mlir/Pass/PassInstrumentation.h"

#include <memory>

namespace kgen {

/// Stops a pass whose input is not at the stage that the pass is for.
std::unique_ptr<mlir::PassInstrumentation> createPassGuard();

} // namespace kgen
