#include "InPlace.h"

#include "kgen/Schedule/Problem.h"

using namespace mlir;

namespace kgen {
namespace {

/// A load or store, with the tensor of the host function that it goes to.
struct Use {
  Operation *op;
  Value tensor;
  int launch;
};

ArrayAttr offsetOf(Value tensor) {
  auto view = tensor.getDefiningOp<kg::ViewOp>();
  return view ? view.getOffset() : ArrayAttr::get(tensor.getContext(), {});
}

/// Whether two tensors walk their memory alike, so that equal subscripts name the same element.
bool areAlike(Value a, Value b) {
  auto x = cast<kg::TensorType>(a.getType()), y = cast<kg::TensorType>(b.getType());
  kg::Symbols symbols(a.getParentBlock()->getParentOp());
  auto same = [&](Attribute p, Attribute q) {
    return symbols.valueOf(cast<kg::SizeAttr>(p)) == symbols.valueOf(cast<kg::SizeAttr>(q));
  };
  if (x.getShape() != y.getShape() || !llvm::equal(offsetOf(a), offsetOf(b), same))
    return false;
  return llvm::all_of(llvm::seq(x.getRank()), [&](unsigned axis) {
    return symbols.valueOf(x.getShape()[axis]) <= 1 ||
           same(x.getStrides()[axis], y.getStrides()[axis]);
  });
}

/// Only the first nest of a launch can have a reduce schedule.
RowSharing rowsOf(kg::NestOp nest) {
  auto group = cast<kg::GroupOp>(nest->getParentOp());
  bool plain = nest != group.getNests().front() || scheduleOf(group)->kind == Kind::Plain;
  return plain ? RowSharing::Repeated : RowSharing::Shared;
}

bool canShare(ArrayRef<Use> loads, ArrayRef<Use> stores) {
  FreeAxes free;
  for (const Use &load : loads) {
    // The views that a result is stored through are disjoint, so a load that is alike one of them
    // meets no other.
    bool placed =
        llvm::any_of(stores, [&](const Use &store) { return areAlike(load.tensor, store.tensor); });
    for (const Use &store : stores) {
      if (store.launch > load.launch || (placed && !areAlike(load.tensor, store.tensor)))
        continue;
      auto nest = cast<kg::NestOp>(load.op->getParentOp());
      if (!placed || store.op->getParentOp() != nest ||
          !canOverwrite(cast<kg::LoadOp>(load.op), cast<kg::StoreOp>(store.op), storesOf(nest),
                        free, rowsOf(nest)))
        return false;
    }
  }
  return true;
}

} // namespace

std::vector<std::pair<int, int>> findInPlacePairs(func::FuncOp host) {
  DenseMap<Value, SmallVector<Use>> loads, stores;
  int number = 0;
  for (auto launch : host.getOps<kg::LaunchOp>()) {
    auto kernel =
        SymbolTable::lookupNearestSymbolFrom<func::FuncOp>(launch, launch.getKernelAttr());
    for (auto [passed, argument] : llvm::zip(launch.getArguments(), kernel.getArguments()))
      for (Operation *user : argument.getUsers())
        if (isa<kg::TensorType>(passed.getType()) && isa<kg::LoadOp, kg::StoreOp>(user))
          (isa<kg::LoadOp>(user) ? loads : stores)[kg::rootOf(passed)].push_back(
              {user, passed, number});
    ++number;
  }

  auto has = [&](BlockArgument argument, StringRef key) {
    return host.getArgAttr(argument.getArgNumber(), key) != nullptr;
  };
  auto slotOf = [&](BlockArgument argument) {
    return static_cast<int>(
        host.getArgAttrOfType<IntegerAttr>(argument.getArgNumber(), kg::SlotKey).getInt());
  };
  std::vector<std::pair<int, int>> pairs;
  for (BlockArgument result : host.getArguments())
    for (BlockArgument input : host.getArguments())
      if (has(result, kg::OutputKey) && isa<kg::TensorType>(input.getType()) &&
          !has(input, kg::OutputKey) && !has(input, kg::InoutKey) &&
          canShare(loads.lookup(input), stores.lookup(result)))
        pairs.emplace_back(slotOf(result), slotOf(input));
  return pairs;
}

} // namespace kgen
