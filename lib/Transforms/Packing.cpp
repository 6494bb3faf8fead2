#include "Packing.h"

using namespace mlir;

namespace kgen {
namespace {

bool overlap(const DenseSet<Value> &a, const DenseSet<Value> &b) {
  return llvm::any_of(a, [&](Value value) { return b.contains(value); });
}

/// Whether the order of the two matters. The stores of a nest never write the same element.
bool conflict(const Bundle &a, const Bundle &b) {
  return overlap(a.writes, b.reads) || overlap(a.reads, b.writes);
}

Value destinationOf(Operation *store) { return kg::rootOf(cast<kg::StoreOp>(store).getTensor()); }

/// Whether `added` can be a further nest of `launch`.
bool canShare(const Group &launch, const Bundle &added) {
  constexpr int64_t LongestSerial = 64, LeastRatio = 16;
  const Bundle &first = launch.front();
  if (first.family == Family::Chain || added.family == Family::Chain || first.scan || added.scan)
    return false;
  if (first.family == Family::Gemm || added.family == Family::Gemm)
    return first.family == added.family && first.gemm.a == added.gemm.a &&
           storageTypeOf(first.gemm.b[0]) == storageTypeOf(added.gemm.b[0]) &&
           sameSet(first.gemm.k, added.gemm.k) && sameSet(first.gemm.groups, added.gemm.groups) &&
           !first.gemm.isRanged() && !added.gemm.isRanged() && !first.gemm.unpacks() &&
           !added.gemm.unpacks();
  if (first.family == Family::Map && added.family == Family::Map)
    return true;
  // Plain threads do not wait for each other, so they cannot update what they reduce.
  if (!added.major.empty() && overlap(added.reads, added.writes))
    return false;
  // Whether it is small depends on the number of rows, and plain threads sum in another order.
  if (!added.major.empty() &&
      added.stores[0]->getParentOfType<ModuleOp>()->hasAttr(kg::BatchInvariantKey))
    return false;
  // A nest that is small beside the kernel runs in a few extra blocks.
  return added.work <= first.work / LeastRatio && added.major.size() <= 4 &&
         added.work / LongestSerial <= countOf(added.kept);
}

class Packer {
public:
  explicit Packer(FreeAxes &free) : free(free) {}

  Packing run(kg::NestOp nest) {
    DenseSet<Value> read;
    for (auto load : nest.getOps<kg::LoadOp>())
      read.insert(kg::rootOf(load.getTensor()));
    // Temporaries come first, and are in the order of their uses already. Updates of tensors that
    // the nest also reads come last. Large results go before small ones, which may then join them.
    auto rank = [&](Operation *store) {
      if (!holdsEarlierData(destinationOf(store)))
        return std::pair<int, int64_t>(0, 0);
      return std::pair<int, int64_t>(read.contains(destinationOf(store)) ? 2 : 1,
                                     -std::ssize(free.domainOf(store)));
    };
    SmallVector<Operation *> order = storesOf(nest);
    llvm::stable_sort(order, [&](Operation *a, Operation *b) { return rank(a) < rank(b); });
    for (Operation *store : order)
      if (!place(bundleOf(store)))
        packing.stranded.push_back(store);
    return std::move(packing);
  }

private:
  Bundle bundleOf(Operation *store) {
    Bundle bundle{.stores = {store}, .kept = free.domainOf(store)};
    bundle.work = countOf(bundle.kept);
    for (Operation *op : sliceOf(store)) {
      if (std::optional<Access> access = Access::of(op))
        (access->writes() ? bundle.writes : bundle.reads).insert(kg::rootOf(access->tensor));
      if (isa<kg::ScanOp>(op))
        bundle.scan = op;
      if (!isMajor(op))
        continue;
      std::optional<Gemm> gemm = Gemm::match(op, free);
      bundle.family = gemm ? Family::Gemm : Family::Reduce;
      // A reduction that keeps fewer axes is repeated beside another: see `ridesAlong`.
      if (ArrayRef<Value> kept = free.of(op->getResult(0));
          bundle.major.empty() || kept.size() >= bundle.kept.size())
        bundle.kept = Axes(kept);
      bundle.work = std::max(bundle.work, workOf(op, free));
      if (gemm && bundle.major.empty())
        bundle.gemm = *gemm;
      else if (gemm)
        bundle.gemm.absorb(*gemm);
      bundle.major.insert(op);
    }
    if (std::optional<Chain> chain = Chain::of(bundle.major.getArrayRef(), free)) {
      bundle.family = Family::Chain;
      bundle.kept = chain->rows;
      bundle.chain = std::move(*chain);
    }
    return bundle;
  }

  /// Whether one thread of the bundle could overwrite what another has yet to read.
  bool races(const Bundle &bundle) {
    if (!overlap(bundle.reads, bundle.writes))
      return false;
    return llvm::any_of(sliceOf(bundle.stores), [&](Operation *op) {
      auto load = dyn_cast<kg::LoadOp>(op);
      return load && llvm::any_of(bundle.stores, [&](Operation *each) {
               auto store = cast<kg::StoreOp>(each);
               // A load of a temporary means the value that is stored; one of an argument, the
               // earlier data.
               return kg::rootOf(load.getTensor()) == destinationOf(store) &&
                      (!holdsEarlierData(destinationOf(store)) ||
                       load.getTensor() != store.getTensor() ||
                       !canOverwrite(load, store, bundle.stores, free, RowSharing::Shared));
             });
    });
  }

  /// The two as one nest, if they fit one schedule and that saves work. `added` has one store.
  std::optional<Bundle> merge(const Bundle &bundle, const Bundle &added) {
    bool related = overlap(bundle.reads, added.reads) || overlap(bundle.writes, added.writes);
    if (added.scan != bundle.scan)
      return std::nullopt;
    if (added.family != bundle.family &&
        (added.family == Family::Chain || bundle.family == Family::Chain))
      return std::nullopt;
    if (added.family == Family::Map || bundle.family == Family::Map) {
      Axes domain = free.domainOf(added.stores.front());
      auto isAlike = [&](Operation *store) { return sameSet(free.domainOf(store), domain); };
      if ((!related && added.family != bundle.family) || llvm::none_of(bundle.stores, isAlike))
        return std::nullopt;
    } else if (!related || bundle.family != added.family || !sameSet(bundle.kept, added.kept)) {
      return std::nullopt;
    }

    Bundle both = bundle;
    if (bundle.family == Family::Map) {
      both.family = added.family;
      both.kept = added.kept;
      both.gemm = added.gemm;
    }
    if (bundle.family == Family::Chain && !both.chain.absorb(added.chain, free))
      return std::nullopt;
    for (Operation *op : added.major)
      if (both.major.insert(op) && bundle.family == Family::Gemm &&
          !both.gemm.absorb(*Gemm::match(op, free)))
        return std::nullopt;
    if (llvm::any_of(both.major,
                     [&](Operation *op) { return Pick::match(op, free).has_value(); }) &&
        !Pick::matchAll(both.major.getArrayRef(), free))
      return std::nullopt;
    both.stores.push_back(added.stores.front());
    both.reads.insert_range(added.reads);
    both.writes.insert_range(added.writes);
    both.work = std::max(both.work, added.work);
    return races(both) ? std::nullopt : std::optional(std::move(both));
  }

  /// Adds `added` to a nest of `launch`, whose other nests must be independent of it.
  bool join(Group &launch, const Bundle &added) {
    auto conflicts = llvm::count_if(launch, [&](auto &other) { return conflict(other, added); });
    for (auto [index, bundle] : llvm::enumerate(launch)) {
      if (conflicts > (conflict(bundle, added) ? 1 : 0))
        continue;
      std::optional<Bundle> both = merge(bundle, added);
      // Each nest joined the launch under its family at the time, which a merge must not upset.
      if (!both || (both->family != bundle.family && launch.size() > 1))
        continue;
      if (index > 0 && !canShare(launch, *both))
        continue;
      bundle = std::move(*both);
      return true;
    }
    return false;
  }

  /// The launches that overwrite an argument that `added` reads.
  SmallVector<Group *> overwritersOf(const Bundle &added) {
    SmallVector<Group *> found;
    for (Value tensor : added.reads)
      if (holdsEarlierData(tensor) && written.contains(tensor))
        for (Group &launch : packing.launches)
          if (!llvm::is_contained(found, &launch) &&
              llvm::any_of(launch, [&](auto &other) { return other.writes.contains(tensor); }))
            found.push_back(&launch);
    return found;
  }

  bool place(Bundle added) {
    constexpr size_t MostNests = 8;
    if (races(added))
      return false;
    SmallVector<Group *> overwriters = overwritersOf(added);
    written.insert_range(added.writes);

    // It must run no earlier than the last launch that it conflicts with, and no later than one
    // that overwrites what it reads.
    Group *host = nullptr;
    for (Group &launch : llvm::reverse(packing.launches)) {
      if (llvm::all_of(overwriters, [&](Group *other) { return other == &launch; }) &&
          join(launch, added))
        return true;
      if (llvm::any_of(launch, [&](const Bundle &other) { return conflict(other, added); }))
        break;
      if (!host && launch.size() < MostNests && canShare(launch, added))
        host = &launch;
    }
    if (!overwriters.empty())
      return false;
    (host ? *host : packing.launches.emplace_back()).push_back(std::move(added));
    return true;
  }

  FreeAxes &free;
  Packing packing;
  DenseSet<Value> written;
};

} // namespace

Packing pack(kg::NestOp nest, FreeAxes &free) { return Packer(free).run(nest); }

int64_t workOf(Operation *reduction, FreeAxes &free) {
  return countOf(unite(free.of(reduction->getResult(0)), free.of(reduction->getOperands())));
}

} // namespace kgen
