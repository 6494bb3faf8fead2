// Parsed `.kg` text, and its ops bound to the arguments of a call. Nothing here needs MLIR.
#pragma once

#include "kgen/Support/DType.h"

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace kgen {

/// All that the compiler knows of a tensor.
struct TensorSpec {
  DType type = DType::F32;
  std::vector<int64_t> shape;
  /// In elements; may be zero or negative.
  std::vector<int64_t> strides;
  /// The largest power of two, up to 16, that divides the address of the first element.
  int alignment = 16;
};

/// Stands for a run-time scalar, whose value is not needed until the launch.
struct ScalarSpec {};

/// Omitted, a tensor, a scalar, or the name of a function.
using ArgumentSpec = std::variant<std::monostate, TensorSpec, ScalarSpec, std::string>;

struct Parameter {
  enum class Kind : uint8_t { Tensor, Scalar, Function };
  std::string name;
  Kind kind = Kind::Tensor;
  bool inout = false;
  bool optional = false;
  /// What an omitted scalar is launched with.
  std::variant<double, int64_t> scalarDefault;
};

/// What a caller passes.
struct Call {
  /// One per parameter.
  std::vector<ArgumentSpec> arguments;
  /// Empty, or one per result: where the caller wants it.
  std::vector<std::optional<TensorSpec>> outputs;
  /// Sizes and types given by keyword.
  std::map<std::string, int64_t> sizes;
  std::map<std::string, DType> types;
};

/// A call that has been checked against an op, with nothing left open.
struct Binding {
  std::vector<ArgumentSpec> arguments;
  /// One per result. Those that the caller did not give are dense, in the axis order they inherit.
  std::vector<TensorSpec> results;
  /// A `*` size has one entry per axis.
  /// Sizes and types that only omitted tensors mention may be absent.
  std::map<std::string, std::vector<int64_t>> sizes;
  std::map<std::string, DType> types;
  /// One per parameter. A scalar, omitted or not, is launched as this: F32, I32 or I64.
  std::vector<DType> scalarTypes;
};

namespace ast {
struct Op;
struct Module;
} // namespace ast

/// One checked op. It keeps its program alive, and is safe to share between threads.
class Op {
public:
  Op(std::shared_ptr<const ast::Module> module, const ast::Op *definition);

  const std::string &name() const;
  const std::vector<Parameter> &parameters() const;
  const std::vector<std::string> &resultNames() const;
  /// The sizes that its `dynamic(...)` clause lists.
  const std::vector<std::string> &dynamicSizes() const;
  /// Its text with that of everything it can call, free of paths.
  const std::string &text() const;

  /// Throws ValueError or TypeError, naming the parameter.
  Binding bind(const Call &call) const;

  /// A call that passes every tensor, dense and row-major, and every scalar; functions are left to
  /// their defaults. A `*` size takes any number of entries and any other size one. An open type is
  /// f16, or i32 where it must be an integer. An optional tensor is omitted if one of its sizes is
  /// missing; any other missing size is a ValueError.
  Call exampleCall(const std::map<std::string, std::vector<int64_t>> &sizes,
                   const std::map<std::string, DType> &types) const;

  /// The op that gives the gradients of the tensors `wrt`. Its parameters are this op's, then an
  /// optional "<result>.grad" for each result, then the `saved` results. Throws ValueError or
  /// TypeError for what cannot be differentiated.
  Op gradient(const std::vector<std::string> &wrt, const std::vector<std::string> &saved) const;

  const ast::Module &module() const { return *owner; }
  const ast::Op &definition() const { return *node; }

private:
  std::shared_ptr<const ast::Module> owner;
  const ast::Op *node;
};

/// Parses and checks `text`, and returns the ops that it defines, in order. `path` names it in
/// errors. Imports are sought in `importFolders`, in order. Throws CompileError.
std::vector<Op> parseProgram(const std::string &text, const std::string &path,
                             const std::vector<std::string> &importFolders);

/// The op whose `text()` this is, or for a gradient's text, the op that it is the gradient of.
Op parseOpText(const std::string &text);

/// A line of the text of `op`'s program or its imports; empty if there is none.
std::string_view sourceLine(const Op &op, const std::string &path, int line);
/// The error for a place in the text of `op`'s program or its imports, quoting the line.
[[noreturn]] void throwCompileError(const Op &op, const std::string &path, int line, int column,
                                    const std::string &cause);

} // namespace kgen
