// Removes the nests that only copy a tensor.
#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_ELIDECOPIES
#include "kgen/Passes.h.inc"

namespace {

bool isTemporary(Value tensor) { return tensor.getDefiningOp<kg::AllocOp>() && !isInout(tensor); }

/// Whether two tensors have their elements in one order with no gaps, so that a view of one is a
/// view of the other.
bool areLaidOutAlike(kg::TensorType a, kg::TensorType b) {
  return a.getElementType() == b.getElementType() && a.getShape() == b.getShape() &&
         a.getStrides() == b.getStrides() && a.getAlignment() == b.getAlignment();
}

/// Whether both touch each element of their tensors once, at the same points.
bool coverAlike(const Access &a, const Access &b) {
  return a.axes().size() == a.subscripts.size() && b.axes().size() == b.subscripts.size() &&
         sameSet(a.axes(), b.axes());
}

/// A store of every element of one tensor to another, perhaps with a cast or in another axis order.
struct Copy {
  static std::optional<Copy> of(kg::StoreOp store) {
    Value value = store.getValue();
    if (auto round = value.getDefiningOp<kg::RoundOp>();
        round && round.getTo() == store.getTensor().getType().getElementType() &&
        round.getType() == round.getValue().getType())
      value = round.getValue();
    auto load = value.getDefiningOp<kg::LoadOp>();
    if (!load)
      return std::nullopt;
    Access from = *Access::of(value), to = *Access::of(store.getOperation());
    if (!coverAlike(from, to) || isInout(kg::rootOf(to.tensor)))
      return std::nullopt;
    return Copy{from, to};
  }

  /// The subscripts of `other`, one of the two, for the element that has `subscripts` in `own`.
  static SmallVector<Value> translate(ValueRange subscripts, const Access &own,
                                      const Access &other) {
    return llvm::map_to_vector(other.subscripts, [&](Value axis) {
      return subscripts[llvm::find(own.subscripts, axis) - own.subscripts.begin()];
    });
  }

  Access from, to;
};

/// Makes every load of `own`'s tensor read `other`'s.
void redirectLoads(const Access &own, const Access &other) {
  for (Operation *user : llvm::to_vector(own.tensor.getUsers()))
    if (auto load = dyn_cast<kg::LoadOp>(user); load && user != own.op) {
      load.getSubscriptsMutable().assign(Copy::translate(load.getSubscripts(), own, other));
      load.getTensorMutable().assign(other.tensor);
    }
}

/// Puts `argument` in the place of a temporary, under all its views.
bool replaceWhole(const Copy &copy, Value temporary, Value argument) {
  if (argument.getDefiningOp() || !llvm::equal(copy.from.subscripts, copy.to.subscripts) ||
      !areLaidOutAlike(copy.from.type(), copy.to.type()))
    return false;
  Value root = kg::rootOf(temporary);
  auto volumeOf = [](Value tensor) {
    auto volume = kg::SizeAttr::get(tensor.getContext(), 1);
    for (kg::SizeAttr extent : cast<kg::TensorType>(tensor.getType()).getShape())
      volume = volume * extent;
    return volume;
  };
  if (volumeOf(root) != volumeOf(temporary))
    return false;
  copy.to.op->erase();
  OpBuilder builder(root.getDefiningOp());
  Value whole = kg::ViewOp::create(builder, root.getLoc(), root.getType(), argument,
                                   builder.getArrayAttr({}));
  root.replaceUsesWithIf(argument, [](OpOperand &use) { return isa<kg::ViewOp>(use.getOwner()); });
  root.replaceAllUsesWith(whole);
  return true;
}

bool hasViews(Value tensor) { return llvm::any_of(tensor.getUsers(), llvm::IsaPred<kg::ViewOp>); }

/// Lets the kernels that write a temporary write its copy too.
bool writeInPlace(const Copy &copy) {
  Value source = copy.from.tensor;
  if (!isTemporary(kg::rootOf(source)))
    return false;
  if (!isTemporary(source) || hasViews(source))
    return replaceWhole(copy, source, copy.to.tensor);
  // The copy may have been declared after those kernels.
  if (Operation *declared = copy.to.tensor.getDefiningOp())
    for (Operation *op : sliceOf(declared))
      if (source.getDefiningOp()->isBeforeInBlock(op))
        op->moveBefore(source.getDefiningOp());
  Type held = copy.from.type().getElementType();
  for (Operation *user : llvm::to_vector(source.getUsers()))
    if (auto store = dyn_cast<kg::StoreOp>(user)) {
      OpBuilder builder(store);
      Value value = store.getValue();
      if (held != copy.to.type().getElementType())
        value = builder.createOrFold<kg::RoundOp>(store.getLoc(), value, held);
      kg::StoreOp::create(builder, copy.to.op->getLoc(), value, copy.to.tensor,
                          Copy::translate(store.getSubscripts(), copy.from, copy.to));
    }
  copy.to.op->erase();
  return true;
}

/// Lets the readers of a temporary read a result that the same nest stores the same value to.
bool readResult(kg::StoreOp kept, kg::StoreOp returned) {
  Access temporary = *Access::of(kept.getOperation()),
         result = *Access::of(returned.getOperation());
  Value root = kg::rootOf(result.tensor);
  if (!isTemporary(temporary.tensor) || hasViews(temporary.tensor) || root.getDefiningOp() ||
      isInout(root) || kept.getValue() != returned.getValue() || !coverAlike(temporary, result) ||
      temporary.type().getElementType() != result.type().getElementType() ||
      llvm::count_if(temporary.tensor.getUsers(), llvm::IsaPred<kg::StoreOp>) != 1)
    return false;
  // A result's layout is the caller's, and may not let the readers load whole vectors.
  Axes order = result.memoryOrder();
  if (order.size() > 1 && vectorWidth(result, order.back()) * result.type().getElementBytes() < 16)
    return false;
  redirectLoads(temporary, result);
  return true;
}

/// Lets the kernels that read a copy of an input read the input.
bool readInPlace(const Copy &copy, func::FuncOp function) {
  Value source = kg::rootOf(copy.from.tensor), target = copy.to.tensor;
  Ranges ranges;
  if (source.getDefiningOp() || isInout(source) || !isTemporary(target) ||
      !isExactIn(copy.from.op->getResult(0), copy.to.type().getElementType(), ranges) ||
      llvm::count_if(target.getUsers(), llvm::IsaPred<kg::StoreOp>) != 1)
    return false;
  // A kernel's operand has been copied to change its type or layout.
  if (target.getDefiningOp()->hasAttr(kg::ReasonKey))
    return false;
  // The copy is what lets a result like the input be the same memory. A gradient's never is.
  for (BlockArgument result : function.getArguments())
    if (function.getArgAttr(result.getArgNumber(), kg::OutputKey) && result != source &&
        !function.getName().ends_with(".vjp") && result.getType() == source.getType())
      return false;
  if (hasViews(target))
    return replaceWhole(copy, target, copy.from.tensor);
  redirectLoads(copy.to, copy.from);
  copy.to.op->erase();
  return true;
}

struct ElideCopies : impl::ElideCopiesBase<ElideCopies> {
  void runOnOperation() override {
    if (getOperation()->hasAttr(kg::LiteralPlanKey))
      return;
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      bool changed = false;
      function.walk([&](kg::NestOp nest) {
        auto stores = llvm::to_vector(nest.getOps<kg::StoreOp>());
        if (llvm::all_of(stores, [](kg::StoreOp store) { return Copy::of(store).has_value(); }))
          for (kg::StoreOp store : stores)
            if (std::optional<Copy> copy = Copy::of(store))
              changed |= writeInPlace(*copy) || readInPlace(*copy, function);
      });
      function.walk([&](kg::NestOp nest) {
        for (auto kept : nest.getOps<kg::StoreOp>())
          for (Operation *other : kept.getValue().getUsers())
            if (auto returned = dyn_cast<kg::StoreOp>(other);
                returned && other->getParentOp() == nest)
              changed |= readResult(kept, returned);
      });
      if (changed)
        eraseUnreadStores(function);
    }
  }
};

} // namespace
} // namespace kgen
