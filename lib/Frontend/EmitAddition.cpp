// Turns `+=` into two statements. The first sums what goes to each element, in a temporary. The
// second adds that to the tensor, and rounds once.
#include "Instantiator.h"

#include "kgen/Analysis/Axes.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace kgen {

TensorView Instantiator::allocateLike(const TensorView &like, DType type, const ast::Name &name) {
  TensorView view{.type = type, .dims = like.dims, .rounds = like.rounds};
  allocate(view, name);
  return view;
}

void Instantiator::emitAddition(Frame &frame, const ast::Expr &target, Value added) {
  Location loc = locate(target.loc);
  TensorView before = frame.tensors.at(target.name), part = before.segment(target.segment);
  Type held = kg::toType(builder.getContext(), before.type);
  Type type = ScalarBuilder::join(kg::computeType(held), added.getType());

  if (auto tracked = frame.coverage.find(target.name); tracked != frame.coverage.end())
    for (const ast::Coverage &segment : tracked->second)
      segment.read({}, target.loc);

  // The temporary has no axis where the target has a constant.
  SmallVector<Value> subscripts = emitSubscripts(frame, target, part), varying;
  auto constants = llvm::map_to_vector(subscripts, [](Value subscript) {
    return subscript.getType().isIndex() ? getConstantIntValue(subscript) : std::nullopt;
  });
  TensorView sums{.type = ScalarBuilder::dtypeOf(type)};
  size_t place = 0;
  for (const std::vector<Axis> &group : subscriptsOf(part))
    for (const Axis &axis : group) {
      Value subscript = subscripts[place];
      if (constants[place++])
        continue;
      if (subscript.getType().isIndex() && llvm::is_contained(varying, subscript))
        subscript = arith::IndexCastOp::create(builder, loc, builder.getI64Type(), subscript);
      varying.push_back(subscript);
      sums.dims.push_back({{Span{{{axis.extent}}}}});
    }
  allocate(sums, {target.name + ".added", target.loc});
  added = scalar.convert(added, type);
  // An omitted tensor is the same subscript at all its points.
  Axes all;
  for (size_t id = 0; id < assignment->targetVariables; ++id)
    all = unite(all, axes[id]);
  if (Axes unseen = subtract(all, FreeAxes().of(varying)); !unseen.empty())
    added = kg::ReduceOp::create(builder, loc, kg::Reduction::Sum, added, unseen, ValueRange(),
                                 ValueRange());
  kg::StoreOp::create(builder, loc, added, sums.root, varying)
      .setSums(llvm::any_of(varying, [](Value each) { return !each.getType().isIndex(); }));
  endNest(part);

  // Any other tensor is written once, so the sum is a new one that takes over its name.
  bool isInout = frame.op.findInput(target.name) != nullptr;
  bool keepsType = held != kg::computeType(held) ||
                   llvm::any_of(frame.op.results, [&](const ast::Declaration &result) {
                     return result.name.text == target.name;
                   });
  TensorView after = isInout ? before
                             : allocateLike(before, keepsType ? before.type : sums.type,
                                            {target.name, target.loc});
  for (int segment = 0; std::cmp_less(segment, before.segmentCount()); ++segment) {
    TensorView from = before.segment(segment), to = after.segment(segment);
    if (segment != std::max(target.segment, 0)) {
      if (!isInout)
        copy(frame, from, to, target.loc);
      continue;
    }
    beginNest(frame, target.loc);
    SmallVector<Value> at = newAxes(from, target.loc), own, conditions;
    for (auto [axis, constant] : llvm::zip(at, constants)) {
      if (!constant) {
        own.push_back(axis);
        continue;
      }
      Value index = arith::ConstantIndexOp::create(builder, loc, *constant);
      if (isInout)
        axis = index;
      else
        conditions.push_back(
            arith::CmpIOp::create(builder, loc, arith::CmpIPredicate::eq, axis, index));
    }
    Value old =
        scalar.asStored(kg::LoadOp::create(builder, loc, valueOf(from, target.loc), at), from.type);
    Value sum = scalar.apply("+", {old, kg::LoadOp::create(builder, loc, sums.root, own)}, loc);
    for (Value condition : conditions)
      sum = scalar.apply("where", {condition, sum, old}, loc);
    store(sum, to, at, target.loc);
    endNest(to);
  }
  frame.tensors[target.name] = std::move(after);
}

} // namespace kgen
