// Finds what makes a scheduled kernel slow, and says what to change.
#pragma once

#include "kgen/Schedule/Problem.h"

namespace kgen {

struct Advice {
  std::string text;
  /// It costs several times the kernel's proper time, and that time is not small.
  bool isSevere = false;
};

/// For one nest of a group, which runs under a schedule of `kind`.
SmallVector<Advice> adviceFor(Problem &problem, Kind kind, const Settings &settings);

/// For an op whose temporaries dwarf its arguments.
std::optional<Advice> adviceOnScratch(mlir::func::FuncOp function);

/// The bytes from a temporary's first element to its end, in this call.
int64_t bytesOf(kg::AllocOp temporary);
/// Such as "1.5 MiB".
std::string describeBytes(int64_t bytes);
/// The name in the source of the tensor that `tensor` is or views.
std::string nameOfRoot(Value tensor);
/// The line of the source that an op comes from, or 0.
unsigned lineOf(mlir::Location location);

} // namespace kgen
