// The float64 meaning of each scalar op, applied to a row of values at a time.
#pragma once

#include "kgen/Dialect/Kg.h"

namespace kgen::reference {

/// A float, or an integer of any width. The IR's types say which.
union Cell {
  double real;
  int64_t integer;
};

/// Fills `count` results from as many values of each operand.
using RowFunction = std::function<void(Cell *results, const Cell *const *operands, size_t count)>;

/// For any op of a nest but an axis, load, store or reduction.
RowFunction rowFunctionOf(mlir::Operation *op, const kg::Symbols &symbols);

/// The element of type `storage` at `address`.
Cell decode(const char *address, mlir::Type storage);
int64_t saturate(int64_t value, mlir::Type storage);

/// One reduction at one point.
class Accumulator {
public:
  explicit Accumulator(kg::ReduceOp op) : kind(op.getKind()), type(op.getValue().getType()) {}
  /// The values are at the positions `first`, `first + step` and so on, as `argmax` counts.
  void add(llvm::ArrayRef<Cell> values, int64_t first, int64_t step);
  Cell result() const;

private:
  void consider(Cell value, int64_t position);

  kg::Reduction kind;
  mlir::Type type;
  int64_t count = 0, bestPosition = 0;
  uint64_t integerSum = 0;
  long double sum = 0, mean = 0, squares = 0;
  Cell best{};
};

} // namespace kgen::reference
