// The language's scalar arithmetic, as `arith`, `math` and `kg` ops.
#pragma once

#include "kgen/Dialect/Kg.h"

namespace kgen {

/// Values are f32, i32, i64 or i1. A condition used as a number is 0 or 1, and a number used as a
/// condition is true unless it is 0.
class ScalarBuilder {
public:
  explicit ScalarBuilder(mlir::OpBuilder &builder) : builder(builder) {}

  /// The type that an operation on two numbers computes in.
  static mlir::Type join(mlir::Type a, mlir::Type b);
  static DType dtypeOf(mlir::Type number);
  /// i32 if that holds `value`, and otherwise i64.
  mlir::Type integerType(int64_t value);

  mlir::Value integer(int64_t value, mlir::Location loc);
  mlir::Value real(double value, mlir::Location loc);
  mlir::Value toNumber(mlir::Value value);
  mlir::Value convert(mlir::Value value, mlir::Type type);
  /// What goes to, or comes from, a tensor of `type`: for bool, whether the value is not 0.
  mlir::Value asStored(mlir::Value value, DType type);
  mlir::Value cast(mlir::Value value, DType type, mlir::Location loc);
  /// `name` is that of an `ast::Builtin`.
  mlir::Value apply(std::string_view name, llvm::ArrayRef<mlir::Value> operands,
                    mlir::Location loc);

private:
  mlir::Value toCondition(mlir::Value value);
  llvm::SmallVector<mlir::Value> promote(llvm::ArrayRef<mlir::Value> operands, mlir::Type type);
  mlir::Value applyToIntegers(std::string_view name, llvm::ArrayRef<mlir::Value> given,
                              mlir::Location loc);
  mlir::Value applyToFloats(std::string_view name, llvm::ArrayRef<mlir::Value> operands,
                            mlir::Location loc);
  mlir::Value applyToNumbers(std::string_view name, llvm::ArrayRef<mlir::Value> operands,
                             mlir::Location loc);

  mlir::OpBuilder &builder;
};

} // namespace kgen
