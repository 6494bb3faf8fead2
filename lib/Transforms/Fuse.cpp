// Cuts each nest into kernels.
//
// A *cut* sends a value through memory: it gains a store to a new temporary, and its users a load.
// Fusion starts with none, and cuts until every store's slice fits a family. It then packs the
// stores into launches, and starts over with more cuts if some store finds no place, or if two
// nests would compute the same reduction.
//
// This ends, because a cut only ever takes ops out of slices, and no rule cuts a value whose one
// use is the store of an earlier cut. Each rule sweeps the nest once and makes all the cuts that it
// can, and slices are kept shallow, so the time grows about as the program does.
#include "Packing.h"
#include "Scans.h"
#include "Statements.h"
#include "kgen/Analysis/Needed.h"
#include "kgen/Analysis/Packed.h"
#include "kgen/Schedule/Gemm.h"
#include "kgen/Transforms/Passes.h"

#include <set>

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_FUSE
#include "kgen/Passes.h.inc"

namespace {

/// A `kg.needed` is part of the store of an earlier cut.
bool isOnlyStored(Operation *op) {
  return isa<kg::NeededOp>(op) ||
         llvm::all_of(op->getUsers(), llvm::IsaPred<kg::StoreOp, kg::NeededOp>);
}

constexpr int64_t OneTile = 64;
/// An operand's copy costs about what wgmma gains over `BreakEven` rows of the other operand.
constexpr double BreakEven = 700, LeastWork = 0x1p31;

class Cutter {
public:
  Cutter(kg::NestOp nest, bool explain)
      : nest(nest), settings(nest), explain(explain),
        hasBounds(llvm::any_of(nest.getOps<kg::ReduceOp>(),
                               [](kg::ReduceOp op) { return !op.getBounds().empty(); })) {}

  std::vector<Group> run() {
    if (settings.batchInvariant)
      markRows();
    for (kg::ScanOp scan : llvm::to_vector(nest.getOps<kg::ScanOp>()))
      while (cutAroundScan(scan))
        ;
    cutAlongTheWay();
    while (true) {
      size_t before = cuts;
      for (Operation *store : storesOf(nest))
        while (cutRefusedReduction(store))
          ;
      if (cuts > before)
        continue;
      Packing packing = pack(nest, free);
      for (Operation *store : packing.stranded)
        cutOverwrittenOperands(store);
      if (cuts == before)
        cutRepeatedReductions(packing.launches);
      if (cuts == before)
        return std::move(packing.launches);
    }
  }

private:
  /// The rows of a batch may lie along an argument's first axis, or along any that is dynamic.
  void markRows() {
    for (const Access &access : accessesOf(nest))
      for (Value axis : access.axes())
        if (!extentOf(axis).isStatic() ||
            (axis == access.subscripts[0] && access.subscripts.size() > 1))
          axis.getDefiningOp()->setAttr(kg::RowsKey, UnitAttr::get(nest.getContext()));
  }

  /// Sends `value` through a temporary, for `user` or else for all its users. Always returns true.
  /// No value's free axes change.
  bool cut(Value value, StringRef reason, Operation *user = nullptr) {
    Location loc = value.getLoc();
    if (explain)
      emitRemark(loc) << "goes through memory: " << reason;
    // The columns of a GEMM go innermost; anything else keeps the order of what it is made from.
    Axes axes(free.of(value));
    SmallVector<Access> sources = loadsBehind(value);
    if (!sources.empty() && !Gemm::match(value.getDefiningOp(), free))
      axes = sortLike(largestOf(sources), axes);
    // A GEMM's terms can start anywhere only along an outer axis.
    for (auto sum : nest.getOps<kg::ReduceOp>())
      if (std::optional<Gemm> gemm =
              sum.getStarts().empty() ? std::nullopt : Gemm::match(sum, free))
        axes = unite(intersect(axes, gemm->k), axes);
    Value temporary =
        temporaryBefore(nest, loc, storageTypeOf(value), shapeOf(axes), "cut", reason);
    OpBuilder builder(nest);
    builder.setInsertionPointAfterValue(value);
    Value stored = hasBounds && !user ? markNeeded(builder, value) : value;
    Operation *store = kg::StoreOp::create(builder, loc, stored, temporary, axes);
    Operation *reader = stored == value ? store : stored.getDefiningOp();
    value.replaceUsesWithIf(kg::LoadOp::create(builder, loc, temporary, axes), [&](OpOperand &use) {
      // A chain's weights go on with its running maximum.
      bool isRunning = isa<kg::WeightOp>(use.getOwner()) && isChained(value.getDefiningOp());
      return use.getOwner() != reader && !isRunning && (!user || use.getOwner() == user);
    });
    ++cuts;
    return true;
  }

  /// `value`, or if it comes from a major reduction and only a part is read, a `kg.needed` of it.
  Value markNeeded(OpBuilder &builder, Value value) {
    Operation *source = value.getDefiningOp();
    std::optional<Need> need =
        llvm::any_of(sliceOf(source), isMajor) ? needOf(value, free) : std::nullopt;
    if (!need)
      return value;
    for (Operation *op : sliceOf(need->bound.getDefiningOp()))
      if (source->isBeforeInBlock(op))
        op->moveBefore(source);
    builder.setInsertionPointAfter(source);
    return kg::NeededOp::create(builder, value.getLoc(), value, need->axis, need->bound);
  }

  /// Cuts at a reduction, or at a later rounding to a narrow type that all its uses pass through.
  bool cutAfter(Operation *reduction, std::string reason) {
    Value value = reduction->getResult(0);
    if (auto refusal = reduction->getAttrOfType<StringAttr>(kg::ReasonKey))
      reason += ", and " + refusal.str();
    auto before = [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); };
    std::set<Operation *, decltype(before)> pending(value.user_begin(), value.user_end(), before);
    while (!pending.empty()) {
      Operation *op = pending.extract(pending.begin()).value();
      if (op->getNumResults() == 0 || isMajor(op) || isa<kg::ScanOp>(op) ||
          !sameSet(free.of(op->getResult(0)), free.of(value)))
        break;
      auto round = dyn_cast<kg::RoundOp>(op);
      // If the rounded value is only stored, this has been tried.
      if (round && pending.empty() && round.getTo().getIntOrFloatBitWidth() < 32 &&
          !isOnlyStored(op))
        return cut(round, reason);
      pending.insert(op->user_begin(), op->user_end());
    }
    return cut(value, reason);
  }

  /// Leaves a scan only elementwise work over its own points, before it and after it.
  bool cutAroundScan(kg::ScanOp scan) {
    llvm::SetVector<Operation *> reached(scan->user_begin(), scan->user_end());
    SmallVector<Operation *> stores;
    for (size_t i = 0; i < reached.size(); ++i) {
      Operation *op = reached[i];
      if (isa<kg::ReduceOp, kg::ScanOp>(op))
        return cutAfter(scan, "another reduction needs it at many points");
      if (isa<kg::StoreOp>(op) && !sameSet(free.domainOf(op), free.of(scan.getResult())))
        return cutAfter(scan, "a scan is stored at other points than its own");
      if (isa<kg::StoreOp>(op))
        stores.push_back(op);
      reached.insert_range(op->getUsers());
    }
    SmallVector<Operation *> slice = sliceOf(stores);
    for (Operation *op : llvm::reverse(slice))
      if (isMajor(op) || (isa<kg::ScanOp>(op) && op != scan))
        return cutAfter(op, "a scan's kernel has no other reduction");
    return false;
  }

  /// Makes the cuts that depend only on what comes before an op.
  void cutAlongTheWay() {
    // A major reduction counts as many ops, as it is a further pass over the data. A value with
    // several uses is cut sooner, since one cut there serves them all.
    constexpr int DeepestShared = 256, Deepest = 320, DepthOfReduction = 16;
    int64_t largest = 0;
    for (const Access &access : accessesOf(nest))
      largest = std::max(largest, countOf(free.of(access.subscripts)));

    DenseMap<Value, int> depths;
    // The scores of chains, and what is made of them before they are reduced.
    DenseSet<Operation *> transient;
    for (Operation *op : sliceOf(storesOf(nest))) {
      if (auto reduce = dyn_cast<kg::ReduceOp>(op))
        while (isChained(op)
                   ? cutBeforeChain(reduce)
                   : cutInnerReduction(reduce) || cutOperand(reduce) || cutUnrolled(reduce))
          ;
      if (isScores(op) || (!isChained(op) && llvm::any_of(op->getOperands(), [&](Value operand) {
            return transient.contains(operand.getDefiningOp());
          })))
        transient.insert(op);
      if (op->getNumResults() == 0 || transient.contains(op))
        continue;
      Value value = op->getResult(0);
      int depth = 0;
      for (Value operand : op->getOperands())
        depth = std::max(depth, depths.lookup(operand));
      depths[value] = depth += isMajor(op) ? DepthOfReduction : 1;
      auto isGemm = [&](Operation *user) { return Gemm::match(user, free).has_value(); };
      if (depth > (value.hasOneUse() ? Deepest : DeepestShared) && kg::toDType(value.getType()) &&
          countOf(free.of(value)) <= largest && llvm::none_of(op->getUsers(), isGemm) &&
          !isOnlyStored(op))
        cut(value, "it ends a long chain of operations");
    }
  }

  bool cutInnerReduction(kg::ReduceOp outer) {
    SmallVector<Operation *> slice = sliceOf(outer.getOperation());
    for (Operation *inner : llvm::reverse(slice)) {
      if (inner == outer || !isMajor(inner) || isScores(inner))
        continue;
      if (!intersect(free.of(inner->getResult(0)), Axes(outer.getAxes())).empty())
        return cutAfter(inner, "another reduction needs it at many points");
      if (Gemm::match(outer, free))
        return cutOperand(outer) || cutAfter(inner, "it feeds a GEMM");
    }
    return false;
  }

  /// Leaves a chain's loop no other major reductions than its own, and no operand that many blocks
  /// would compute again.
  bool cutBeforeChain(kg::ReduceOp reduce) {
    std::optional<Chain> chain = Chain::of(reduce.getOperation(), free);
    if (!chain)
      return cutInnerReduction(reduce);
    for (const Chain::Link &link : chain->seconds)
      if (auto round = link.b.getDefiningOp<kg::RoundOp>();
          round &&
          (countOf(chain->m) > OneTile || llvm::any_of(sliceOf(round.getOperation()), isMajor)))
        return cut(round, "it is an operand of a GEMM");
    SmallVector<Operation *> slice = sliceOf(reduce.getOperation());
    for (Operation *inner : llvm::reverse(slice))
      if (isMajor(inner) && !chain->includes(inner))
        return cut(lastAlike(inner, slice, *chain),
                   "a chain of GEMMs needs all of it before its loop");
    return false;
  }

  /// The last value of `slice` that follows from `reduction` with no further axes, so that the
  /// chain loads one value for each row or key and not several.
  Value lastAlike(Operation *reduction, ArrayRef<Operation *> slice, const Chain &chain) {
    Value value = reduction->getResult(0);
    for (Value next = value; next;) {
      value = next;
      auto users = llvm::filter_to_vector(
          value.getUsers(), [&](Operation *user) { return llvm::is_contained(slice, user); });
      next =
          llvm::all_equal(users) && !isMajor(users[0]) &&
                  users[0]->getResult(0).getType().isF32() &&
                  sameSet(free.of(users[0]->getResult(0)), free.of(value)) &&
                  llvm::none_of(sliceOf(users[0]), [&](Operation *op) { return op == chain.top(); })
              ? users[0]->getResult(0)
              : Value();
    }
    return value;
  }

  /// Nested short reductions would unroll to the product of their extents.
  bool cutUnrolled(kg::ReduceOp outer) {
    // A thread also takes many steps of a major reduction at once.
    int64_t most = isMajor(outer) ? 16 : 64;
    SmallVector<Operation *> slice = sliceOf(outer.getOperation(), [](Value value) {
      return value.getDefiningOp() && isMajor(value.getDefiningOp());
    });
    DenseMap<Operation *, int64_t> copies = unrolledCopiesIn(slice, free);
    if (llvm::all_of(slice, [&](Operation *op) { return copies[op] <= most; }))
      return false;
    for (Operation *inner : llvm::reverse(llvm::drop_end(slice)))
      if (isa<kg::ReduceOp>(inner) && !isOnlyStored(inner))
        return cut(inner->getResult(0),
                   "unrolling it inside another reduction would take too much code");
    return false;
  }

  /// Cuts at a GEMM operand that is computed and then cast, or every tile that needs it would
  /// compute it again. Under `batch_invariant`, also copies an operand that TMA can load only for
  /// some numbers of rows, since only those would sum in wgmma's order. Otherwise copies only
  /// what wgmma cannot transpose, if the GEMM is large.
  bool cutOperand(kg::ReduceOp sum) {
    std::optional<Gemm> gemm = Gemm::match(sum, free);
    std::optional<Pick> pick = Pick::match(sum, free);
    gemm = pick ? pick->gemm : gemm;
    for (int side = 0; gemm && side < (pick ? 1 : 2); ++side, gemm->swapOperands()) {
      Operation *product = productOf(sum, free);
      if (staysPacked(*gemm))
        continue;
      if (auto round = gemm->a.getDefiningOp<kg::RoundOp>();
          round && round.getTo().getIntOrFloatBitWidth() < 32 &&
          (countOf(gemm->n) > OneTile || settings.batchInvariant ||
           llvm::any_of(sliceOf(round.getOperation()), isMajor)))
        return cut(round, "it is an operand of a GEMM");
      std::optional<Access> load = Access::of(gemm->a);
      if (load && !isScores(sum) && mayUseWgmma(*gemm) && paysToGather(*gemm, *load))
        return cut(gemm->a, "wgmma needs the gathered rows of an operand side by side");
      if (!load || load->isIrregular() || isScores(sum) || !mayUseWgmma(*gemm) ||
          load->tensor.getDefiningOp<kg::AllocOp>())
        continue;
      if (settings.batchInvariant && !isFetchable(*load, gemm->m, gemm->k))
        return cut(gemm->a, "batch_invariant needs a GEMM operand in a layout that TMA can load",
                   product);
      if (!settings.batchInvariant && needsTransposing(*gemm) && paysToTranspose(*gemm))
        return cut(gemm->a, "wgmma needs an 8- or 32-bit operand to be contiguous along K",
                   product);
    }
    return false;
  }

  /// Parts of integers are always decoded in the GEMM. Whole bytes are if wgmma can take them so.
  bool staysPacked(const Gemm &gemm) const {
    std::optional<Packed> packed = Packed::of(gemm.a);
    if (!packed || nest->getParentOfType<ModuleOp>()->hasAttr(kg::LiteralPlanKey) ||
        settings.batchInvariant)
      return false;
    std::optional<Access> other = Access::of(gemm.b[0]);
    return !packed->within.empty() ||
           (mayUseWgmma(gemm) && gemm.b[0].hasOneUse() && multipleOf(gemm.k) % 64 == 0 && other &&
            isFetchable(*other, gemm.n, sortLike(*other, gemm.k)) &&
            isFetchable(*Access::of(packed->words.getOperation()), gemm.m,
                        sortLike(*other, gemm.k)) &&
            Decoding::of(*packed));
  }

  /// Whether wgmma gains more over mma.sync than a copy of rows that a tensor lists costs, if
  /// cp.async cannot load those for it.
  bool paysToGather(const Gemm &gemm, const Access &load) {
    if (isGathered(gemm, gemm.a, orderFor(gemm.a, gemm.k)))
      return false;
    Axes listed;
    for (Value subscript : load.subscripts)
      if (!subscript.getType().isIndex())
        listed = unite(listed, loadsBehind(subscript).empty() ? gemm.k : free.of(subscript));
    auto count = [](ArrayRef<Value> axes) { return static_cast<double>(countOf(axes)); };
    return !intersect(listed, gemm.m).empty() && intersect(listed, gemm.k).empty() &&
           !settings.batchInvariant && count(gemm.n) >= BreakEven &&
           count(gemm.batch) * count(gemm.m) * count(gemm.n) * count(gemm.k) >= LeastWork;
  }

  static bool needsTransposing(const Gemm &gemm) {
    return storageTypeOf(gemm.a).getIntOrFloatBitWidth() != 16 && runsAlong(gemm.a, gemm.m);
  }

  /// Whether wgmma gains more over mma.sync than the transposed copies cost.
  static bool paysToTranspose(Gemm gemm) {
    auto count = [](ArrayRef<Value> axes) { return static_cast<double>(countOf(axes)); };
    double cost = 0;
    for (int side = 0; side < 2; ++side, gemm.swapOperands()) {
      std::optional<Access> load = Access::of(gemm.a);
      if (!load || load->isIrregular())
        return false;
      if (needsTransposing(gemm))
        cost += BreakEven / count(gemm.n);
      else if (!load->tensor.getDefiningOp<kg::AllocOp>() && !isFetchable(*load, gemm.m, gemm.k))
        return false;
    }
    return cost <= 1 &&
           count(gemm.batch) * count(gemm.m) * count(gemm.n) * count(gemm.k) >= LeastWork;
  }

  bool mayUseWgmma(const Gemm &gemm) const {
    auto module = nest->getParentOfType<ModuleOp>();
    Schedule wanted, wgmma;
    wgmma.kind = Kind::Wgmma;
    if (auto config = module->getAttrOfType<StringAttr>(kg::ConfigKey))
      (void)wanted.parse(config);
    return wanted.kind.value_or(Kind::Wgmma) == Kind::Wgmma &&
           !module->hasAttr(kg::LiteralPlanKey) && instructionFor(gemm, settings, wgmma);
  }

  /// Blocks split only a reduction that is about as long as the stores after it. They each repeat a
  /// shorter one, which pays only while it is shorter than a block's own share of the stores.
  bool isRepeatedByBlocks(Operation *reduction, Operation *store) {
    constexpr int64_t LongestRepeated = 1024, SeveralBlocks = 1 << 16;
    Axes kept(free.of(reduction->getResult(0)));
    int64_t length = countOf(Axes(cast<kg::ReduceOp>(reduction).getAxes())),
            stored = countOf(subtract(free.domainOf(store), kept));
    return length > LongestRepeated && stored >= SeveralBlocks && stored > 4 * length &&
           !settings.batchInvariant &&
           !nest->getParentOfType<ModuleOp>()->hasAttr(kg::LiteralPlanKey);
  }

  /// `major` has a reduction of a chain. Goes backwards, since a maximum stays for as long as a sum
  /// runs with it.
  bool cutRefusedByChain(Operation *store, ArrayRef<Operation *> major) {
    std::optional<Chain> chain;
    Axes domain = free.domainOf(store);
    for (Operation *op : llvm::reverse(major))
      if (std::optional<Chain> own = Chain::of(op, free);
          own && !chain && sameSet(free.of(op->getResult(0)), domain))
        chain = own;
    for (Operation *op : llvm::reverse(major)) {
      std::optional<Chain> own = Chain::of(op, free);
      if (own && !chain)
        return cutAfter(op, "a chain of GEMMs is stored at other points than its own");
      if (chain && !isScores(op) && !(own && chain->absorb(*own, free)))
        return cutAfter(op, "it is not part of the chain of GEMMs that its kernel runs");
    }
    return false;
  }

  bool cutRefusedReduction(Operation *store) {
    auto major = llvm::filter_to_vector(sliceOf(store), isMajor);
    if (major.empty())
      return false;
    if (llvm::any_of(major, isChained))
      return cutRefusedByChain(store, major);
    // What keeps the most axes is nearest to the store's own domain.
    auto rank = [&](Operation *op) {
      return std::pair(free.of(op->getResult(0)).size(), workOf(op, free));
    };
    Operation *anchor =
        *llvm::max_element(major, [&](auto a, auto b) { return rank(a) < rank(b); });
    Axes kept(free.of(anchor->getResult(0)));
    std::optional<Gemm> gemm = Gemm::match(anchor, free);
    std::optional<Pick> pick = Pick::match(anchor, free);
    if ((gemm || pick) && !sameSet(kept, free.domainOf(store)))
      return cutAfter(anchor, "a GEMM is stored at other points than its own");
    if (isRepeatedByBlocks(anchor, store))
      return cutAfter(anchor, "each of the many blocks that use it would compute it again");
    for (Operation *op : major) {
      if (op == anchor)
        continue;
      std::optional<Gemm> other = Gemm::match(op, free);
      std::optional<Pick> own = Pick::match(op, free);
      if (!gemm && !other && !pick && ridesAlong(op, anchor, free))
        continue;
      if (!sameSet(free.of(op->getResult(0)), kept))
        return cutAfter(op, "its kernel's other reductions keep different axes");
      if (gemm ? !other || !gemm->absorb(*other) : other.has_value())
        return cutAfter(other ? op : anchor,
                        "a GEMM shares a kernel only with GEMMs that have an operand in common");
      if (pick ? !own || !pick->absorb(*own) : own.has_value())
        return cutAfter(op->isBeforeInBlock(anchor) ? op : anchor,
                        "a GEMM's rows can pick its operands by only one subscript");
    }
    return false;
  }

  /// Leaves `store` reading no argument that the nest writes, so that it can run at any time.
  void cutOverwrittenOperands(Operation *store) {
    DenseSet<Value> written;
    for (auto each : nest.getOps<kg::StoreOp>())
      written.insert(kg::rootOf(each.getTensor()));
    auto isOverwritten = [&](const Access &load) {
      Value root = kg::rootOf(load.tensor);
      return holdsEarlierData(root) && written.contains(root);
    };
    for (OpOperand &use : store->getOpOperands())
      if (llvm::any_of(loadsBehind(use.get()), isOverwritten))
        cut(use.get(), "it is read from memory that the same statements overwrite", store);
  }

  void cutRepeatedReductions(ArrayRef<Group> launches) {
    DenseMap<Operation *, int> nests;
    for (const Group &launch : launches)
      for (const Bundle &bundle : launch)
        for (Operation *op : bundle.major)
          ++nests[op];
    // A cut also stops the reductions behind it from being repeated, so leave those until the next
    // packing.
    DenseSet<Operation *> postponed;
    auto reductions = llvm::to_vector(nest.getOps<kg::ReduceOp>());
    for (Operation *op : llvm::reverse(reductions))
      if (nests.lookup(op) > 1 && !postponed.contains(op) && !isScores(op) &&
          !(isChained(op) && llvm::any_of(op->getUsers(), llvm::IsaPred<kg::WeightOp>))) {
        postponed.insert_range(sliceOf(op));
        cutAfter(op, "two kernels need it");
      }
  }

  kg::NestOp nest;
  Settings settings;
  bool explain, hasBounds;
  FreeAxes free;
  size_t cuts = 0;
};

void copyInto(kg::GroupOp group, const Bundle &bundle) {
  auto builder = OpBuilder::atBlockEnd(group.getBody());
  auto copy = kg::NestOp::create(builder, bundle.stores[0]->getLoc());
  builder.setInsertionPointToEnd(copy.getBody());
  IRMapping mapping;
  for (Operation *op : sliceOf(bundle.stores)) {
    Operation *cloned = builder.clone(*op, mapping);
    // The last clause is that of the outermost op, or of the GEMM that the kernel is built on.
    auto clause = dyn_cast_if_present<DictionaryAttr>(cloned->removeAttr(kg::ClauseKey));
    auto loc = dyn_cast_if_present<LocationAttr>(cloned->removeAttr(kg::ClauseLocKey));
    if (!clause)
      continue;
    NamedAttrList fields(copy.getClauseAttr());
    for (NamedAttribute field : clause)
      fields.set(field.getName(), field.getValue());
    copy.setClauseAttr(fields.getDictionary(copy.getContext()));
    copy.setClauseLocAttr(loc);
  }
}

struct Fuse : impl::FuseBase<Fuse> {
  using FuseBase::FuseBase;
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      for (kg::NestOp nest : llvm::to_vector(function.getOps<kg::NestOp>())) {
        formScans(nest);
        OpBuilder builder(nest);
        for (const Group &launch : Cutter(nest, explain).run()) {
          auto group = kg::GroupOp::create(builder, launch[0].stores[0]->getLoc());
          for (const Bundle &bundle : launch)
            copyInto(group, bundle);
        }
        nest.erase();
      }
  }
};

} // namespace
} // namespace kgen
