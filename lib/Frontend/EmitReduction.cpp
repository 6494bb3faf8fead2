// Turns a reduction into `kg.reduce` ops.
#include "Instantiator.h"

using namespace mlir;

namespace kgen {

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
  // Bounds that give a variable its extent have no more to do.
  auto lowerOf = [&](const ast::Expr &binder) {
    return assignment->variables[binder.id].lower ? nullptr : binder.lowerBound();
  };
  auto upperOf = [&](const ast::Expr &binder) {
    return assignment->variables[binder.id].upper ? nullptr : binder.upperBound();
  };
  bool hasStarts = llvm::any_of(binders, lowerOf);
  bool hasBounds = hasStarts || llvm::any_of(binders, upperOf);
  SmallVector<Value> over, starts, bounds;
  Size total;
  for (const ast::Expr &binder : binders) {
    bindVariable(frame, binder.id);
    llvm::append_range(over, axes[binder.id]);
    total = total * product(extents[binder.id]);
    auto emitOr = [&](const ast::Expr *bound, const Size &fallback) {
      return bound ? emitBound(frame, binder, *bound)
                   : scalar.convert(emitSize(fallback, loc), builder.getI64Type());
    };
    for (const Size &extent : extents[binder.id]) {
      if (hasStarts)
        starts.push_back(emitOr(lowerOf(binder), 0));
      if (hasBounds)
        bounds.push_back(emitOr(upperOf(binder), extent));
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
  Value result = kg::ReduceOp::create(builder, loc, kind, body, over, bounds, starts);
  if (Value origin = origins[binders[0].id];
      origin && kind == kg::Reduction::ArgMax && binders.size() == 1 && total.value > 0)
    return scalar.convert(scalar.apply("+", {result, origin}, loc), builder.getI32Type());
  return result;
}

Value Instantiator::emitBound(Frame &frame, const ast::Expr &binder, const ast::Expr &bound) {
  Location loc = locate(bound.loc);
  Value value = scalar.toNumber(emitValue(frame, bound.operands[0]));
  if (value.getType().isF32())
    ast::fail(bound.operands[0].loc,
              "the bound of " + ast::quote(binder.name) + " must be an integer");
  // No axis is this long, so nothing below wraps round.
  constexpr int64_t Far = int64_t{1} << 62;
  bool steps = bound.name == "<=" || bound.name == ">";
  if (steps && value.getType().isInteger(64))
    value = scalar.apply("minimum", {value, scalar.integer(Far, loc)}, loc);
  value = scalar.convert(value, builder.getI64Type());
  return steps ? scalar.apply("+", {value, scalar.integer(1, loc)}, loc) : value;
}

} // namespace kgen
