// Turns an assignment into a nest.
#include "Instantiator.h"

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

std::vector<Size> Instantiator::extentsOf(const Frame &frame, const ast::Variable &variable) {
  auto spell = [](const std::vector<Size> &sizes) {
    std::string text;
    for (const Size &size : sizes)
      text += (text.empty() ? "" : " x ") + std::to_string(size.value);
    return text.empty() ? "no axes" : text;
  };
  std::optional<std::vector<Size>> agreed;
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

void Instantiator::bindVariable(const Frame &frame, size_t id) {
  const ast::Variable &variable = assignment->variables[id];
  extents[id] = extentsOf(frame, variable);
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
  for (size_t id = 0; id < statement.targetVariables; ++id)
    bindVariable(frame, id);

  Value value = scalar.toNumber(emitValue(frame, statement.value));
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
    if (subscript.kind == ExprKind::Variable) {
      llvm::append_range(subscripts, axes[subscript.id]);
    } else if (subscript.kind == ExprKind::Element) {
      subscripts.push_back(scalar.toNumber(emitValue(frame, subscript)));
      if (subscripts.back().getType().isF32())
        ast::fail(subscript.loc, "a subscript must be an integer, but " + quote(subscript.name) +
                                     " holds " +
                                     std::string(nameOf(frame.tensors.at(subscript.name).type)));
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
  return position ? position : scalar.integer(0, loc);
}

Value Instantiator::emitLoad(Frame &frame, const ast::Expr &access) {
  TensorView view = frame.tensors.at(access.name).segment(access.segment);
  Location loc = locate(access.loc);
  if (const ast::Expr *constant = view.constant) {
    Value value = constant->kind == ExprKind::Float ? scalar.real(constant->real, loc)
                                                    : scalar.integer(constant->integer, loc);
    if (view.typeIsOpen)
      return value;
    return scalar.convert(scalar.asStored(value, view.type),
                          kg::computeType(kg::toType(builder.getContext(), view.type)));
  }
  SmallVector<Value> subscripts = emitSubscripts(frame, access, view);
  if (auto tracked = frame.coverage.find(access.name); tracked != frame.coverage.end())
    tracked->second[std::max(access.segment, 0)].read(ast::Coverage::regionOf(access), access.loc);
  auto load = kg::LoadOp::create(builder, loc, valueOf(view, access.loc), subscripts);
  markTwins(load, view);
  return scalar.asStored(load, view.type);
}

Value Instantiator::emitReduction(Frame &frame, const ast::Expr &value) {
  Location loc = locate(value.loc);
  auto apply = [&](std::string_view name, ArrayRef<Value> operands) {
    return scalar.apply(name, operands, loc);
  };
  auto toFloat = [&](Value term) { return scalar.convert(term, builder.getF32Type()); };
  // Both turn the order round, and the second never overflows.
  if (value.name == "argmin")
    return emitReduce(frame, value, kg::Reduction::ArgMax, [&](Value term) {
      return term.getType().isF32() ? apply("u-", term)
                                    : apply("^", {term, scalar.integer(-1, loc)});
    });
  if (value.name == "logsumexp") {
    Value largest = emitReduce(frame, value, kg::Reduction::Max, toFloat);
    Value isFinite = apply("<", {apply("abs", largest), scalar.real(INFINITY, loc)});
    Value shift = apply("where", {isFinite, largest, scalar.real(0, loc)});
    Value total = emitReduce(frame, value, kg::Reduction::Sum,
                             [&](Value term) { return apply("exp", apply("-", {term, shift})); });
    return apply("+", {apply("log", total), shift});
  }
  kg::Reduction kind = kg::symbolizeReduction(value.name).value_or(kg::Reduction::Sum);
  bool isMoment = kind == kg::Reduction::Mean || kind == kg::Reduction::Var;
  return emitReduce(frame, value, kind,
                    [&](Value term) { return isMoment ? toFloat(term) : term; });
}

Value Instantiator::emitReduce(Frame &frame, const ast::Expr &value, kg::Reduction kind,
                               function_ref<Value(Value)> toTerm) {
  Location loc = locate(value.loc);
  ArrayRef<ast::Expr> binders = ArrayRef(value.operands).drop_back();
  bool bounded = llvm::any_of(binders, [](const ast::Expr &b) { return !b.operands.empty(); });
  SmallVector<Value> over, bounds;
  Size total;
  for (const ast::Expr &binder : binders) {
    bindVariable(frame, binder.id);
    llvm::append_range(over, axes[binder.id]);
    total = total * product(extents[binder.id]);
    for (const Size &extent : extents[binder.id]) {
      if (!bounded)
        break;
      Value bound = binder.operands.empty() ? emitSize(extent, loc)
                                            : scalar.toNumber(emitValue(frame, binder.operands[0]));
      if (bound.getType().isF32())
        ast::fail(binder.operands[0].loc,
                  "the bound of " + quote(binder.name) + " must be an integer");
      bounds.push_back(scalar.convert(bound, builder.getI64Type()));
    }
  }
  // A `*` size with no axes leaves nothing to reduce over but the one element.
  if (over.empty())
    over.push_back(newAxis(binders[0].name, 1, binders[0].loc));

  if (kind == kg::Reduction::ArgMax && total.value - 1 > INT32_MAX)
    ast::fail(value.loc, value.name + " is i32, so it cannot run over " +
                             std::to_string(total.value) + " elements");
  bool isExtreme = kind == kg::Reduction::Max || kind == kg::Reduction::Min;
  if (isGradient && isExtreme && total.value - 1 > INT32_MAX)
    ast::fail(value.loc, "the gradient of " + value.name +
                             " needs an argmax, which cannot run over " +
                             std::to_string(total.value) + " elements");
  Value body = toTerm(scalar.toNumber(emitValue(frame, value.operands.back())));
  return kg::ReduceOp::create(builder, loc, kind, body, over, bounds);
}

} // namespace kgen
