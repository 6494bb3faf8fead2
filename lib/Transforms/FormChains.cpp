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
    for (kg::ReduceOp reduce : nest.getOps<kg::ReduceOp>())
      consider(reduce);
    // Dropping a chain can leave its other GEMM with a reader that is none.
    for (bool dropped = true; dropped;) {
      dropped = false;
      for (Operation *scores : allScores())
        dropped = dropUnlessServed(scores) || dropped;
    }
    auto unit = UnitAttr::get(nest.getContext());
    for (Operation *scores : allScores())
      scores->setAttr(kg::ScoresKey, unit);
    for (Operation *reduce : chains.keys())
      reduce->setAttr(kg::ChainedKey, unit);
    for (auto reduce : nest.getOps<kg::ReduceOp>())
      if (Gemm::match(reduce, free) && !isScores(reduce))
        explain(reduce);
  }

private:
  void consider(kg::ReduceOp reduce) {
    Refusal why;
    std::optional<Chain> chain = Chain::match(reduce, free, &why);
    if (chain && !chain->isDeep() && !canRunChains(target, chain->elementType()))
      why = llvm::formatv("{0} has no instruction for a chain of GEMMs in {1}", target.name,
                          nameOf(*kg::toDType(chain->elementType())));
    // The scores of the next chain come from memory.
    if (chain && llvm::any_of(chain->firsts, [&](auto &link) { return chains.contains(link.sum); }))
      return;
    if (!why.empty())
      refusals[reduce] = why;
    else if (chain)
      chains[reduce] = std::move(*chain);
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
    // A schedule clause was written for the kernels of its statement.
    if (!scores->hasAttr(kg::ClauseKey) &&
        llvm::all_of(readers,
                     [&](Operation *reader) {
                       return chains.contains(reader) && chains[reader].includes(scores) &&
                              !reader->hasAttr(kg::ClauseKey);
                     }) &&
        pays(scores, readers))
      return false;
    chains.remove_if([&](const auto &entry) { return entry.second.includes(scores); });
    return true;
  }

  void explain(Operation *gemm) {
    for (Operation *reader : readersOf(gemm))
      if (auto found = refusals.find(reader); found != refusals.end())
        gemm->setAttr(kg::ReasonKey, StringAttr::get(gemm->getContext(), found->second));
  }

  kg::NestOp nest;
  const Target &target;
  FreeAxes free;
  llvm::MapVector<Operation *, Chain, DenseMap<Operation *, unsigned>,
                  SmallVector<std::pair<Operation *, Chain>, 0>>
      chains;
  DenseMap<Operation *, Refusal> refusals;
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
