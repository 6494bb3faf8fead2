// Checks calls of ops.
#include "Checker.h"

#include <algorithm>

namespace kgen::ast {
namespace {

using Kind = Expr::Kind;
using Argument = CallStatement::Argument;

bool isSimple(const Dim &dim) { return dim.segments.size() == 1 && dim.segments[0].size() == 1; }

std::string subjectOf(const CallStatement &call, const Declaration &declared) {
  return quote(declared.name.text) + " of " + quote(call.callee.text);
}

/// Whether the ranks can agree at some sizes.
bool ranksFit(const Shape &declared, const Shape &given) {
  size_t declaredStars = std::ranges::count_if(declared, &Dim::star);
  size_t givenStars = std::ranges::count_if(given, &Dim::star);
  return (declaredStars || declared.size() >= given.size() - givenStars) &&
         (givenStars || given.size() >= declared.size() - declaredStars);
}

std::vector<bool> starsOf(const Shape &shape) {
  std::vector<bool> stars;
  for (const Dim &dim : shape)
    stars.push_back(dim.star);
  return stars;
}

} // namespace

void Checker::checkStatement(CallStatement &call) {
  const auto &[name, loc] = call.callee;
  Op *callee = file.findOp(name);
  if (!callee && (file.findFunction(name) || op->findInput(name)))
    fail(loc, quote(name) + " is not an op, so it cannot take or make whole tensors; " +
                  "write the statement with subscripts");
  if (!callee)
    fail(loc, "unknown op " + quote(name));
  depend(*callee, loc);
  call.op = callee;
  if (op->warning.empty())
    op->warning = callee->warning;
  if (call.targets.size() != callee->results.size())
    fail(loc, quote(name) + " has " + count(callee->results.size(), "result") + ", not " +
                  std::to_string(call.targets.size()));

  sortArguments(call);
  Inferred inferred;
  checkKeywords(call, inferred);
  for (size_t i = 0; i < callee->inputs.size(); ++i) {
    if (std::optional<Argument> &argument = call.arguments[i])
      checkArgument(call, callee->inputs[i], *argument, inferred);
    else if (!callee->inputs[i].fallback)
      fail(loc, "missing argument " + subjectOf(call, callee->inputs[i]));
  }
  for (size_t i = 0; i < callee->results.size(); ++i)
    checkTarget(call, callee->results[i], call.targets[i], inferred);
}

void Checker::sortArguments(CallStatement &call) {
  const Op &callee = *call.op;
  call.arguments.resize(callee.inputs.size());
  std::set<std::string> given;
  bool afterKeyword = false;
  for (const Argument &argument : call.written) {
    std::string keyword = argument.keyword.text;
    Loc loc = keyword.empty() ? argument.value.loc : argument.keyword.loc;
    if (keyword.empty() && afterKeyword)
      fail(loc, "an argument without a keyword cannot follow one with a keyword");
    if (keyword.empty() && given.size() == callee.inputs.size())
      fail(loc, quote(callee.name.text) + " takes only " + count(given.size(), "argument"));
    afterKeyword = !keyword.empty();
    if (keyword.empty())
      keyword = callee.inputs[given.size()].name.text;
    if (!given.insert(keyword).second)
      fail(loc, quote(keyword) + " is given twice");
    if (callee.sizes.contains(keyword))
      call.sizes.push_back(argument);
    else if (callee.types.contains(keyword))
      call.types.push_back(argument);
    else if (!callee.findInput(keyword))
      fail(loc, quote(callee.name.text) + " has no parameter, size or type " + quote(keyword));
    else if (argument.value.name != "None")
      call.arguments[callee.findInput(keyword) - callee.inputs.data()] = argument;
  }
}

void Checker::checkKeywords(CallStatement &call, Inferred &inferred) {
  for (const auto &[keyword, value, pairing, starAxes] : call.sizes) {
    bool star = call.op->sizes.at(keyword.text);
    bool named = value.kind == Kind::Name && op->sizes.contains(value.name);
    if (!named && (value.kind != Kind::Integer || value.integer < 0))
      fail(value.loc, "size " + quote(keyword.text) + " must be a whole number or a size's name");
    if (named && op->sizes.at(value.name) && !star)
      fail(value.loc, quote(value.name) + " is a '*' size, but " + quote(keyword.text) + " is not");
    if (!star || (named && op->sizes.at(value.name)))
      inferred.sizes[keyword.text] = Dim{{{Factor{value.name, value.integer}}}, star};
  }
  for (const auto &[keyword, value, pairing, starAxes] : call.types) {
    if (value.kind != Kind::Name || (!parseDType(value.name) && !op->types.contains(value.name)))
      fail(value.loc, "type " + quote(keyword.text) + " must be the name of a type");
    inferred.types[keyword.text] = value.name;
  }
}

void Checker::checkFunctionArgument(const Declaration &parameter, Expr &value) {
  if (value.kind != Kind::Name)
    fail(value.loc, quote(parameter.name.text) + " takes the name of a function");
  if (Declaration *own = findInput(value.name, Parameter::Kind::Function)) {
    if (parameter.arity)
      requireArity(*own, *parameter.arity, value.loc);
    return;
  }
  value.function = findFunction(value.name, value.loc);
  if (parameter.arity && value.function.arity() != *parameter.arity)
    fail(value.loc, quote(value.name) + " takes " + count(value.function.arity(), "argument") +
                        ", but " + quote(parameter.name.text) + " is called with " +
                        std::to_string(*parameter.arity));
}

void Checker::checkArgument(const CallStatement &call, const Declaration &parameter,
                            Argument &argument, Inferred &inferred) {
  Expr &value = argument.value;
  std::string subject = subjectOf(call, parameter);
  if (parameter.kind == Parameter::Kind::Function)
    return checkFunctionArgument(parameter, value);
  if (parameter.kind == Parameter::Kind::Scalar) {
    if (checkValue(value) == Number::Float && numberOf(parameter.type.text) == Number::Integer)
      fail(value.loc, subject + " takes an integer");
    return;
  }
  if (value.kind != Kind::Name)
    fail(value.loc, subject + " takes the name of a whole tensor");
  const Tensor &tensor = findTensor(value);
  for (size_t segment = 0; segment < tensor.coverage.size(); ++segment)
    if (value.segment < 0 || static_cast<size_t>(value.segment) == segment)
      tensor.coverage[segment].read({}, value.loc);
  if (parameter.inout && tensor.role != Tensor::Role::Inout)
    fail(value.loc, subject + " is inout, so " + quote(value.name) + " must be too");
  for (const std::optional<Argument> &other : call.arguments)
    if (parameter.inout && other && &*other != &argument && other->value.kind == Kind::Name &&
        other->value.name == value.name &&
        (other->value.segment == value.segment ||
         std::min(other->value.segment, value.segment) < 0))
      fail(value.loc,
           quote(value.name) + " is written by this call, so it can be passed only once");

  // The first mention of a type variable binds it.
  const std::string &type = parameter.type.text;
  std::string wanted =
      parseDType(type) ? type : inferred.types.try_emplace(type, tensor.type).first->second;
  if (parseDType(wanted) && parseDType(tensor.type) && wanted != tensor.type)
    fail(value.loc,
         subject + " must be " + wanted + ", but " + quote(value.name) + " is " + tensor.type);
  if (call.op->integerTypes.contains(type) && op->types.contains(tensor.type))
    op->integerTypes.insert(tensor.type);
  argument.pairing =
      matchShape(call, parameter, value, segmentOf(tensor.shape, value.segment), inferred);
}

Pairing Checker::matchShape(const CallStatement &call, const Declaration &declared,
                            const Expr &given, const Shape &shape, Inferred &inferred) {
  Shape wanted = declared.shape, have = shape;
  Pairing pairing = Pairing::Direct;
  if (!ranksFit(wanted, have)) {
    have = splitAxes(have);
    pairing = ranksFit(wanted, have) ? Pairing::Split : Pairing::Merge;
    if (pairing == Pairing::Merge)
      wanted = splitAxes(wanted);
    if (pairing == Pairing::Merge && starsOf(wanted) != starsOf(have))
      fail(given.loc, subjectOf(call, declared) + " is " + spell(declared.shape) + ", but " +
                          quote(given.name) + " is " + spell(shape));
  }

  // Axes pair up from the left until either side has a `*`, and likewise from the right.
  auto unify = [&](const Dim &want, const Dim &got) {
    if (!isSimple(want) || !isSimple(got) || got.first().name == Derived)
      return;
    const std::string &size = want.first().name;
    const Dim &known = size.empty() ? want : inferred.sizes.try_emplace(size, got).first->second;
    if (known != got && known.first().name.empty() == got.first().name.empty())
      fail(given.loc, subjectOf(call, declared) + " needs an axis of " + spell(known) + " where " +
                          quote(given.name) + " has one of " + spell(got));
  };
  bool aligned = starsOf(wanted) == starsOf(have);
  size_t common = std::min(wanted.size(), have.size());
  for (size_t i = 0; i < common && (aligned || (!wanted[i].star && !have[i].star)); ++i)
    unify(wanted[i], have[i]);
  for (size_t i = 0; i < common && !wanted.rbegin()[i].star && !have.rbegin()[i].star; ++i)
    unify(wanted.rbegin()[i], have.rbegin()[i]);

  // A `*` that takes plain axes stands for them in the callee's results.
  auto star = std::ranges::find_if(wanted, &Dim::star);
  auto before = star - wanted.begin(), after = wanted.end() - star - 1;
  if (star != wanted.end() && before + after <= std::ssize(have)) {
    Shape taken(have.begin() + before, have.end() - after);
    auto stars = std::ranges::count_if(have, &Dim::star);
    if (stars <= 1 && std::ranges::count_if(taken, &Dim::star) == stars)
      inferred.stars.try_emplace(star->first().name, taken);
  }
  return pairing;
}

void Checker::checkTarget(const CallStatement &call, const Declaration &result, Argument &target,
                          Inferred &inferred) {
  const Expr &value = target.value;
  Tensor *tensor = nullptr;
  if (tensors.contains(value.name) || value.segment >= 0) {
    tensor = &findTensor(value);
    if (tensor->role == Tensor::Role::Input)
      fail(value.loc, quote(value.name) + " is an input; declare it inout to write to it");
    target.pairing =
        matchShape(call, result, value, segmentOf(tensor->shape, value.segment), inferred);
  } else {
    Shape shape;
    for (Dim dim : result.shape) {
      if (auto taken = inferred.stars.find(dim.first().name); taken != inferred.stars.end()) {
        // Each becomes one plain axis, however the caller splits it.
        for (const Dim &axis : taken->second)
          shape.push_back(isSimple(axis) ? axis : Dim{{{Factor{Derived}}}});
        target.starAxes = starsOf(taken->second);
        continue;
      }
      for (auto &segment : dim.segments)
        for (Factor &factor : segment)
          if (auto known = inferred.sizes.find(factor.name); known != inferred.sizes.end())
            factor = known->second.first();
          else if (!factor.name.empty())
            factor.name = Derived;
      shape.push_back(dim);
    }
    const std::string &type = result.type.text;
    tensor = &declare({value.name, value.loc}, Tensor::Role::Temporary,
                      parseDType(type) ? type : inferred.types[type], shape);
  }
  for (size_t segment = 0; segment < tensor->coverage.size(); ++segment)
    if (value.segment < 0 || static_cast<size_t>(value.segment) == segment)
      tensor->coverage[segment].write({}, value.loc);
}

} // namespace kgen::ast
