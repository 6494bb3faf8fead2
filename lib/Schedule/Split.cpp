#include "kgen/Schedule/Split.h"

#include "kgen/Analysis/Range.h"
#include "kgen/Schedule/Reduce.h"

using namespace mlir;

namespace kgen {
namespace {

std::optional<kg::Reduction> reductionOf(Operation *op) {
  if (auto reduce = dyn_cast<kg::ReduceOp>(op))
    return reduce.getKind();
  if (auto merge = dyn_cast<kg::MergeOp>(op))
    return merge.getKind();
  return std::nullopt;
}

kg::TensorType partialsType(Type element, ArrayRef<Value> kept, int64_t partials, bool sideBySide) {
  SmallVector<kg::SizeAttr> shape =
      llvm::map_to_vector(kept, [](Value axis) { return extentOf(axis); });
  MLIRContext *context = element.getContext();
  auto count = kg::SizeAttr::get(context, partials);
  SmallVector<kg::SizeAttr> strides(kg::TensorType::getDense(element, shape).getStrides());
  for (kg::SizeAttr &stride : strides)
    stride = stride * (sideBySide ? partials : 1);
  shape.push_back(count);
  strides.push_back(sideBySide ? kg::SizeAttr::get(context, 1) : extentOf(context, kept));
  return kg::TensorType::get(context, element, shape, strides, 16);
}

/// Returns a copy of the nest in a new group, which also gets the other nests. The nest itself is
/// left with no stores.
kg::NestOp moveStoresToNextLaunch(Problem &problem, ArrayRef<Value> kept, IRMapping &copies) {
  kg::NestOp nest = problem.nest;
  auto group = cast<kg::GroupOp>(nest->getParentOp());
  OpBuilder builder(group);
  builder.setInsertionPointAfter(group);
  auto next = kg::GroupOp::create(builder, group.getLoc());
  builder.setInsertionPointToEnd(next.getBody());
  auto rest = cast<kg::NestOp>(builder.clone(*nest, copies));
  rest.removeClauseAttr();
  rest.removeClauseLocAttr();
  // Every merge names all the kept axes, even that of a reduction which comes before some of them.
  for (Value axis : llvm::reverse(kept))
    if (Operation *copy = copies.lookup(axis).getDefiningOp(); copy != &rest.getBody()->front())
      copy->moveBefore(&rest.getBody()->front());
  for (kg::NestOp other : group.getNests())
    if (other != nest)
      other->moveBefore(next.getBody(), next.getBody()->end());
  for (Operation *store : problem.structure.stores)
    store->erase();
  return rest;
}

Value allocatePartials(OpBuilder &builder, Location loc, kg::TensorType type) {
  auto partials = kg::AllocOp::create(builder, loc, type, "partials");
  partials->setAttr(kg::ReasonKey, builder.getStringAttr(
                                       "the reduction is split between blocks, to fill the GPU"));
  return partials;
}

} // namespace

Operation *varianceBeside(Operation *mean, ArrayRef<Operation *> ops) {
  if (reductionOf(mean) != kg::Reduction::Mean)
    return nullptr;
  const auto *found = llvm::find_if(ops, [&](Operation *other) {
    return reductionOf(other) == kg::Reduction::Var && other->getOperand(0) == mean->getOperand(0);
  });
  return found == ops.end() ? nullptr : *found;
}

void splitBetweenLaunches(Problem &problem, ArrayRef<kg::ReduceOp> reductions, int64_t partials,
                          bool sideBySide) {
  kg::NestOp nest = problem.nest;
  auto group = cast<kg::GroupOp>(nest->getParentOp());
  Axes kept = sortLike(largestOf(accessesOf(problem.structure.stores)), problem.structure.kept);

  IRMapping copies;
  kg::NestOp rest = moveStoresToNextLaunch(problem, kept, copies);
  OpBuilder builder(group);
  Ranges ranges;
  DenseMap<Operation *, SmallVector<Value>> states;
  for (kg::ReduceOp reduce : reductions) {
    Location loc = reduce.getLoc();
    auto alike = llvm::to_vector_of<Operation *>(
        llvm::make_filter_range(reductions, [&](kg::ReduceOp other) {
          return llvm::equal(other->getOperands(), reduce->getOperands());
        }));
    Operation *variance = varianceBeside(reduce, alike);
    kg::ReduceOp owner = variance ? cast<kg::ReduceOp>(variance) : reduce;
    SmallVector<Value> &fields = states[owner];
    if (fields.empty()) {
      builder.setInsertionPoint(group);
      SmallVector<Type> types = stateOf(owner.getKind(), owner.getValue().getType());
      types.append(needsResidue(owner), owner.getValue().getType());
      for (Type type : types)
        fields.push_back(
            allocatePartials(builder, loc, partialsType(type, kept, partials, sideBySide)));
      builder.setInsertionPointToEnd(nest.getBody());
      kg::PartialOp::create(builder, loc, owner, fields, kept);
    }
    Value copy = copies.lookup(reduce.getResult());
    builder.setInsertionPointAfterValue(copy);
    Hazards hazards = hazardsOf(reduce, ranges);
    copy.replaceAllUsesWith(kg::MergeOp::create(
        builder, loc, copy.getType(), reduce.getKind(), fields,
        llvm::map_to_vector(kept, [&](Value axis) { return copies.lookup(axis); }), hazards.gaps,
        hazards.overflow));
  }
  eraseDeadOps(nest);
  eraseDeadOps(rest);
}

void splitChain(Problem &problem, int64_t partials) {
  const Chain &chain = problem.structure.chain;
  kg::NestOp nest = problem.nest;
  Axes rows = sortLike(largestOf(accessesOf(problem.structure.stores)), chain.rows);
  IRMapping copies;
  kg::NestOp rest = moveStoresToNextLaunch(problem, unite(rows, unite(chain.n, chain.d)), copies);
  auto b = ImplicitLocOpBuilder::atBlockBegin(nest.getLoc(), rest.getBody());
  Value split = kg::AxisOp::create(b, "split.k", kg::SizeAttr::get(b.getContext(), partials));

  // Reductions of rows alone make a kernel of the reduce family. A second GEMM's columns would need
  // a kernel of their own.
  int64_t mostForOneThread = chain.seconds.empty() ? 16 : kg::MostUnrolled;
  auto merge = [&](kg::Reduction kind, Value term) -> Value {
    auto merged = kg::ReduceOp::create(b, kind, term, split, ValueRange(), ValueRange());
    if (partials <= mostForOneThread)
      merged->setAttr(kg::UnrolledKey, b.getUnitAttr());
    return merged;
  };

  Value ownTop, top;
  for (kg::ReduceOp reduce : chain.reductions()) {
    Axes kept = unite(rows, problem.free.of(reduce.getResult()));
    b.setLoc(reduce.getLoc());
    b.setInsertionPoint(nest->getParentOp());
    auto fields = llvm::map_to_vector(stateOf(reduce.getKind(), b.getF32Type()), [&](Type type) {
      return allocatePartials(b, b.getLoc(), partialsType(type, kept, partials, false));
    });
    b.setInsertionPointToEnd(nest.getBody());
    kg::PartialOp::create(b, reduce, fields, kept);

    Value copy = copies.lookup(reduce.getResult());
    b.setInsertionPointAfterValue(copy);
    auto subscripts = llvm::map_to_vector(kept, [&](Value axis) { return copies.lookup(axis); });
    subscripts.push_back(split);
    Value term = kg::LoadOp::create(b, fields[0], subscripts);
    if (chain.isWeighted(reduce))
      term = arith::MulFOp::create(
          b, term, kg::WeightOp::create(b, ownTop, top, kg::WeightOp(chain.weight).getRate()));
    bool finds = reduce.getKind() == kg::Reduction::ArgMax;
    Value merged = merge(finds ? kg::Reduction::Max : reduce.getKind(), term);
    if (reduce == chain.top())
      ownTop = term, top = merged;
    if (finds) {
      // The first position among the partials that have the maximum. An empty one has INT32_MAX.
      using Test = arith::CmpFPredicate;
      Value none = arith::ConstantIntOp::create(b, INT32_MAX, 32);
      Value wins = arith::OrIOp::create(b, arith::CmpFOp::create(b, Test::OEQ, term, merged),
                                        arith::CmpFOp::create(b, Test::UNE, term, term));
      merged = merge(
          kg::Reduction::Min,
          arith::SelectOp::create(b, wins, kg::LoadOp::create(b, fields[1], subscripts), none));
      merged = arith::SelectOp::create(
          b, arith::CmpIOp::create(b, arith::CmpIPredicate::eq, merged, none),
          arith::ConstantIntOp::create(b, 0, 32), merged);
    }
    copy.replaceAllUsesWith(merged);
  }
  eraseDeadOps(nest);
  eraseDeadOps(rest);
}

} // namespace kgen
