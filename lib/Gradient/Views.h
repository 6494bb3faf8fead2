// Makes the temporaries, views and nests of a gradient, and compares views.
#pragma once

#include "kgen/Gradient/NestBuilder.h"

namespace kgen::gradient {

class Views {
public:
  /// Moves the function's tensors ahead of its nests, so that any nest may use any of them.
  explicit Views(mlir::func::FuncOp function);

  Value allocate(const llvm::Twine &name, Type element, ArrayRef<kg::SizeAttr> shape,
                 mlir::Location loc);
  /// The view that the attribute `key` of a load or store describes, or null.
  Value markOf(Operation *access, llvm::StringRef key);
  /// A new view of `root` that is laid out as `like`. Stores are not forwarded from one view to
  /// another, so a load through it reads what is in memory.
  Value alias(Value root, Value like);
  /// A new nest at the end of the function.
  kg::NestOp addNest(mlir::Location loc);

  /// These hold for the sizes of this call, and for views of one dense tensor.
  int64_t volumeOf(Value tensor) const;
  /// False if that cannot be shown.
  bool areDisjoint(Value a, Value b) const;

private:
  /// The range of a view's offsets modulo `period`, unless they wrap around.
  std::optional<std::pair<int64_t, int64_t>> residuesOf(Value tensor, int64_t period) const;

  mlir::func::FuncOp function;
  kg::Symbols symbols;
  /// Inserts after the last tensor.
  mlir::OpBuilder builder;
  llvm::DenseMap<mlir::Attribute, Value> marked;
};

/// The name in the source of the tensor that `tensor` is or views.
llvm::StringRef nameOfTensor(Value tensor);

} // namespace kgen::gradient
