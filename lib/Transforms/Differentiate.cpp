// Turns forward statements into those of their gradient.
#include "kgen/Analysis/Shifts.h"
#include "kgen/Gradient/Gradient.h"
#include "kgen/Transforms/Passes.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_DIFFERENTIATE
#include "kgen/Passes.h.inc"

namespace {

/// Makes arguments of the results that have a gradient, so that their stores count.
void exposeResults(func::FuncOp function) {
  function.walk([&](kg::StoreOp store) {
    Value root = kg::rootOf(store.getTensor());
    if (!store->hasAttr(GradientKey) || !root.getDefiningOp())
      return;
    (void)function.insertArgument(function.getNumArguments(), root.getType(), {}, root.getLoc());
    root.replaceAllUsesWith(function.getArguments().back());
  });
}

/// The statements of a copy are joined, which shows all that a shift goes into. There, `CancelsKey`
/// holds the number of the op that each candidate came from.
void markShifts(func::FuncOp function) {
  SmallVector<Operation *> originals, copies;
  auto listInto = [](func::FuncOp each, SmallVector<Operation *> &ops) {
    each.walk([&](Operation *op) {
      if (mayBeShift(op))
        ops.push_back(op);
    });
  };
  listInto(function, originals);
  if (originals.empty())
    return;
  OwningOpRef<ModuleOp> module = ModuleOp::create(function.getLoc());
  func::FuncOp joined = function.clone();
  module->push_back(joined);
  listInto(joined, copies);
  Builder b(function.getContext());
  for (auto [number, op] : llvm::enumerate(copies))
    op->setAttr(CancelsKey, b.getIndexAttr(static_cast<int64_t>(number)));
  exposeResults(joined);
  PassManager passes(b.getContext());
  passes.enableVerifier(false);
  passes.addPass(createForwardStores());
  passes.addPass(createCanonicalizerPass());
  if (failed(passes.run(*module)))
    return;

  // A text may state one shift twice. Then both get no gradient, or neither does.
  SmallVector<SmallVector<Operation *, 2>> sets;
  joined.walk([&](Operation *op) {
    if (!op->hasAttr(CancelsKey))
      return;
    auto *same = llvm::find_if(sets, [&](ArrayRef<Operation *> set) {
      return set[0]->getName() == op->getName() &&
             llvm::equal(set[0]->getOperands(), op->getOperands());
    });
    (same == sets.end() ? sets.emplace_back() : *same).push_back(op);
  });
  auto originalOf = [&](Operation *op) {
    return originals[op->getAttrOfType<IntegerAttr>(CancelsKey).getInt()];
  };
  FreeAxes free;
  DenseSet<Operation *> needed;
  for (ArrayRef<Operation *> set : sets)
    if (!cancels(set, free))
      needed.insert_range(llvm::map_range(set, originalOf));
  for (size_t before = 0; std::exchange(before, needed.size()) < needed.size();)
    for (ArrayRef<Operation *> set : sets)
      if (llvm::any_of(set, [&](Operation *op) { return needed.contains(originalOf(op)); }))
        needed.insert_range(llvm::map_range(set, originalOf));
  for (ArrayRef<Operation *> set : sets)
    for (Operation *op : llvm::map_range(set, originalOf))
      if (!needed.contains(op))
        op->setAttr(CancelsKey, b.getUnitAttr());
}

bool isGradient(func::FuncOp function) {
  return llvm::any_of(function.getArguments(), [&](BlockArgument argument) {
    return function.getArgAttr(argument.getArgNumber(), GradientKey) != nullptr;
  });
}

struct Differentiate : impl::DifferentiateBase<Differentiate> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (isGradient(function) && !getOperation()->hasAttr(kg::LiteralPlanKey))
        markShifts(function);
      differentiate(function, GemmPrecision::Rounded);
    }
  }
};

} // namespace
} // namespace kgen
