// Sizes as constants times symbols, and how a signature's sizes follow from the tensors passed.
#pragma once

#include "Ast.h"

namespace kgen {

/// A constant times symbols, together with its value in this call.
struct Size {
  Size(int64_t constant = 1) : factor(constant), value(constant) {}
  bool isStatic() const { return symbols.empty(); }
  auto operator<=>(const Size &) const = default;

  int64_t factor;
  /// Sorted.
  std::vector<std::string> symbols;
  int64_t value;
};

/// These throw ValueError if the result would not fit in 62 bits.
int64_t checkedProduct(int64_t a, int64_t b);
int64_t checkedSum(int64_t a, int64_t b);
Size operator*(const Size &a, const Size &b);
Size product(const std::vector<Size> &factors);

/// Makes symbols, among them those for sizes that are no product of others.
class SymbolTable {
public:
  /// A new symbol, whose name is `hint` if that is free.
  Size fresh(const std::string &hint, int64_t value);
  /// The sum of `terms` over the sum of `divisor`, which must divide it. Asking twice gives the
  /// same size.
  Size combine(const std::string &hint, const std::vector<Size> &terms,
               const std::vector<Size> &divisor = {1});
  /// `a // b`, for any `b` but 0.
  Size floorDivide(const std::string &hint, const Size &a, const Size &b);
  const std::map<std::string, int64_t> &values() const { return symbols; }

private:
  std::map<std::string, int64_t> symbols;
  std::map<std::pair<std::vector<Size>, std::vector<Size>>, Size> derived;
  std::map<std::pair<Size, Size>, Size> quotients;
};

/// One axis of a tensor as it is passed, and how it is split.
struct Span {
  std::vector<std::vector<Size>> segments;
  Size stride;
  /// The extent of each segment.
  std::vector<Size> lengths() const;
};

/// A `*` size has one entry per axis, and any other size one.
using SizeValues = std::map<std::string, std::vector<Size>>;

/// The value of an expression made of sizes, all of which are known. It may be negative. Throws
/// ValueError, and `hint` names what is being worked out.
Size evaluate(const ast::Expr &value, const SizeValues &sizes, SymbolTable &table,
              const std::string &hint);

/// Works out a signature's sizes from the tensors passed. `Op::bind` gives it constants, and the
/// inliner symbols. Throws ValueError.
class SizeSolver {
public:
  /// The names of new symbols start with `prefix`.
  SizeSolver(const ast::Op &op, SymbolTable &table, std::string prefix);

  void addKeyword(const std::string &size, std::vector<Size> value);
  void addTensor(const ast::Declaration &declared, const std::vector<Span> &given);
  /// Sizes that no tensor mentions are left out.
  SizeValues solve();

private:
  struct Equation {
    std::string tensor;
    size_t axis;
    const ast::Dim *dim;
    Span given;
  };

  void define(const std::string &size, std::vector<Size> value, const std::string &origin);
  std::vector<std::string> unknownsOf(const ast::Dim &dim) const;
  bool copyFactors(const Equation &equation);
  /// Returns false if the equation must wait for other sizes.
  bool settle(const Equation &equation);
  bool settle(const ast::DefinedSize &size);
  std::string describe(const std::string &size) const;
  [[noreturn]] void refuse(const Equation &equation, const std::string &problem) const;

  SymbolTable &table;
  std::string prefix;
  SizeValues sizes;
  std::map<std::string, std::string> origins;
  std::vector<Equation> pending;
  std::vector<const ast::DefinedSize *> undefined;
};

/// The first size of `shape` that `sizes` lacks.
std::optional<std::string> firstOpenSize(const ast::Shape &shape, const SizeValues &sizes);
/// The spans of a dim whose sizes are all known, with no strides yet: one, unless it is a `*`.
std::vector<Span> expand(const ast::Dim &dim, const SizeValues &sizes);
/// The message for a size or type that a call must give by keyword.
std::string leftOpen(const std::string &kind, const std::string &name);

} // namespace kgen
