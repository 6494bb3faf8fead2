// Writes a checked op as JSON. python/kgen/_syntax/reader.py is its only reader, and shows the
// form.
#include "Ast.h"

#include "kgen/Frontend/Declared.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

namespace kgen {
namespace {

using Kind = ast::Expr::Kind;
using llvm::json::Array;
using llvm::json::Object;
using llvm::json::Value;

template <class Range, class Function> Array arrayOf(const Range &range, Function function) {
  Array array;
  for (const auto &item : range)
    array.push_back(function(item));
  return array;
}

class Writer {
public:
  Value run(const ast::Op &root) {
    Object names;
    for (const auto &[name, definition] : root.name.loc.file->scope)
      if (std::holds_alternative<ast::Fn *>(definition))
        names[name] = function(root.name.loc.file->findFunction(name));
    // Writing one definition may reach further ones.
    Array opList, fnList;
    for (ops.insert(&root); opList.size() < ops.size();)
      opList.push_back(op(*ops[opList.size()]));
    while (fnList.size() < fns.size())
      fnList.push_back(value(fns[fnList.size()]->body));
    return Object{
        {"ops", std::move(opList)}, {"fns", std::move(fnList)}, {"names", std::move(names)}};
  }

private:
  template <class Node> static int64_t numberOf(llvm::SetVector<Node> &nodes, Node node) {
    nodes.insert(node);
    return llvm::find(nodes, node) - nodes.begin();
  }

  Value function(ast::Function found) {
    if (found.defined)
      return numberOf(fns, found.defined);
    return std::string(found.builtin->name);
  }

  /// The name of a function, as a default or an argument in `caller`.
  Value functionNamed(const ast::Expr &name, const ast::Op *caller) {
    const ast::Declaration *passed = caller ? caller->findInput(name.name) : nullptr;
    if (passed && passed->kind == Parameter::Kind::Function)
      return Array{name.name};
    return function(name.loc.file->findFunction(name.name));
  }

  Array values(const std::vector<ast::Expr> &list) {
    return arrayOf(list, [&](const ast::Expr &each) { return value(each); });
  }

  Value value(const ast::Expr &expr) {
    switch (expr.kind) {
    case Kind::Integer:
      return Array{"number", std::to_string(expr.integer)};
    case Kind::Float:
      return Array{"real", llvm::formatv("{0:E17}", expr.real).str()};
    case Kind::FnArgument:
      return Array{"argument", static_cast<int64_t>(expr.id)};
    case Kind::Name:
      return Array{"whole", expr.name, expr.segment};
    case Kind::Element:
      return Array{"element", expr.name, expr.segment, values(expr.operands)};
    case Kind::Apply:
      return Array{"apply", function(expr.function), values(expr.operands)};
    case Kind::ApplyParameter:
      return Array{"apply", Array{expr.name}, values(expr.operands)};
    case Kind::Cast:
    case Kind::Pad:
      return Array{"apply", expr.name, values(expr.operands)};
    case Kind::Reduce:
      return Array{"reduce", expr.name, values(expr.operands)};
    case Kind::Binder:
      return Array{"binder", expr.name, values(expr.operands)};
    case Kind::Bound:
      return Array{"bound", expr.name, value(expr.operands[0])};
    default:
      if (const ast::Expr *extent = expr.upperBound())
        return Array{"apply", "<", Array{Array{"name", expr.name}, value(extent->operands[0])}};
      return Array{"name", expr.name};
    }
  }

  Value declaration(const ast::Declaration &declared) {
    auto dim = [](const ast::Dim &dim) {
      auto segment = [](const std::vector<ast::Factor> &factors) {
        return arrayOf(factors, [](const ast::Factor &factor) {
          return factor.name.empty() ? std::to_string(factor.constant) : factor.name;
        });
      };
      return Array{arrayOf(dim.segments, segment), dim.star};
    };
    bool isFunction = declared.kind == Parameter::Kind::Function;
    return Array{declared.name.text, isFunction ? "fn" : declared.type.text,
                 declared.kind == Parameter::Kind::Tensor ? Value(arrayOf(declared.shape, dim))
                                                          : nullptr,
                 !declared.fallback ? nullptr
                 : isFunction       ? functionNamed(*declared.fallback, nullptr)
                                    : value(*declared.fallback)};
  }

  Value statement(const ast::Assignment &assignment, const ast::Op &) {
    return Object{{"target", value(assignment.target)},
                  {"value", value(assignment.value)},
                  {"adds", assignment.adds}};
  }

  Value statement(const ast::CallStatement &call, const ast::Op &caller) {
    Array arguments, functions;
    for (auto [declared, given] : llvm::zip(call.op->inputs, call.arguments))
      if (given && declared.kind == Parameter::Kind::Function)
        functions.push_back(Array{declared.name.text, functionNamed(given->value, &caller)});
      else if (given)
        arguments.push_back(Array{declared.name.text, value(given->value)});
    for (const auto *keywords : {&call.sizes, &call.types})
      for (const ast::CallStatement::Argument &given : *keywords)
        arguments.push_back(Array{given.keyword.text, given.value.kind == Kind::Name
                                                          ? Array{"name", given.value.name}
                                                          : value(given.value)});
    return Object{
        {"callee", numberOf(ops, call.op)},
        {"targets", arrayOf(call.targets, [&](const auto &each) { return value(each.value); })},
        {"arguments", std::move(arguments)},
        {"functions", std::move(functions)}};
  }

  Value op(const ast::Op &op) {
    auto declare = [&](const ast::Declaration &each) { return declaration(each); };
    auto define = [&](const ast::DefinedSize &each) {
      return Array{each.name.text, value(each.value)};
    };
    auto write = [&](const auto &either) {
      return std::visit([&](const auto &each) { return statement(each, op); }, either);
    };
    return Object{{"name", op.name.text},
                  {"parameters", arrayOf(op.inputs, declare)},
                  {"results", arrayOf(op.results, declare)},
                  {"sizes", arrayOf(op.definedSizes, define)},
                  {"dynamic", Array(op.dynamicSizes)},
                  {"body", arrayOf(op.body, write)}};
  }

  llvm::SetVector<const ast::Op *> ops;
  llvm::SetVector<const ast::Fn *> fns;
};

} // namespace

std::string syntaxTreeOf(const Op &op) {
  return llvm::formatv("{0}", Writer().run(op.definition()));
}

} // namespace kgen
