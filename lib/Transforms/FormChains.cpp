// Marks the GEMMs whose results only chains read, and the reductions that read them.
#include "kgen/Schedule/Chain.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_FORMCHAINS
#include "kgen/Passes.h.inc"

namespace {

class Former {
public:
  Former(kg::NestOp nest, const Target &target) : nest(nest), target(target) {}

  void run() {
    for (kg::ReduceOp reduce : llvm::to_vector(nest.getOps<kg::ReduceOp>()))
      if (!consider(reduce) && !considerRenamed(reduce))
        considerPartOf(reduce);
    // Dropping a chain can leave its other GEMM with a reader that is none.
    for (bool dropped = true; dropped;) {
      dropped = false;
      for (Operation *scores : allScores())
        dropped = dropUnlessServed(scores) || dropped;
    }
    for (Operation *scores : allScores())
      scores->setAttr(kg::ScoresKey, UnitAttr::get(nest.getContext()));
    for (auto &[outer, axes] : splits)
      if (auto inner = outer.getValue().getDefiningOp<kg::ReduceOp>(); !isChained(inner)) {
        outer.getValueMutable().assign(inner.getValue());
        outer.getAxesMutable().assign(axes);
        inner.erase();
      }
    free = FreeAxes();
    for (const Chain &chain : chains.values())
      for (const Chain::Link &link : chain.seconds)
        roundFromFloat(link.a.getDefiningOp<kg::RoundOp>());
    for (auto reduce : nest.getOps<kg::ReduceOp>())
      if (Gemm::match(reduce, free) && !isScores(reduce))
        explain(reduce);
    eraseDeadOps(nest);
  }

private:
  /// Whether `reduce` ends a chain. It is marked at once, so that no later chain takes it for
  /// scores.
  bool consider(kg::ReduceOp reduce) {
    // Each row would be a chain of its own, with a tile to itself.
    if (Pick::match(reduce, free))
      return false;
    Refusal why;
    std::optional<Chain> chain = Chain::match(reduce, free, &why);
    if (chain && !chain->isDeep() && !canRunChains(target, chain->elementType()))
      why = llvm::formatv("{0} has no instruction for a chain of GEMMs in {1}", target.name,
                          nameOf(*kg::toDType(chain->elementType())));
    if (!why.empty())
      refusals[reduce] = why;
    if (!chain || !why.empty())
      return false;
    chains[reduce] = std::move(*chain);
    reduce->setAttr(kg::ChainedKey, UnitAttr::get(nest.getContext()));
    return true;
  }

  /// A chain has room for two head axes. Where it has three, a first GEMM may as well sum over the
  /// second one's columns, if it has as many terms.
  bool considerRenamed(kg::ReduceOp reduce) {
    std::optional<Gemm> second =
        refusals.contains(reduce) ? Gemm::match(reduce, free) : std::nullopt;
    if (!second)
      return false;
    for (Operation *op : sliceOf(reduce.getOperation()))
      if (auto sum = dyn_cast<kg::ReduceOp>(op);
          op != reduce && Gemm::match(op, free) && sum.getAxes().size() == 1)
        for (Value axis : unite(second->m, second->n))
          if (Value own = sum.getAxes()[0]; extentOf(axis) == extentOf(own) && rename(sum, axis)) {
            if (consider(reduce)) {
              refusals.erase(reduce);
              return true;
            }
            rename(sum, own);
          }
    return false;
  }

  /// Lets `sum` run over `axis` in place of its own. That leaves dead ops.
  bool rename(kg::ReduceOp sum, Value axis) {
    Value own = sum.getAxes()[0];
    SmallVector<Operation *> terms = sliceOf(sum.getValue().getDefiningOp(), [&](Value value) {
      return value == own || !llvm::is_contained(free.of(value), own);
    });
    if (llvm::is_contained(free.of(sum.getValue()), axis) ||
        llvm::any_of(terms, llvm::IsaPred<kg::ReduceOp>))
      return false;
    if (sum->isBeforeInBlock(axis.getDefiningOp()))
      axis.getDefiningOp()->moveBefore(sum);
    IRMapping mapping;
    mapping.map(own, axis);
    OpBuilder b(sum);
    for (Operation *op : terms)
      b.clone(*op, mapping);
    sum.getValueMutable().assign(mapping.lookup(sum.getValue()));
    sum.getAxesMutable().assign(axis);
    free = FreeAxes();
    return true;
  }

  /// A reduction over a GEMM's columns and further axes may be a chain over the columns alone,
  /// whose results are then reduced.
  void considerPartOf(kg::ReduceOp outer) {
    using enum kg::Reduction;
    Axes axes(outer.getAxes());
    if (axes.size() < 2 || !outer.getBounds().empty() ||
        !llvm::is_contained({Sum, Max, Min}, outer.getKind()) || outer->hasAttr(kg::ClauseKey))
      return;
    SmallVector<Operation *> slice = sliceOf(outer.getOperation());
    for (Operation *op : llvm::reverse(slice)) {
      std::optional<Gemm> gemm = op == outer ? std::nullopt : Gemm::match(op, free);
      for (int side = 0; gemm && side < 2; ++side, gemm->swapOperands()) {
        Axes keys = intersect(axes, gemm->n);
        if (keys.empty() || keys.size() == axes.size())
          continue;
        OpBuilder b(outer);
        auto inner = kg::ReduceOp::create(b, outer.getLoc(), outer.getKind(), outer.getValue(),
                                          keys, ValueRange(), ValueRange());
        if (consider(inner)) {
          outer.getValueMutable().assign(inner);
          outer.getAxesMutable().assign(subtract(axes, keys));
          splits.emplace_back(outer, axes);
          return;
        }
        refusals.erase(inner);
        inner.erase();
        free = FreeAxes();
      }
    }
  }

  /// The accumulators that become a second GEMM's operand are f32. Both roundings are to one type,
  /// so the second changes nothing.
  static void roundFromFloat(kg::RoundOp round) {
    if (!round.getValue().getType().isF32())
      round.getValueMutable().assign(OpBuilder(round).clone(*round)->getResult(0));
  }

  llvm::SetVector<Operation *> allScores() {
    llvm::SetVector<Operation *> all;
    for (const Chain &chain : chains.values())
      for (const Chain::Link &link : chain.firsts)
        all.insert(link.sum);
    return all;
  }

  /// The stores and reductions in which the paths from `scores` end.
  static SmallVector<Operation *> readersOf(Operation *scores) {
    llvm::SetVector<Operation *> reached(scores->user_begin(), scores->user_end());
    for (size_t i = 0; i < reached.size(); ++i)
      if (!isa<kg::ReduceOp>(reached[i]))
        reached.insert_range(reached[i]->getUsers());
    return llvm::filter_to_vector(reached, llvm::IsaPred<kg::ReduceOp, kg::StoreOp>);
  }

  /// With no second GEMM, tiles pay only if the first has many rows and columns. A deep one cannot
  /// split its sum, and its tiles decide the order of the reductions.
  bool pays(Operation *scores, ArrayRef<Operation *> readers) {
    constexpr int64_t Many = 16, ManyRows = 64;
    return llvm::any_of(readers, [&](Operation *reader) {
      const Chain &chain = chains[reader];
      bool isInvariant = scores->getParentOfType<ModuleOp>()->hasAttr(kg::BatchInvariantKey);
      if (chain.isDeep())
        return !isInvariant && countOf(chain.m) >= ManyRows && countOf(chain.k) >= Many &&
               countOf(chain.n) <= 4 * countOf(chain.k);
      return !chain.seconds.empty() ||
             (!chain.m.empty() &&
              (isInvariant || std::min(countOf(chain.m), countOf(chain.k)) >= Many));
    });
  }

  bool dropUnlessServed(Operation *scores) {
    SmallVector<Operation *> readers = readersOf(scores);
    auto isServed = [&](Operation *reader) {
      return chains.contains(reader) && chains[reader].includes(scores);
    };
    auto hasClause = [](Operation *op) { return op->hasAttr(kg::ClauseKey); };
    if (!llvm::all_of(readers, isServed))
      for (Operation *reader : llvm::make_filter_range(readers, isServed))
        stopped.try_emplace(reader, "a chain of GEMMs cannot run all that reads it");
    else if (hasClause(scores) || llvm::any_of(readers, hasClause))
      refusals[readers.front()] = "a schedule clause rules out a chain of GEMMs";
    else if (pays(scores, readers))
      return false;
    chains.remove_if([&](const auto &entry) {
      return entry.second.includes(scores) && entry.first->removeAttr(kg::ChainedKey);
    });
    return true;
  }

  void explain(Operation *gemm) {
    // A reader's own refusal says more than that of a chain which it has stopped.
    for (auto *reasons : {&stopped, &refusals})
      for (Operation *reader : readersOf(gemm))
        if (auto found = reasons->find(reader); found != reasons->end())
          gemm->setAttr(kg::ReasonKey, StringAttr::get(gemm->getContext(), found->second));
  }

  kg::NestOp nest;
  const Target &target;
  FreeAxes free;
  llvm::MapVector<Operation *, Chain, DenseMap<Operation *, unsigned>,
                  SmallVector<std::pair<Operation *, Chain>, 0>>
      chains;
  DenseMap<Operation *, Refusal> refusals, stopped;
  /// Each reduction that has given some axes to a chain, with all that it had.
  SmallVector<std::pair<kg::ReduceOp, Axes>> splits;
};

struct FormChains : impl::FormChainsBase<FormChains> {
  void runOnOperation() override {
    if (getOperation()->hasAttr(kg::LiteralPlanKey))
      return;
    Target target = kg::targetOf(getOperation());
    getOperation().walk([&](kg::NestOp nest) { Former(nest, target).run(); });
  }
};

} // namespace
} // namespace kgen
