// Resolves names, and finds every mistake that does not depend on the sizes and types of a call.
#pragma once

#include "Coverage.h"

namespace kgen::ast {

/// Checks the definitions of a file whose scope is complete and whose imports have been checked.
void check(File &file);

/// Checks one definition. Checker.cpp has signatures and statements, CheckValue.cpp expressions,
/// CheckSizes.cpp those that are made of sizes, and CheckCall.cpp calls of ops.
class Checker {
public:
  /// Checks `definition` unless that has been done. `chain` holds those that are waiting for it.
  template <typename Node> static void run(Node &definition, std::vector<Definition *> &chain);

private:
  /// What is known of a value's type before a call.
  enum class Number : uint8_t { Integer, Float, Either };

  /// Sizes that only a call can work out are named Derived.
  static constexpr const char *Derived = "?";

  struct Tensor {
    enum class Role : uint8_t { Input, Inout, Output, Temporary } role;
    Loc loc;
    /// A type or type variable; empty if unknown.
    std::string type;
    Shape shape;
    /// For an output or temporary, one per segment.
    std::vector<Coverage> coverage;
  };

  Checker(Definition &definition, std::vector<Definition *> &chain)
      : definition(definition), file(*definition.name.loc.file), chain(chain) {}

  void check(Fn &node);
  void check(Op &node);
  template <typename Node> void depend(Node &callee, Loc loc);

  void checkDeclaration(Declaration &declaration, bool isResult);
  void checkShape(const Declaration &declaration);
  void checkFallback(const Declaration &declaration);
  void checkClauses();
  void checkStatement(Assignment &statement);
  void bindTarget(Expr &access, bool exactlyOnce);
  void declareTemporary(Assignment &statement, Number number);
  Tensor &declare(const Name &name, Tensor::Role role, const std::string &type, const Shape &shape);
  void requireFreeName(const Name &name) const;

  void checkDefinedSizes();
  /// The first part of `value` that is not sizes and constants under `+ - * //`; null if none is.
  const Expr *findNonSize(const Expr &value) const;
  /// Gives a variable the extent that its bounds say.
  void takeExtent(size_t variable, const Expr *lower, const Expr &upper);
  /// Checks a subscript `t < L` of a temporary that is written.
  void bindWithExtent(Expr &subscript);

  Number checkValue(Expr &value);
  Number checkName(Expr &value);
  Number checkApply(Expr &value);
  Number checkReduce(Expr &value);
  void findVariable(Expr &binder) const;
  bool isValue(const std::string &name) const;
  Number checkLoad(Expr &access);
  void checkSubscripts(Expr &access, const Tensor &tensor);
  void checkComputed(Expr &subscript);
  void bindVariable(Expr &binder);
  const Dim &extentOf(size_t variable) const;
  /// The tensor that `access` names, after checking its segment.
  Tensor &findTensor(const Expr &access);
  Function findFunction(const std::string &name, Loc loc);
  Declaration *findInput(const std::string &name, Parameter::Kind kind) const;
  static void requireArity(Declaration &parameter, size_t arity, Loc loc);
  static Number numberOf(const std::string &type);

  /// What a call's arguments say about the callee's sizes and types, in the caller's terms.
  struct Inferred {
    std::map<std::string, Dim> sizes;
    std::map<std::string, Shape> stars;
    std::map<std::string, std::string> types;
  };
  void checkStatement(CallStatement &call);
  void sortArguments(CallStatement &call);
  void checkKeywords(CallStatement &call, Inferred &inferred);
  void checkArgument(const CallStatement &call, const Declaration &parameter,
                     CallStatement::Argument &argument, Inferred &inferred);
  void checkFunctionArgument(const Declaration &parameter, Expr &value);
  void checkTarget(const CallStatement &call, const Declaration &result,
                   CallStatement::Argument &target, Inferred &inferred);
  static Pairing matchShape(const CallStatement &call, const Declaration &declared,
                            const Expr &given, const Shape &shape, Inferred &inferred);

  Definition &definition;
  const File &file;
  std::vector<Definition *> &chain;
  Op *op = nullptr;
  Fn *fn = nullptr;
  std::map<std::string, Tensor> tensors;

  /// The statement being checked, the extents of its variables, and those in scope.
  Assignment *assignment = nullptr;
  std::vector<std::optional<Dim>> extents;
  std::vector<size_t> visible;
  /// Variables that the bound being checked may not use.
  std::set<size_t> reducedHere;
};

template <typename Node> void Checker::run(Node &definition, std::vector<Definition *> &chain) {
  if (definition.state == Definition::State::Checked)
    return;
  definition.state = Definition::State::Checking;
  chain.push_back(&definition);
  Checker(definition, chain).check(definition);
  chain.pop_back();
  definition.state = Definition::State::Checked;
}

template <typename Node> void Checker::depend(Node &callee, Loc loc) {
  if (callee.state == Definition::State::Checking) {
    std::string cycle;
    for (const Definition *caller : chain)
      if (caller == &callee || !cycle.empty())
        cycle += caller->name.text + " -> ";
    fail(loc, "recursion is not allowed: " + cycle + callee.name.text);
  }
  if (chain.size() <= MaxCallDepth)
    run(callee, chain);
  if (chain.size() + callee.depth > MaxCallDepth)
    fail(loc, "calls are nested more than " + std::to_string(MaxCallDepth) + " deep");
  definition.depth = std::max(definition.depth, callee.depth + 1);
  definition.callees.push_back(&callee);
}

} // namespace kgen::ast
