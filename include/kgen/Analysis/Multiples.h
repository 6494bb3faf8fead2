// What the indices of a thread's program are known to be multiples of.
#pragma once

#include "mlir/IR/Value.h"

namespace kgen {

class Multiples {
public:
  /// A number that divides `index` whenever the program runs; 0 if `index` is always 0.
  int64_t of(mlir::Value index);

private:
  int64_t derive(mlir::Value index);

  llvm::DenseMap<mlir::Value, int64_t> known;
};

} // namespace kgen
