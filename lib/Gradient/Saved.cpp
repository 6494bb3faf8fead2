#include "Saved.h"

#include "kgen/Gradient/Gradient.h"

using namespace mlir;

namespace kgen::gradient {
namespace {

/// `tensor[subscripts]` holds `value`.
struct Holding {
  Value value, tensor;
  SmallVector<Value> subscripts;
};

bool isAxis(Value value) { return value.getDefiningOp<kg::AxisOp>() != nullptr; }

/// Compares two expressions, and pairs their axes one to one.
class Matcher {
public:
  bool match(Value pattern, Value value) {
    Operation *mine = pattern.getDefiningOp(), *theirs = value.getDefiningOp();
    if (!mine || !theirs || !isa<kg::NestOp>(mine->getParentOp()))
      return pattern == value;
    if (Value known = paired.lookup(pattern))
      return known == value;
    if (mine->getName() != theirs->getName() || pattern.getType() != value.getType())
      return false;
    paired[pattern] = value;
    if (isAxis(pattern))
      return extentOf(pattern) == extentOf(value) && taken.insert(value).second;
    return mine->getPropertiesAsAttribute() == theirs->getPropertiesAsAttribute() &&
           llvm::equal(mine->getOperands(), theirs->getOperands(),
                       [&](Value a, Value b) { return match(a, b); });
  }

  DenseMap<Value, Value> paired;

private:
  DenseSet<Value> taken;
};

/// If the held value is a copy of a whole temporary, the value that was stored there.
std::optional<Holding> sourceOf(const Holding &holding) {
  if (auto round = holding.value.getDefiningOp<kg::RoundOp>(); round && round.getTo().isF32())
    return round.getValue().getType().isF32()
               ? std::optional(Holding{round.getValue(), holding.tensor, holding.subscripts})
               : std::nullopt;
  auto load = holding.value.getDefiningOp<kg::LoadOp>();
  if (!load || !load.getTensor().getType().getElementType().isF32())
    return std::nullopt;
  for (Operation *user : load.getTensor().getUsers()) {
    auto store = dyn_cast<kg::StoreOp>(user);
    Matcher axes;
    if (!store || !llvm::equal(load.getSubscripts(), store.getSubscripts(),
                               [&](Value a, Value b) { return axes.match(a, b); }))
      continue;
    Holding source{store.getValue(), holding.tensor};
    for (Value subscript : holding.subscripts)
      source.subscripts.push_back(isAxis(subscript) ? axes.paired.lookup(subscript) : subscript);
    return source;
  }
  return std::nullopt;
}

SmallVector<Holding> findHoldings(func::FuncOp function, Views &views) {
  SmallVector<Holding> holdings;
  FreeAxes free;
  for (auto nest : function.getOps<kg::NestOp>())
    for (auto store : nest.getOps<kg::StoreOp>()) {
      Value saved = views.markOf(store, SavedKey);
      std::optional<Holding> holding = Holding{store.getValue(), saved, store.getSubscripts()};
      for (; saved && holding && sameSet(free.of(holding->value), free.of(holding->subscripts));
           holding = sourceOf(*holding))
        if (llvm::any_of(sliceOf(holding->value.getDefiningOp() ? holding->value.getDefiningOp()
                                                                : store.getOperation()),
                         llvm::IsaPred<kg::ReduceOp, kg::LoadOp>))
          holdings.push_back(*holding);
    }
  return holdings;
}

} // namespace

void loadSavedValues(func::FuncOp function, Views &views) {
  // Match first: a replacement may be part of another saved expression.
  SmallVector<Holding> holdings = findHoldings(function, views), found;
  for (auto nest : function.getOps<kg::NestOp>())
    for (Operation &op : nest.getOps())
      for (const Holding &holding : holdings) {
        Matcher matcher;
        if (op.getNumResults() != 1 || !matcher.match(holding.value, op.getResult(0)))
          continue;
        Holding &use = found.emplace_back(Holding{op.getResult(0), holding.tensor});
        for (Value subscript : holding.subscripts)
          use.subscripts.push_back(isAxis(subscript) ? matcher.paired[subscript] : subscript);
        break;
      }

  for (Holding &use : found) {
    OpBuilder builder(use.value.getDefiningOp());
    for (Value &subscript : use.subscripts)
      if (!isAxis(subscript))
        subscript = builder.clone(*subscript.getDefiningOp())->getResult(0);
    use.value.replaceAllUsesWith(
        kg::LoadOp::create(builder, use.value.getLoc(), use.tensor, use.subscripts));
  }
}

} // namespace kgen::gradient
