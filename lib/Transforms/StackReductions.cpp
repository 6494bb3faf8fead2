// Joins a kernel that sums columns with the kernel that goes on from those sums.
#include "kgen/Schedule/ReduceCost.h"
#include "kgen/Transforms/Passes.h"

#include <numeric>

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_STACKREDUCTIONS
#include "kgen/Passes.h.inc"

namespace {

/// Copies `from` to the end of `into`. Axes with the same name and extent become one, and a load of
/// what `into` stores becomes the stored value. Fails, leaving `into` spoilt, if it is of another
/// element.
bool append(kg::NestOp into, kg::NestOp from) {
  llvm::StringMap<kg::AxisOp> axes;
  for (auto axis : into.getOps<kg::AxisOp>())
    axes[axis.getName()] = axis;
  DenseMap<Value, kg::StoreOp> stored;
  for (auto store : into.getOps<kg::StoreOp>())
    stored[kg::rootOf(store.getTensor())] = store;

  auto builder = OpBuilder::atBlockEnd(into.getBody());
  IRMapping mapping;
  for (Operation &op : *from.getBody()) {
    Operation *copy = builder.clone(op, mapping);
    if (auto axis = dyn_cast<kg::AxisOp>(copy); axis && axes.contains(axis.getName())) {
      if (axes[axis.getName()].getExtent() != axis.getExtent())
        return false;
      mapping.map(op.getResult(0), axes[axis.getName()].getResult());
    }
    auto load = dyn_cast<kg::LoadOp>(copy);
    if (kg::StoreOp store = load ? stored.lookup(kg::rootOf(load.getTensor())) : kg::StoreOp()) {
      if (store.getTensor() != load.getTensor() ||
          !llvm::equal(store.getSubscripts(), load.getSubscripts()) ||
          store.getValue().getType() != store.getTensor().getType().getElementType())
        return false;
      mapping.map(op.getResult(0), store.getValue());
    }
  }
  eraseDeadOps(into);
  return true;
}

/// `first` and `second` as one new nest before `first`, if `accepts` that; else null.
kg::NestOp tryJoining(kg::NestOp first, kg::NestOp second, function_ref<bool(Problem &)> accepts) {
  auto both = cast<kg::NestOp>(OpBuilder(first).clone(*first));
  if (append(both, second))
    if (Problem problem(both); problem.structure.family == Family::Reduce && accepts(problem))
      return both;
  both.erase();
  return {};
}

/// Whether a nest is free of what would pin it to its place: a clause, or a tensor that it updates.
bool isMovable(kg::NestOp nest) {
  DenseSet<Value> read;
  for (auto load : nest.getOps<kg::LoadOp>())
    read.insert(kg::rootOf(load.getTensor()));
  return !nest.getClause() && llvm::none_of(nest.getOps<kg::StoreOp>(), [&](kg::StoreOp store) {
    return read.contains(kg::rootOf(store.getTensor()));
  });
}

/// Blocks would have to exchange a sum for every column, which costs more than a second launch
/// unless the registers of a few of them hold a whole slab.
bool pays(Problem &problem, const Target &target) {
  constexpr int64_t Vector = 8, WidestSlab = 512, HalfLine = 64;
  ReduceShape shape(problem);
  if (problem.structure.stacked.empty() || shape.slabKept.empty())
    return false;
  int64_t inner = countOf(shape.slabReduced), slab = std::lcm(inner, Vector);
  bool outgrowsL2 = 4 * shape.dominant.bytes() > target.l2Bytes;
  // Slabs much narrower than a cache line waste bandwidth.
  if (outgrowsL2 && slab * shape.dominant.type().getElementBytes() < HalfLine)
    return false;
  // A second read from memory is worth more blocks to avoid, if they can keep all data packed.
  int64_t elements = outgrowsL2 && shape.isCrowded && !ReduceWork(problem, shape).hasCostly
                         ? 32768 * std::min<int64_t>(target.clusterLimit, 4)
                         : 20480 * std::min<int64_t>(target.clusterLimit, 2);
  return slab <= WidestSlab && shape.longest / inner <= elements / slab;
}

bool stack(kg::GroupOp earlier, kg::GroupOp later, const Target &target) {
  SmallVector<kg::NestOp, 2> sums = earlier.getNests(), rest = later.getNests();
  if (sums.size() != 1 || !isMovable(sums[0]) || !llvm::all_of(rest, isMovable) ||
      !llvm::all_of(sums[0].getOps<kg::StoreOp>(), [](kg::StoreOp store) {
        return store.getTensor().getDefiningOp<kg::AllocOp>() && !isInout(store.getTensor());
      }))
    return false;
  // The stores of `later` move up, so the sums must not read what they overwrite.
  for (auto store : rest[0].getOps<kg::StoreOp>())
    for (auto load : sums[0].getOps<kg::LoadOp>())
      if (kg::rootOf(load.getTensor()) == kg::rootOf(store.getTensor()))
        return false;
  kg::NestOp both =
      tryJoining(sums[0], rest[0], [&](Problem &problem) { return pays(problem, target); });
  if (!both)
    return false;
  sums[0].erase();
  rest[0].erase();
  for (auto store : llvm::to_vector(both.getOps<kg::StoreOp>()))
    if (auto temporary = store.getTensor().getDefiningOp<kg::AllocOp>();
        temporary && temporary->hasOneUse())
      store.erase();

  // The small nests that ran in the kernel's extra blocks now have the launch to themselves, and
  // may as well share a sweep.
  if (rest.size() == 1) {
    later.erase();
    return true;
  }
  kg::NestOp leader = rest[1];
  for (kg::NestOp other : llvm::drop_begin(rest, 2))
    if (kg::NestOp joined =
            tryJoining(leader, other, [](Problem &p) { return p.structure.stacked.empty(); })) {
      std::exchange(leader, joined).erase();
      other.erase();
    }
  return true;
}

/// Whether anything changed.
bool stackAll(ModuleOp module, const Target &target) {
  bool changed = false;
  for (auto function : module.getOps<func::FuncOp>())
    for (auto group : function.getOps<kg::GroupOp>())
      if (auto next = dyn_cast_if_present<kg::GroupOp>(group->getNextNode());
          next && !group.getSchedule() && !next.getSchedule() && !next.getNests().empty())
        changed |= stack(group, next, target);
  return changed;
}

/// Whether the module's config or tuned result can only be meant for the kernels as they are.
bool asksToStayApart(ModuleOp module, const Target &target) {
  if (!module->hasAttr(kg::ConfigKey) && !module->hasAttr(TunedKey))
    return false;
  OwningOpRef<ModuleOp> joined = module.clone();
  return stackAll(*joined, target) && !canBeScheduled(*joined) && canBeScheduled(module);
}

struct StackReductions : impl::StackReductionsBase<StackReductions> {
  void runOnOperation() override {
    Settings settings(getOperation());
    // Whether it pays depends on the batch, and it changes the order of the sums.
    if (!settings.batchInvariant && !asksToStayApart(getOperation(), settings.target))
      stackAll(getOperation(), settings.target);
  }
};

} // namespace
} // namespace kgen
