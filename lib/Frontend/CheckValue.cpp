// Checks expressions.
#include "Checker.h"

#include <algorithm>
#include <ranges>

namespace kgen::ast {

using Kind = Expr::Kind;

Checker::Number Checker::numberOf(const std::string &type) {
  std::optional<DType> known = parseDType(type);
  if (!known)
    return Number::Either;
  return isInteger(*known) ? Number::Integer : Number::Float;
}

Declaration *Checker::findInput(const std::string &name, Parameter::Kind kind) const {
  if (op)
    for (Declaration &input : op->inputs)
      if (input.name.text == name && input.kind == kind)
        return &input;
  return nullptr;
}

Checker::Tensor &Checker::findTensor(const Expr &access) {
  const std::string name = quote(access.name);
  auto found = tensors.find(access.name);
  if (found == tensors.end()) {
    if (fn)
      fail(access.loc, "an fn works on scalars, so it cannot index " + name);
    if (op->findInput(access.name))
      fail(access.loc, name + " is not a tensor");
    fail(access.loc, "unknown tensor " + name +
                         (file.findFunction(access.name) ? "; a function is called with ()" : ""));
  }
  size_t segments = segmentCount(found->second.shape);
  if (access.segment >= 0 && segments == 1)
    fail(access.loc, name + " has no '+' axis, so it has no segments");
  if (access.segment >= static_cast<int>(segments))
    fail(access.loc, name + " has only segments 0 to " + std::to_string(segments - 1));
  if (access.segment < 0 && segments > 1 && access.kind == Kind::Element)
    fail(access.loc,
         name + " has a '+' axis; index one of its segments, such as " + access.name + ".0");
  return found->second;
}

Function Checker::findFunction(const std::string &name, Loc loc) {
  Function function = file.findFunction(name);
  if (function.defined)
    depend(*std::get<Fn *>(file.scope.at(name)), loc);
  if (function.builtin)
    file.builtins.insert(name);
  if (function)
    return function;
  if (file.findOp(name))
    fail(loc, quote(name) + " is an op; call it on whole tensors, as in y = " + name + "(x)");
  if (isReduction(name))
    fail(loc, quote(name) + " is a reduction, written " + name + "(i, j < bound: value)");
  fail(loc, "unknown function " + quote(name) +
                (tensors.contains(name) ? "; a tensor is indexed with []" : ""));
}

void Checker::requireArity(Declaration &parameter, size_t arity, Loc loc) {
  if (parameter.arity && *parameter.arity != arity)
    fail(loc, quote(parameter.name.text) + " is given " + count(arity, "argument") + " here but " +
                  std::to_string(*parameter.arity) + " before");
  parameter.arity = arity;
}

void Checker::bindVariable(Expr &binder) {
  if (op->sizes.contains(binder.name) || findInput(binder.name, Parameter::Kind::Scalar))
    fail(binder.loc, quote(binder.name) + " is a " +
                         (op->sizes.contains(binder.name) ? "size" : "scalar") +
                         ", so it cannot be an index variable");
  binder.id = assignment->variables.size();
  assignment->variables.push_back({{binder.name, binder.loc}});
  extents.emplace_back();
  visible.push_back(binder.id);
}

const Dim &Checker::extentOf(size_t variable) const {
  const Name &name = assignment->variables[variable].name;
  const std::optional<Dim> &extent = extents[variable];
  if (!extent)
    fail(name.loc, quote(name.text) + " subscripts no tensor that could give its extent; " +
                       "give it one, as in '" + name.text + " < 3'");
  return *extent;
}

Checker::Number Checker::checkValue(Expr &value) {
  switch (value.kind) {
  case Kind::Integer:
    return Number::Integer;
  case Kind::Float:
    return Number::Float;
  case Kind::Name:
    return checkName(value);
  case Kind::Element:
    return checkLoad(value);
  case Kind::Reduce:
    return checkReduce(value);
  default:
    return checkApply(value);
  }
}

Checker::Number Checker::checkName(Expr &value) {
  const std::string name = quote(value.name);
  if (value.segment >= 0) {
    findTensor(value);
    fail(value.loc, name + " is a tensor, so it needs subscripts");
  }
  if (fn) {
    auto found = std::ranges::find(fn->arguments, value.name, &Name::text);
    if (found == fn->arguments.end())
      fail(value.loc, name + " is not an argument of " + quote(fn->name.text));
    value.kind = Kind::FnArgument;
    value.id = found - fn->arguments.begin();
    return Number::Either;
  }
  for (size_t id : std::views::reverse(visible)) {
    if (assignment->variables[id].name.text != value.name)
      continue;
    if (reducedHere.contains(id))
      fail(value.loc, "a bound cannot depend on " + name + ", which its own reduction runs over");
    value.kind = Kind::Variable;
    value.id = id;
    return Number::Integer;
  }
  if (op->sizes.contains(value.name)) {
    value.kind = Kind::Size;
    return Number::Integer;
  }
  if (const Declaration *scalar = findInput(value.name, Parameter::Kind::Scalar)) {
    value.kind = Kind::Scalar;
    return numberOf(scalar->type.text);
  }
  if (tensors.contains(value.name))
    fail(value.loc, name + " is a tensor, so it needs subscripts");
  if (op->findInput(value.name) || file.findFunction(value.name))
    fail(value.loc, name + " is a function, so it needs arguments");
  fail(value.loc,
       "unknown name " + name +
           (assignment ? "; an index variable must be on the left or in a reduction" : ""));
}

Checker::Number Checker::checkApply(Expr &value) {
  size_t given = value.operands.size(), arity = 1;
  bool isHidden = file.findFunction(value.name) || findInput(value.name, Parameter::Kind::Function);
  if ((parseDType(value.name) && !isHidden) || (op && op->types.contains(value.name))) {
    file.builtins.insert(value.name);
    value.kind = Kind::Cast;
  } else if (value.name == "pad" && !isHidden) {
    file.builtins.insert(value.name);
    value.kind = Kind::Pad;
    arity = 2;
    if (given > 0 && value.operands[0].kind != Kind::Element)
      fail(value.loc, "'pad' takes an element of a tensor, as in pad(x[i - 1], 0)");
  } else if (Declaration *parameter = findInput(value.name, Parameter::Kind::Function)) {
    value.kind = Kind::ApplyParameter;
    requireArity(*parameter, arity = given, value.loc);
  } else {
    value.function = findFunction(value.name, value.loc);
    arity = value.function.arity();
  }
  if (given != arity)
    fail(value.loc, quote(value.name) + " takes " + count(arity, "argument") + ", not " +
                        std::to_string(given));

  Number joined = Number::Integer;
  for (Expr &operand : value.operands) {
    Number number = checkValue(operand);
    bool isCondition = value.name == "where" && &operand == value.operands.data();
    if (!isCondition && joined != Number::Float && number != Number::Integer)
      joined = number;
  }
  if (value.kind == Kind::Cast)
    return numberOf(value.name);
  if (value.kind == Kind::Pad)
    return joined;
  const Builtin *builtin = value.function.builtin;
  if (!builtin)
    return Number::Either;
  if (builtin->needsIntegers && joined == Number::Float)
    refuseFloat(*builtin, value.loc);
  if (builtin->result == Builtin::Result::LikeOperands)
    return joined;
  return builtin->result == Builtin::Result::Float ? Number::Float : Number::Integer;
}

bool Checker::isValue(const std::string &name) const {
  return op->sizes.contains(name) || findInput(name, Parameter::Kind::Scalar) ||
         std::ranges::any_of(
             visible, [&](size_t id) { return assignment->variables[id].name.text == name; });
}

/// In `a <= b`, the variable is `b` if only that can be one, or if only that is a new name.
void Checker::findVariable(Expr &binder) const {
  if (binder.operands.size() != 1 || !binder.upperBound() || !isValue(binder.name))
    return;
  Expr &bound = binder.operands[0], &other = bound.operands[0];
  auto isFixed = [&](const std::string &name) {
    return op->sizes.contains(name) || op->findInput(name) || tensors.contains(name);
  };
  if (other.kind != Kind::Name || other.segment >= 0 || isFixed(other.name) ||
      (isValue(other.name) && !op->sizes.contains(binder.name) &&
       !findInput(binder.name, Parameter::Kind::Scalar)))
    return;
  std::swap(binder.name, other.name);
  std::swap(binder.loc, other.loc);
  bound.name[0] = '>';
}

Checker::Number Checker::checkReduce(Expr &value) {
  if (!assignment)
    fail(value.loc, "a reduction can only be in an assignment to a tensor's elements");
  auto binders = value.operands | std::views::take(value.operands.size() - 1);
  size_t outer = visible.size();
  std::set<size_t> outerReduced = reducedHere;
  std::set<std::string> seen;
  for (Expr &binder : binders)
    findVariable(binder);
  for (Expr &binder : binders) {
    if (!seen.insert(binder.name).second)
      fail(binder.loc, quote(binder.name) + " is listed twice");
    bindVariable(binder);
    reducedHere.insert(binder.id);
  }
  for (Expr &binder : binders)
    for (Expr &bound : binder.operands)
      if (checkValue(bound.operands[0]) == Number::Float)
        fail(bound.operands[0].loc, "the bound of " + quote(binder.name) + " must be an integer");
  reducedHere = outerReduced;

  Number number = checkValue(value.operands.back());
  for (Expr &binder : binders) {
    if (const Expr *upper = binder.upperBound(); upper && !extents[binder.id])
      takeExtent(binder.id, binder.lowerBound(), *upper);
    if (extentOf(binder.id).star && !binder.operands.empty())
      fail(binder.loc, quote(binder.name) + " runs over a '*' axis, so it cannot have a bound");
  }
  visible.resize(outer);
  if (value.name == "mean" || value.name == "var" || value.name == "logsumexp")
    return Number::Float;
  return value.name.starts_with("arg") ? Number::Integer : number;
}

Checker::Number Checker::checkLoad(Expr &access) {
  const Tensor &tensor = findTensor(access);
  if (!assignment)
    fail(access.loc, "a scalar argument cannot read a tensor");
  checkSubscripts(access, tensor);
  if (!tensor.coverage.empty())
    tensor.coverage[std::max(access.segment, 0)].read(Coverage::regionOf(access), access.loc);
  return numberOf(tensor.type);
}

void Checker::checkComputed(Expr &subscript) {
  bool isGather = subscript.kind == Kind::Element;
  std::string type = isGather ? findTensor(subscript).type : "";
  if (checkValue(subscript) == Number::Float)
    fail(subscript.loc,
         "a subscript must be an integer, but " +
             (isGather ? quote(subscript.name) + " holds " + type
                       : "this is a float; '//' divides integers, and i32(...) converts"));
  if (op->types.contains(type))
    op->integerTypes.insert(type);
}

void Checker::checkSubscripts(Expr &access, const Tensor &tensor) {
  Shape shape = segmentOf(tensor.shape, access.segment), axes = splitAxes(shape);
  if (axes.size() != access.operands.size())
    fail(access.loc, quote(access.name) + " is " + spell(shape) + ", so it takes " +
                         count(axes.size(), "subscript") + ", not " +
                         std::to_string(access.operands.size()));
  for (size_t i = 0; i < axes.size(); ++i) {
    Expr &subscript = access.operands[i];
    const Dim &axis = axes[i];
    if (subscript.kind == Kind::Name)
      checkName(subscript);
    else if (subscript.kind != Kind::Integer && subscript.kind != Kind::Variable)
      checkComputed(subscript);
    if (subscript.kind == Kind::Variable) {
      Variable &variable = assignment->variables[subscript.id];
      // One that was given its extent may run over more or less than a load's axis.
      if (variable.upper && &access != &assignment->target && !axis.star)
        continue;
      std::optional<Dim> &extent = extents[subscript.id];
      bool open = !extent || extent->first().name == Derived;
      if (extent &&
          (extent->star != axis.star || (!open && axis.first().name != Derived && *extent != axis)))
        fail(subscript.loc, quote(subscript.name) + " runs over " + spell(axis) +
                                " here, but over " + spell(*extent) + " before" +
                                (op->definedSizes.empty() ? ""
                                                          : "; to read part of an axis, write '" +
                                                                subscript.name + " + 0'"));
      if (open)
        extent = axis;
      variable.uses.push_back({access.name, access.segment, i, subscript.loc});
      continue;
    }
    if (axis.star)
      fail(subscript.loc, "only an index variable can subscript a '*' axis");
    if (subscript.kind == Kind::Scalar &&
        numberOf(op->findInput(subscript.name)->type.text) == Number::Float)
      fail(subscript.loc,
           "a subscript must be an integer, but " + quote(subscript.name) + " is a float");
    if (subscript.kind != Kind::Integer)
      continue;
    if (subscript.integer < 0)
      fail(subscript.loc, "a subscript cannot be negative");
    if (axis.first().name.empty() && subscript.integer >= axis.first().constant)
      fail(subscript.loc, "subscript " + std::to_string(subscript.integer) +
                              " is out of range for an axis of extent " + spell(axis));
  }
}

} // namespace kgen::ast
