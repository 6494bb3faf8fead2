// Checks signatures and assignments.
#include "Checker.h"

#include <algorithm>

namespace kgen::ast {

using Kind = Expr::Kind;

namespace {

bool areAlike(const Expr &a, const Expr &b) {
  return a.kind == b.kind && a.name == b.name && a.segment == b.segment && a.integer == b.integer &&
         std::ranges::equal(a.operands, b.operands, areAlike);
}

/// Whether `value` is `element` with terms added or taken away.
bool addsTo(const Expr &value, const Expr &element) {
  if (value.kind != Kind::Apply || (value.name != "+" && value.name != "-"))
    return areAlike(value, element);
  return addsTo(value.operands[0], element) ||
         (value.name == "+" && addsTo(value.operands[1], element));
}

/// Whether a variable of a target is only in subscripts that are read from tensors.
bool mayRepeat(const Assignment &statement) {
  std::set<size_t> plain;
  for (const Expr &subscript : statement.target.operands)
    if (subscript.kind == Kind::Variable)
      plain.insert(subscript.id);
  return plain.size() < statement.targetVariables;
}

} // namespace

void check(File &file) {
  std::vector<Definition *> chain;
  for (Fn &fn : file.fns)
    Checker::run(fn, chain);
  for (Op &op : file.ops)
    Checker::run(op, chain);
}

void Checker::check(Fn &node) {
  fn = &node;
  std::set<std::string> seen;
  for (const Name &argument : fn->arguments)
    if (!seen.insert(argument.text).second)
      fail(argument.loc, quote(argument.text) + " is declared twice");
  checkValue(fn->body);
}

void Checker::check(Op &node) {
  op = &node;
  // Sizes and types come first, so that a parameter that shares a name with one is always caught.
  for (const auto *list : {&op->inputs, &op->results})
    for (const Declaration &declaration : *list)
      checkShape(declaration);
  checkDefinedSizes();
  std::set<std::string> seen;
  for (auto *list : {&op->inputs, &op->results})
    for (Declaration &declaration : *list) {
      if (!seen.insert(declaration.name.text).second)
        fail(declaration.name.loc, quote(declaration.name.text) + " is declared twice");
      checkDeclaration(declaration, list == &op->results);
    }
  if (op->results.empty() && std::ranges::none_of(op->inputs, &Declaration::inout))
    fail(op->name.loc, quote(op->name.text) + " has no result and no inout tensor");
  checkClauses();

  for (auto &statement : op->body)
    std::visit([&](auto &kind) { checkStatement(kind); }, statement);
  for (const auto &[name, tensor] : tensors)
    for (const Coverage &segment : tensor.coverage)
      segment.requireComplete(tensor.loc);

  for (const Declaration &input : op->inputs) {
    Parameter parameter{input.name.text, input.kind, input.inout, input.fallback.has_value()};
    if (input.fallback) {
      checkFallback(input);
      parameter.scalarDefault = input.fallback->real;
      if (input.fallback->kind == Kind::Integer && numberOf(input.type.text) == Number::Float)
        parameter.scalarDefault = static_cast<double>(input.fallback->integer);
      else if (input.fallback->kind == Kind::Integer)
        parameter.scalarDefault = input.fallback->integer;
    }
    op->parameters.push_back(parameter);
  }
}

void Checker::checkShape(const Declaration &declaration) {
  if (declaration.kind == Parameter::Kind::Function)
    return;
  const auto &[name, loc] = declaration.name;
  const auto &[type, typeLoc] = declaration.type;
  if (!parseDType(type)) {
    // Without this rule a misspelt type, such as f64, would silently become a variable.
    if (type[0] < 'A' || type[0] > 'Z')
      fail(typeLoc, "unknown type " + quote(type) +
                        "; the types are f32 f16 bf16 f8e4m3 f8e5m2 f8e4m3fnuz f8e5m2fnuz i8 i32 "
                        "i64, and a type variable starts with a capital letter");
    op->types.insert(type);
  }
  const Shape &shape = declaration.shape;
  if (std::ranges::count_if(shape, &Dim::star) > 1)
    fail(loc, quote(name) + " has more than one '*' axis");
  if (std::ranges::count_if(shape, [](const Dim &dim) { return dim.segments.size() > 1; }) > 1)
    fail(loc, quote(name) + " has more than one '+' axis");
  if (segmentCount(shape) > MaxRank)
    fail(loc, quote(name) + " has more than " + count(MaxRank, "segment"));
  for (size_t segment = 0; segment < segmentCount(shape); ++segment)
    for (const Dim &axis : splitAxes(segmentOf(shape, static_cast<int>(segment)))) {
      const std::string &size = axis.first().name;
      if (!size.empty() && op->sizes.try_emplace(size, axis.star).first->second != axis.star)
        fail(loc, "size " + quote(size) + " is used both with and without '*'");
    }
}

void Checker::requireFreeName(const Name &name) const {
  if (op->sizes.contains(name.text))
    fail(name.loc, quote(name.text) + " is already the name of a size");
  if (op->types.contains(name.text) || (parseDType(name.text) && isTaken(name.text)))
    fail(name.loc, quote(name.text) + " is already the name of a type");
}

void Checker::checkDeclaration(Declaration &declaration, bool isResult) {
  const auto &[name, loc] = declaration.name;
  requireFreeName(declaration.name);
  if (op->sizes.contains(declaration.type.text))
    fail(declaration.type.loc, quote(declaration.type.text) + " names both a type and a size");
  bool isTensor = declaration.kind == Parameter::Kind::Tensor;
  if (!isTensor && (isResult || declaration.inout))
    fail(loc, quote(name) + " is written, so it must be a tensor; one with no axes is f32[]");
  if (isResult && declaration.inout)
    fail(loc, "a result cannot be inout; make " + quote(name) + " a parameter");
  if (declaration.fallback && (isResult || declaration.inout))
    fail(declaration.fallback->loc, quote(name) + " is written, so it cannot have a default");
  if (isResult)
    op->resultNames.push_back(name);
  using enum Tensor::Role;
  Tensor::Role role = declaration.inout ? Inout : Input;
  if (isTensor)
    declare(declaration.name, isResult ? Output : role, declaration.type.text, declaration.shape);
}

void Checker::checkFallback(const Declaration &declaration) {
  const Expr &value = *declaration.fallback;
  std::string subject = "the default of " + quote(declaration.name.text);
  if (declaration.kind == Parameter::Kind::Function) {
    if (value.kind != Kind::Name || value.segment >= 0)
      fail(value.loc, subject + " must be the name of a function");
    size_t arity = findFunction(value.name, value.loc).arity();
    if (declaration.arity && arity != *declaration.arity)
      fail(value.loc, quote(value.name) + " takes " + count(arity, "argument") + ", but " +
                          quote(declaration.name.text) + " is called with " +
                          std::to_string(*declaration.arity));
    return;
  }
  if (value.kind != Kind::Integer && value.kind != Kind::Float)
    fail(value.loc, subject + " must be a number");
  std::optional<DType> type = parseDType(declaration.type.text);
  if (!type || !isInteger(*type))
    return;
  int64_t highest = INT64_MAX >> (64 - 8 * bytesOf(*type)), lowest = -highest - 1;
  if (type == DType::U8 || type == DType::Bool)
    lowest = 0, highest = type == DType::U8 ? UINT8_MAX : 1;
  if (value.kind == Kind::Float || value.integer > highest || value.integer < lowest)
    fail(value.loc, subject + " must be an integer that fits " + declaration.type.text);
}

void Checker::checkClauses() {
  for (const Name &size : op->dynamic) {
    if (!op->sizes.contains(size.text))
      fail(size.loc, quote(size.text) + " is not a size of " + quote(op->name.text));
    if (std::ranges::count(op->dynamicSizes, size.text))
      fail(size.loc, quote(size.text) + " is listed twice");
    op->dynamicSizes.push_back(size.text);
  }
  auto isDynamic = [&](const std::string &size) {
    return std::ranges::count(op->dynamicSizes, size) > 0;
  };
  for (const DefinedSize &size : op->definedSizes)
    if (!isDynamic(size.name.text) && std::ranges::any_of(size.sources, isDynamic))
      op->dynamicSizes.push_back(size.name.text);
  std::set<std::string> seen;
  for (const Op::Field &field : op->schedule)
    if (!seen.insert(field.name.text).second)
      fail(field.name.loc, quote(field.name.text) + " is listed twice");
}

Checker::Tensor &Checker::declare(const Name &name, Tensor::Role role, const std::string &type,
                                  const Shape &shape) {
  if (role == Tensor::Role::Temporary) {
    requireFreeName(name);
    if (op->findInput(name.text))
      fail(name.loc, quote(name.text) + " is a parameter, and not a tensor that can be written");
  }
  Tensor &tensor = tensors.emplace(name.text, Tensor{role, name.loc, type, shape}).first->second;
  size_t segments = segmentCount(shape);
  for (size_t segment = 0; segment < segments; ++segment) {
    std::vector<int64_t> known;
    for (const Dim &axis : splitAxes(segmentOf(shape, static_cast<int>(segment))))
      known.push_back(axis.first().name.empty() ? axis.first().constant : Coverage::Unknown);
    if (known.size() > MaxRank)
      fail(name.loc, quote(name.text) + " has more than " + count(MaxRank, "axis", "axes"));
    if (role == Tensor::Role::Output || role == Tensor::Role::Temporary)
      tensor.coverage.emplace_back(name.text + (segments > 1 ? "." + std::to_string(segment) : ""),
                                   known);
  }
  return tensor;
}

/// Every name among a target's subscripts, those of an indexed store too, is a variable.
void Checker::bindTarget(Expr &access, bool exactlyOnce) {
  for (Expr &subscript : access.operands) {
    if (subscript.kind == Kind::Element && exactlyOnce)
      fail(subscript.loc, "only an inout tensor can be written at subscripts read from a tensor; "
                          "any other can be written whole, and then added to with '+='");
    if (subscript.kind == Kind::Element)
      bindTarget(subscript, false);
    bool givesExtent = subscript.kind == Kind::Apply && subscript.name == "<" &&
                       subscript.operands[0].kind == Kind::Name && &access == &assignment->target;
    if (!givesExtent && subscript.kind != Kind::Name) {
      if (subscript.kind != Kind::Element && subscript.kind != Kind::Integer)
        fail(subscript.loc, "a subscript on the left must be an index variable, an integer "
                            "constant or an element of an integer tensor; only loads take "
                            "index arithmetic, so compute it in a temporary first");
      continue;
    }
    const std::string &name = (givesExtent ? subscript.operands[0] : subscript).name;
    auto same = [&](const Variable &other) { return other.name.text == name; };
    if (std::ranges::none_of(assignment->variables, same))
      givesExtent ? bindWithExtent(subscript) : bindVariable(subscript);
    else if (exactlyOnce || givesExtent)
      fail(subscript.loc, quote(name) + " is repeated, so only a diagonal of " +
                              quote(assignment->target.name) + " would be written");
  }
}

void Checker::checkStatement(Assignment &statement) {
  assignment = &statement;
  extents.clear();
  Expr &target = statement.target;
  auto known = tensors.find(target.name);
  bool isNew = known == tensors.end() && target.segment < 0;
  if (isNew && statement.adds)
    fail(target.loc, quote(target.name) + " must be written with '=' before '+=' can add to it");
  if (!isNew && findTensor(target).role == Tensor::Role::Input)
    fail(target.loc, quote(target.name) + " is an input; declare it inout to write to it");
  bool exactlyOnce = !statement.adds && (isNew || known->second.role != Tensor::Role::Inout);
  if (statement.adds)
    for (const Coverage &segment : known->second.coverage)
      segment.read({}, target.loc);

  bindTarget(target, exactlyOnce);
  statement.targetVariables = statement.variables.size();

  if (!isNew)
    checkSubscripts(target, known->second);
  Number number = checkValue(statement.value);
  if (!isNew && !statement.adds && op->warning.empty() && mayRepeat(statement) &&
      addsTo(statement.value, target))
    op->warning = op->name.text + ", line " + std::to_string(target.loc.line) +
                  ": where subscripts repeat, only one update of " + quote(target.name) +
                  " is kept. To add them all, write '+='";
  if (isNew)
    declareTemporary(statement, number);
  else if (known->second.role == Tensor::Role::Temporary && number != numberOf(known->second.type))
    known->second.type.clear();
  if (exactlyOnce)
    findTensor(target).coverage[std::max(target.segment, 0)].write(Coverage::regionOf(target),
                                                                   target.loc);
  assignment = nullptr;
  visible.clear();
}

void Checker::declareTemporary(Assignment &statement, Number number) {
  Expr &target = statement.target;
  std::vector<int64_t> implied(target.operands.size(), 0);
  for (const auto &other : op->body) {
    const auto *write = std::get_if<Assignment>(&other);
    if (!write || write->target.name != target.name)
      continue;
    for (size_t i = 0; i < std::min(implied.size(), write->target.operands.size()); ++i)
      if (const Expr &subscript = write->target.operands[i]; subscript.kind == Kind::Integer)
        implied[i] = std::max(implied[i], std::min<int64_t>(subscript.integer, INT32_MAX) + 1);
  }
  Shape shape;
  for (size_t i = 0; i < implied.size(); ++i) {
    const Expr &subscript = target.operands[i];
    shape.push_back(subscript.kind != Kind::Integer ? extentOf(subscript.id)
                                                    : Dim{{{Factor{"", implied[i]}}}});
  }
  statement.declares = true;
  statement.impliedExtents = implied;
  // The target's own subscripts say nothing about extents, so their uses are not kept.
  std::vector<Variable> variables = statement.variables;
  checkSubscripts(target, declare({target.name, target.loc}, Tensor::Role::Temporary,
                                  number == Number::Float ? "f32" : "", shape));
  statement.variables = std::move(variables);
}

} // namespace kgen::ast
