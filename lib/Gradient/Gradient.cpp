// Walks the statements backwards. Each gives a copy of itself, which computes its values again and
// then the gradients of its loads.
#include "kgen/Gradient/Gradient.h"

#include "ChainRule.h"
#include "Saved.h"
#include "Terms.h"
#include "kgen/Analysis/Access.h"

using namespace mlir;

namespace kgen::gradient {
namespace {

class Differentiator {
public:
  Differentiator(func::FuncOp function, GemmPrecision precision)
      : function(function), precision(precision), views(function), terms(views) {}

  void run(ArrayRef<Value> gradients) {
    SmallVector<kg::StoreOp> stores;
    for (auto nest : function.getOps<kg::NestOp>()) {
      // The clause was written for the forward kernels.
      nest.removeClauseAttr();
      nest.removeClauseLocAttr();
      findActive(nest);
      for (auto store : nest.getOps<kg::StoreOp>())
        if (active.contains(store.getValue()))
          stores.push_back(store);
    }
    for (kg::StoreOp store : llvm::reverse(stores))
      if (Gradient seed = gradientOf(store); seed.value)
        reverse(store, seed);
    for (kg::NestOp nest : last)
      nest->moveBefore(function.front().getTerminator());
    for (Value gradient : gradients)
      terms.finish(gradient);
    loadSavedValues(function, views);
    sweep();
  }

private:
  /// The view of an input's gradient that `load` adds to; null for any other load.
  Value inputGradientOf(kg::LoadOp load) {
    return isa<BlockArgument>(kg::rootOf(load.getTensor())) ? views.markOf(load, GradientKey)
                                                            : Value();
  }

  /// Finds the floats and tensors that depend on an input whose gradient is wanted.
  void findActive(kg::NestOp nest) {
    for (Operation &op : nest.getOps()) {
      SmallVector<Value> sources(op.getOperands());
      bool depends = false;
      if (auto load = dyn_cast<kg::LoadOp>(op)) {
        Value gradient = inputGradientOf(load);
        if (gradient)
          terms.declare(gradient);
        depends = gradient != nullptr;
        sources = {kg::rootOf(load.getTensor())};
      }
      Gemms behind;
      for (Value source : sources) {
        depends |= active.contains(source);
        behind |= active.lookup(source);
      }
      if (op.removeDiscardableAttr(CancelsKey) || !depends)
        continue;
      if (auto store = dyn_cast<kg::StoreOp>(op)) {
        active[kg::rootOf(store.getTensor())] |= behind;
      } else if (op.getResult(0).getType().isF32()) {
        if (gemmProductOf(op.getResult(0), free))
          behind.set(gemms++);
        active[op.getResult(0)] = std::move(behind);
      }
    }
  }

  /// If `value` is a 16-bit GEMM, with or without a bias, the type of its operands.
  Type roundingFor(Value value) {
    if (auto round = value.getDefiningOp<kg::RoundOp>())
      return roundingFor(round.getValue());
    if (auto sum = value.getDefiningOp<arith::AddFOp>();
        sum && free.of(sum.getRhs()).size() < free.of(value).size())
      return roundingFor(sum.getLhs());
    return precision == GemmPrecision::Rounded ? operandTypeOf(value, free) : Type();
  }

  /// A tensor with the gradient of what `store` writes, at the same subscripts; null if it is zero.
  Gradient gradientOf(kg::StoreOp store) {
    SmallVector<Place> places = placesOf(store.getSubscripts());
    Value given = views.markOf(store, GradientKey);
    SmallVector<Term> own = terms.collect(store.getTensor(), places);
    if (own.empty())
      return {given};
    Type narrow = roundingFor(store.getValue());
    Value total = views.allocate(nameOfTensor(store.getTensor()) + ".grad",
                                 narrow ? narrow : store.getValue().getType(),
                                 store.getTensor().getType().getShape(), store.getLoc());
    bool inParts = terms.write(own, total, places, given);
    // Read back from memory, the parts make one operand, so one GEMM sums over all of them.
    return {narrow && inParts ? views.alias(total, total) : total,
            given ? Guard::None : guardOf(own, store.getTensor(), places)};
  }

  void reverse(kg::StoreOp store, Gradient seed) {
    NestBuilder nest(views.addNest(store.getLoc()));
    IRMapping copies;
    for (Operation *op : sliceOf(store.getOperation()))
      if (op != store && active.contains(op->getResult(0)))
        active.try_emplace(nest.builder.clone(*op, copies)->getResult(0),
                           active.lookup(op->getResult(0)));
      else if (op != store)
        nest.builder.clone(*op, copies);
    auto subscripts =
        llvm::map_to_vector(store.getSubscripts(), [&](Value v) { return copies.lookup(v); });

    // What a scatter sends out of range is dropped.
    Gradient element = store.getSums()
                           ? Gradient{nest.loadPadded(seed.value, subscripts), Guard::Mask}
                           : Gradient{nest.load(seed.value, subscripts), seed.guard};
    bool onlyInputs = true;
    for (auto [load, gradient] : applyChainRule(nest, copies.lookup(store.getValue()), element,
                                                nest.free.of(subscripts), active, precision)) {
      Value input = inputGradientOf(load);
      onlyInputs &= input != nullptr;
      nest.loc = load.getLoc();
      terms.add(nest, input ? input : load.getTensor(), load.getSubscripts(), gradient);
    }
    // Forwarding stops at the first load that must come from memory, so those go first.
    bool fromMemory =
        seed.value.getDefiningOp<kg::ViewOp>() && kg::rootOf(seed.value).getDefiningOp();
    if (onlyInputs)
      last.insert(fromMemory ? last.begin() : last.end(), nest.nest);
  }

  /// Drops the marks, and all that no gradient depends on.
  void sweep() {
    eraseUnreadStores(function);
    for (auto nest : function.getOps<kg::NestOp>())
      for (Operation &op : nest.getOps()) {
        op.removeDiscardableAttr(GradientKey);
        op.removeDiscardableAttr(SavedKey);
      }
  }

  func::FuncOp function;
  GemmPrecision precision;
  Views views;
  Terms terms;
  FreeAxes free;
  Active active;
  unsigned gemms = 0;
  /// Nests that no other statement waits for. They go next to the stores that use their terms, so
  /// that nothing in between stops those from being forwarded.
  SmallVector<kg::NestOp> last;
};

} // namespace
} // namespace kgen::gradient

void kgen::differentiate(func::FuncOp function, GemmPrecision precision) {
  SmallVector<Value> gradients;
  for (BlockArgument argument : function.getArguments())
    if (function.removeArgAttr(argument.getArgNumber(), GradientKey))
      gradients.push_back(argument);
  if (!gradients.empty())
    gradient::Differentiator(function, precision).run(gradients);
}
