// Checks expressions that are made of sizes: the `sizes` clause, and extents.
#include "Checker.h"

#include <algorithm>

namespace kgen::ast {
namespace {

using Kind = Expr::Kind;

constexpr const char *SizeRule = " must be made of sizes and whole numbers, with + - * and //";

template <typename Visit> void forEachName(const Expr &value, const Visit &visit) {
  if (value.kind == Kind::Name)
    visit(value);
  for (const Expr &operand : value.operands)
    forEachName(operand, visit);
}

/// The first value past a Bound if it is an upper one, and else the first within it.
Expr halfOpen(const Expr &bound) {
  if (bound.name == "<" || bound.name == ">=")
    return bound.operands[0];
  return {.kind = Kind::Apply,
          .loc = bound.loc,
          .name = "+",
          .operands = {bound.operands[0], {.loc = bound.loc, .integer = 1}},
          .function = {findBuiltin("+")}};
}

} // namespace

const Expr *Checker::findNonSize(const Expr &value) const {
  if (value.kind == Kind::Name || value.kind == Kind::Size)
    return value.segment < 0 && op->sizes.contains(value.name) ? nullptr : &value;
  if (value.kind != Kind::Apply)
    return value.kind == Kind::Integer ? nullptr : &value;
  if (!std::ranges::count(std::array{"+", "-", "u-", "*", "//"}, value.name))
    return &value;
  for (const Expr &operand : value.operands)
    if (const Expr *found = findNonSize(operand))
      return found;
  return nullptr;
}

void Checker::checkDefinedSizes() {
  std::set<std::string> later;
  auto declareSize = [&](const std::string &name, Loc loc) {
    auto isNamed = [&](const Declaration &each) { return each.name.text == name; };
    if (op->findInput(name) || std::ranges::any_of(op->results, isNamed))
      fail(loc, quote(name) + " is not a size, and a size can be made only of others. To make " +
                    "it one, take it out of the parameters and pass it by keyword");
    if (op->types.contains(name))
      fail(loc, quote(name) + " names both a type and a size");
    return op->sizes.try_emplace(name, false).first->second;
  };
  for (const DefinedSize &size : op->definedSizes) {
    if (declareSize(size.name.text, size.name.loc))
      fail(size.name.loc, quote(size.name.text) + " is a '*' size, so it cannot be defined");
    if (!later.insert(size.name.text).second)
      fail(size.name.loc, quote(size.name.text) + " is defined twice");
  }
  for (DefinedSize &size : op->definedSizes) {
    forEachName(size.value, [&](const Expr &source) {
      if (later.contains(source.name))
        fail(source.loc, quote(source.name) + " is used before it is defined");
      declareSize(source.name, source.loc);
      if (!std::ranges::count(size.sources, source.name))
        size.sources.push_back(source.name);
    });
    if (const Expr *other = findNonSize(size.value))
      fail(other->loc, "size " + quote(size.name.text) + SizeRule);
    checkValue(size.value);
    later.erase(size.name.text);
  }
}

void Checker::takeExtent(size_t variable, const Expr *lower, const Expr &upper) {
  Variable &taker = assignment->variables[variable];
  if (const Expr *other = findNonSize(upper.operands[0]))
    fail(other->loc, "the bound that gives " + quote(taker.name.text) + " its extent" + SizeRule);
  if (lower && !findNonSize(lower->operands[0]))
    taker.lower = halfOpen(*lower);
  const Expr &end = taker.upper.emplace(halfOpen(upper));
  Factor extent{Derived};
  if (end.kind == Kind::Integer)
    extent = {"", std::max<int64_t>(end.integer, 0)};
  else if (end.kind == Kind::Size && !op->sizes.at(end.name))
    extent = {end.name};
  extents[variable] = Dim{{{extent}}};
}

void Checker::bindWithExtent(Expr &subscript) {
  const std::string &name = assignment->target.name;
  if (tensors.contains(name) && tensors.at(name).role != Tensor::Role::Temporary)
    fail(subscript.loc,
         "only a temporary's variable takes an extent so; " + quote(name) + " has declared axes");
  Expr variable = subscript.operands[0];
  Expr bound{.kind = Kind::Bound, .name = "<", .operands = {subscript.operands[1]}};
  checkValue(bound.operands[0]);
  bindVariable(variable);
  takeExtent(variable.id, nullptr, bound);
  variable.kind = Kind::Variable;
  variable.operands = {std::move(bound)};
  subscript = std::move(variable);
}

} // namespace kgen::ast
