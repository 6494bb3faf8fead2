// Turns an assignment into a nest.
#include "Instantiator.h"

#include "kgen/Support/Error.h"

using namespace mlir;

namespace kgen {

using ast::quote;
using ExprKind = ast::Expr::Kind;

void Instantiator::spend(ast::Loc loc) {
  if (++steps > ast::MaxExpansion)
    ast::fail(loc, "with its calls expanded, the op has more than " +
                       ast::count(ast::MaxExpansion, "operation"));
}

void Instantiator::beginNest(const Frame &frame, ast::Loc loc) {
  if (++statements > ast::MaxStatements)
    ast::fail(loc, "with its calls expanded, the op has more than " +
                       ast::count(ast::MaxStatements, "statement"));
  builder.setInsertionPoint(function.front().getTerminator());
  nest = kg::NestOp::create(builder, locate(loc));
  NamedAttrList clause;
  for (const Frame *owner = &frame; owner; owner = owner->caller) {
    for (const auto &[name, value] : owner->op.schedule)
      clause.set(name.text,
                 value ? Attribute(builder.getI64IntegerAttr(*value)) : builder.getUnitAttr());
    if (!owner->op.schedule.empty())
      nest.setClauseLocAttr(locate(owner->op.scheduleLoc));
  }
  if (!clause.empty())
    nest.setClauseAttr(clause.getDictionary(builder.getContext()));
  builder.setInsertionPointToEnd(&nest.getRegion().front());
  axisNames.clear();
  heights.clear();
}

void Instantiator::endNest(const TensorView &target) {
  if (llvm::any_of(target.spans(), [](const Span &span) { return span.lengths()[0] == 0; }))
    nest.erase();
  else
    for (auto constant : llvm::make_early_inc_range(nest.getOps<arith::ConstantOp>()))
      if (constant->use_empty())
        constant.erase();
  nest = nullptr;
}

Value Instantiator::newAxis(const std::string &name, const Size &extent, ast::Loc loc) {
  std::string unique = name;
  while (!axisNames.emplace(unique, 1).second)
    unique = name + "_" + std::to_string(axisNames[name]++);
  return kg::AxisOp::create(builder, locate(loc), unique, attributeOf(extent));
}

SmallVector<Value> Instantiator::newAxes(const TensorView &view, ast::Loc loc) {
  SmallVector<Value> made;
  for (const std::vector<Axis> &group : subscriptsOf(view))
    for (const Axis &axis : group)
      made.push_back(newAxis("i" + std::to_string(made.size()), axis.extent, loc));
  return made;
}

std::vector<Size> Instantiator::extentsOf(const Frame &frame, const ast::Variable &variable) {
  auto spell = [](const std::vector<Size> &sizes) {
    std::string text;
    for (const Size &size : sizes)
      text += (text.empty() ? "" : " x ") + std::to_string(size.value);
    return text.empty() ? "no axes" : text;
  };
  std::optional<std::vector<Size>> agreed;
  if (variable.upper)
    try {
      const std::string &name = variable.name.text;
      Size extent = evaluate(*variable.upper, frame.sizes, table, name);
      if (variable.lower)
        extent =
            table.combine(name, {extent, evaluate(*variable.lower, frame.sizes, table, name) * -1});
      agreed = {extent.value < 0 ? 0 : extent};
    } catch (const ValueError &error) {
      ast::fail(variable.name.loc, error.what());
    }
  ast::Name open;
  for (const ast::Variable::Use &use : variable.uses) {
    const TensorView &view = frame.tensors.at(use.tensor);
    std::vector<Size> found;
    if (view.shapeIsOpen) {
      ast::Shape shape = ast::segmentOf(frame.op.findInput(use.tensor)->shape, use.segment);
      ast::Factor size = ast::splitAxes(shape)[use.position].first();
      open = {size.name, use.loc};
      if (!size.name.empty() && !frame.sizes.contains(size.name))
        continue;
      found = size.name.empty() ? std::vector<Size>{size.constant} : frame.sizes.at(size.name);
    } else {
      auto subscripts = subscriptsOf(view.segment(use.segment));
      for (const Axis &axis : subscripts[use.position])
        found.push_back(axis.extent);
    }
    if (!agreed)
      agreed = found;
    else if (!std::ranges::equal(found, *agreed, {}, &Size::value, &Size::value))
      ast::fail(use.loc, quote(variable.name.text) + " runs over " + spell(found) +
                             " here, but over " + spell(*agreed) + " before");
  }
  return agreed ? *agreed : frame.requireSize(open);
}

void Instantiator::bindVariable(Frame &frame, size_t id) {
  const ast::Variable &variable = assignment->variables[id];
  extents[id] = extentsOf(frame, variable);
  origins[id] = variable.lower ? emitValue(frame, *variable.lower) : Value();
  axes[id].clear();
  for (const Size &extent : extents[id]) {
    std::string suffix = extents[id].size() > 1 ? std::to_string(axes[id].size()) : "";
    axes[id].push_back(newAxis(variable.name.text + suffix, extent, variable.name.loc));
  }
}

void Instantiator::emit(Frame &frame, const ast::Assignment &statement) {
  const ast::Expr &target = statement.target;
  beginNest(frame, target.loc);
  assignment = &statement;
  axes.assign(statement.variables.size(), {});
  extents.assign(statement.variables.size(), {});
  origins.assign(statement.variables.size(), {});
  for (size_t id = 0; id < statement.targetVariables; ++id)
    bindVariable(frame, id);

  Value value = scalar.toNumber(emitValue(frame, statement.value));
  if (statement.adds)
    return emitAddition(frame, target, value);
  auto isTarget = [&](const ast::Declaration &result) { return result.name.text == target.name; };
  if (statement.declares)
    declareTemporary(frame, statement, value.getType());
  else if (!frame.op.findInput(target.name) && llvm::none_of(frame.op.results, isTarget))
    widenTemporary(frame.tensors.at(target.name), value.getType(), target);
  TensorView view = frame.tensors.at(target.name).segment(target.segment);
  store(value, view, emitSubscripts(frame, target, view), target.loc);
  if (auto tracked = frame.coverage.find(target.name); tracked != frame.coverage.end())
    tracked->second[std::max(target.segment, 0)].write(ast::Coverage::regionOf(target), target.loc);
  endNest(view);
}

void Instantiator::declareTemporary(Frame &frame, const ast::Assignment &statement, Type type) {
  const ast::Expr &target = statement.target;
  TensorView view{.type = ScalarBuilder::dtypeOf(type)};
  for (auto [subscript, implied] : llvm::zip(target.operands, statement.impliedExtents)) {
    TensorView::Dim &dim = view.dims.emplace_back();
    for (const Size &extent :
         subscript.kind == ExprKind::Variable ? extents[subscript.id] : std::vector<Size>{implied})
      dim.spans.push_back({{{extent}}});
    dim.star = dim.spans.size() != 1;
  }
  allocate(view, {target.name, target.loc});
  frame.tensors[target.name] = std::move(view);
  track(frame, target.name);
}

/// A temporary written in parts takes the widest of their types.
void Instantiator::widenTemporary(TensorView &view, Type type, const ast::Expr &target) {
  Type old = kg::toType(builder.getContext(), view.type), wide = ScalarBuilder::join(old, type);
  if (wide == old)
    return;
  view.type = ScalarBuilder::dtypeOf(wide);
  view.root.setType(typeOf(view, 16));
  OpBuilder::InsertionGuard guard(builder);
  for (Operation *user : view.root.getUsers()) {
    auto earlier = dyn_cast<kg::StoreOp>(user);
    if (!earlier)
      ast::fail(target.loc, quote(target.name) + " was already read as integers, so it cannot " +
                                "hold " + std::string(nameOf(view.type)) + " here");
    builder.setInsertionPoint(earlier);
    earlier.getValueMutable().assign(scalar.convert(earlier.getValue(), wide));
  }
}

void Instantiator::store(Value value, const TensorView &target, ValueRange subscripts,
                         ast::Loc loc) {
  Type storage = kg::toType(builder.getContext(), target.type);
  value = scalar.asStored(value, target.type);
  // By way of f32, an integer would be rounded twice.
  bool rounds = target.rounds || (storage.isBF16() && !value.getType().isF32());
  value = rounds ? kg::RoundOp::create(builder, locate(loc), scalar.toNumber(value), storage)
                 : scalar.convert(value, kg::computeType(storage));
  markTwins(kg::StoreOp::create(builder, locate(loc), value, valueOf(target, loc), subscripts),
            target);
}

SmallVector<Value> Instantiator::emitSubscripts(Frame &frame, const ast::Expr &access,
                                                const TensorView &view) {
  SmallVector<Value> subscripts;
  for (auto [subscript, group] : llvm::zip(access.operands, subscriptsOf(view))) {
    // A variable that was given its extent may run over more or less than a load's axis.
    if (subscript.kind == ExprKind::Variable &&
        (!assignment->variables[subscript.id].upper || &access == &assignment->target ||
         extents[subscript.id][0] == group[0].extent)) {
      llvm::append_range(subscripts, axes[subscript.id]);
    } else if (subscript.kind != ExprKind::Integer) {
      subscripts.push_back(scalar.toNumber(emitValue(frame, subscript)));
      if (subscripts.back().getType().isF32())
        ast::fail(subscript.loc,
                  "a subscript must be an integer, but " +
                      (subscript.kind == ExprKind::Element
                           ? quote(subscript.name) + " holds " +
                                 std::string(nameOf(frame.tensors.at(subscript.name).type))
                           : "this is a float"));
    } else if (subscript.integer >= group[0].extent.value) {
      ast::fail(subscript.loc, "subscript " + std::to_string(subscript.integer) +
                                   " is out of range for an axis of extent " +
                                   std::to_string(group[0].extent.value));
    } else {
      // Along a broadcast axis all elements are one, and CSE should see that. Their gradients
      // differ.
      bool alike = group[0].stride == 0 && view.twins.empty();
      subscripts.push_back(arith::ConstantIndexOp::create(builder, locate(subscript.loc),
                                                          alike ? 0 : subscript.integer));
    }
  }
  return subscripts;
}

size_t Instantiator::heightOf(Value value) {
  size_t height = heights.lookup(value);
  if (height || !value.getDefiningOp())
    return height;
  for (Value operand : value.getDefiningOp()->getOperands())
    height = std::max(height, heightOf(operand));
  return heights[value] = height + 1;
}

Value Instantiator::emitValue(Frame &frame, const ast::Expr &value, ValueRange arguments) {
  spend(value.loc);
  // Both this recursion and those that later follow the IR's chains must fit on the stack.
  Value result =
      ++depth > ast::MaxExpandedNesting ? Value() : emitOperation(frame, value, arguments);
  if (!result || heightOf(result) > ast::MaxExpandedNesting)
    ast::fail(value.loc, "with its calls expanded, this expression is nested more than " +
                             std::to_string(ast::MaxExpandedNesting) + " deep");
  --depth;
  return result;
}

Value Instantiator::emitOperation(Frame &frame, const ast::Expr &value, ValueRange arguments) {
  Location loc = locate(value.loc);
  switch (value.kind) {
  case ExprKind::Integer:
    return scalar.integer(value.integer, loc);
  case ExprKind::Float:
    return scalar.real(value.real, loc);
  case ExprKind::Variable:
    return emitPosition(value.id, loc);
  case ExprKind::Size:
    return emitSize(product(frame.requireSize({value.name, value.loc})), loc);
  case ExprKind::Scalar:
    return emitScalar(frame.scalars.at(value.name), value);
  case ExprKind::FnArgument:
    return arguments[value.id];
  case ExprKind::Element:
    return emitLoad(frame, value);
  case ExprKind::Pad:
    return emitLoad(frame, value.operands[0], &value.operands[1]);
  case ExprKind::Reduce:
    return emitReduction(frame, value);
  default:
    break;
  }
  SmallVector<Value> operands;
  for (const ast::Expr &operand : value.operands)
    operands.push_back(emitValue(frame, operand, arguments));
  if (value.kind == ExprKind::Cast)
    return scalar.cast(operands[0], frame.requireType({value.name, value.loc}), loc);
  ast::Function callee = value.function ? value.function : frame.functions.at(value.name);
  if (callee.builtin && callee.builtin->needsIntegers &&
      llvm::any_of(operands, [](Value operand) { return operand.getType().isF32(); }))
    ast::refuseFloat(*callee.builtin, value.loc);
  if (callee.builtin)
    return scalar.apply(callee.builtin->name, operands, loc);
  return emitValue(frame, callee.defined->body, operands);
}

Value Instantiator::emitScalar(const Frame::Scalar &parameter, const ast::Expr &use) {
  Value value = parameter.argument;
  if (!value) {
    value = scalar.toNumber(emitValue(*parameter.scope, *parameter.value));
    if (isInteger(parameter.type) && value.getType().isF32())
      ast::fail(parameter.value->loc, quote(use.name) + " takes an integer");
  }
  Type type = kg::toType(builder.getContext(), parameter.type);
  if (type == kg::computeType(type))
    return scalar.convert(value, type);
  return scalar.cast(value, parameter.type, locate(use.loc));
}

Value Instantiator::emitSize(const Size &size, Location loc) {
  if (size.isStatic())
    return scalar.integer(size.value, loc);
  return arith::IndexCastOp::create(builder, loc, scalar.integerType(size.value),
                                    kg::ExtentOp::create(builder, loc, attributeOf(size)));
}

/// Over a `*` axis, the position is counted in row-major order.
Value Instantiator::emitPosition(size_t variable, Location loc) {
  Type type = scalar.integerType(product(extents[variable]).value - 1);
  Value position;
  for (auto [axis, extent] : llvm::zip(axes[variable], extents[variable])) {
    Value digit = arith::IndexCastOp::create(builder, loc, type, axis);
    if (position)
      digit = scalar.apply("+", {scalar.apply("*", {position, emitSize(extent, loc)}, loc), digit},
                           loc);
    position = digit;
  }
  if (origins[variable])
    return scalar.apply("+", {position, origins[variable]}, loc);
  return position ? position : scalar.integer(0, loc);
}

Value Instantiator::emitLoad(Frame &frame, const ast::Expr &access, const ast::Expr *padding) {
  TensorView view = frame.tensors.at(access.name).segment(access.segment);
  Location loc = locate(access.loc);
  SmallVector<Value> subscripts;
  if (view.root || (padding && !view.shapeIsOpen))
    subscripts = emitSubscripts(frame, access, view);
  Value value;
  if (const ast::Expr *constant = view.constant) {
    value = constant->kind == ExprKind::Float ? scalar.real(constant->real, loc)
                                              : scalar.integer(constant->integer, loc);
    if (!view.typeIsOpen)
      value = scalar.convert(scalar.asStored(value, view.type),
                             kg::computeType(kg::toType(builder.getContext(), view.type)));
  } else {
    if (auto tracked = frame.coverage.find(access.name); tracked != frame.coverage.end())
      tracked->second[std::max(access.segment, 0)].read(ast::Coverage::regionOf(access),
                                                        access.loc);
    auto load = kg::LoadOp::create(builder, loc, valueOf(view, access.loc), subscripts);
    load.setPadded(padding != nullptr);
    markTwins(load, view);
    value = scalar.asStored(load, view.type);
  }
  if (!padding)
    return value;

  // A load that stays bare can be a GEMM's operand, and be copied with no arithmetic.
  bool isZero = padding->kind == ExprKind::Integer
                    ? padding->integer == 0
                    : padding->kind == ExprKind::Float && value.getType().isF32() &&
                          padding->real == 0 && !std::signbit(padding->real);
  if (isZero && view.root)
    return value;
  Value inside = scalar.integer(1, loc);
  auto *subscript = subscripts.begin();
  for (const std::vector<Axis> &group : subscriptsOf(view))
    for (const Axis &axis : group)
      if (Value at = *subscript++; !at.getType().isIndex())
        for (Value test : {scalar.apply(">=", {at, scalar.integer(0, loc)}, loc),
                           scalar.apply("<", {at, emitSize(axis.extent, loc)}, loc)})
          inside = scalar.apply("and", {inside, test}, loc);
  return scalar.apply("where", {inside, value, emitValue(frame, *padding)}, loc);
}

} // namespace kgen
