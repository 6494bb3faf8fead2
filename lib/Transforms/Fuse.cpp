// Cuts each nest into kernels.
//
// A *cut* sends a value through memory: it gains a store to a new temporary, and its users a load.
// Fusion starts with none, and cuts until every store's slice fits a family. It then packs the
// stores into nests, and starts over with more cuts if two nests would compute the same reduction.
#include "kgen/Analysis/Structure.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_FUSE
#include "kgen/Passes.h.inc"

namespace {

/// Stores that will share a nest.
struct Section {
  SmallVector<Operation *> stores;
  llvm::SetVector<Operation *> major;
  Family family = Family::Map;
  /// What the reductions keep; for a map, the domain.
  Axes kept;
  Contraction contraction;
  DenseSet<Value> reads, writes;
  /// The iterations of its largest reduction or store.
  int64_t work = 0;
};

using Kernel = std::vector<Section>;

class Fusion {
public:
  Fusion(kg::NestOp nest, bool explain) : nest(nest), explain(explain) {}

  void run() {
    SmallVector<Kernel> kernels;
    do {
      while (cutNestedReduction() || cutCastFactor() || cutRefusedReduction() || cutOverwrite())
        ;
      kernels = pack();
    } while (cutRepeatedReduction(kernels));

    OpBuilder builder(nest);
    for (const Kernel &kernel : kernels) {
      auto group = kg::GroupOp::create(builder, kernel[0].stores[0]->getLoc());
      for (const Section &section : kernel)
        copyInto(group, section);
    }
    nest.erase();
  }

private:
  //===--- Cutting ---===//

  /// Sends `value` through a temporary, for the uses that `through` picks. Always returns true.
  bool cut(Value value, StringRef reason, function_ref<bool(OpOperand &)> through = nullptr) {
    Location loc = value.getLoc();
    if (explain)
      emitRemark(loc) << "goes through memory: " << reason;
    Axes axes(free->of(value));
    if (SmallVector<Access> sources = accessesOf(sliceOf(value.getDefiningOp()));
        !sources.empty()) {
      // The columns of a product go innermost; anything else keeps the order of what it is made
      // from.
      std::optional<Contraction> product = Contraction::match(value.getDefiningOp(), *free);
      if (!product)
        axes = sortLike(largestOf(sources), axes);
    }
    OpBuilder builder(nest);
    auto type = kg::TensorType::getDense(
        storageTypeOf(value), llvm::map_to_vector(axes, [](Value axis) { return extentOf(axis); }));
    Value temporary = kg::AllocOp::create(builder, loc, type, "cut");
    builder.setInsertionPointAfterValue(value);
    auto store = kg::StoreOp::create(builder, loc, value, temporary, axes);
    value.replaceUsesWithIf(kg::LoadOp::create(builder, loc, temporary, axes), [&](OpOperand &use) {
      return use.getOwner() != store && (!through || through(use));
    });
    free.emplace();
    return true;
  }

  /// Cuts at a reduction, or at a later rounding to a narrow type that all its uses pass through.
  bool cutAfter(Operation *reduction, StringRef reason) {
    Value value = reduction->getResult(0);
    for (auto round : nest.getOps<kg::RoundOp>()) {
      if (round.getTo().getIntOrFloatBitWidth() >= 32 || round->isBeforeInBlock(reduction) ||
          !sameSet(free->of(round.getResult()), free->of(value)) || !isOnlyPath(round, reduction))
        continue;
      // If the rounded value is only stored, this has been tried.
      if (!llvm::all_of(round->getUsers(), llvm::IsaPred<kg::StoreOp>))
        return cut(round, reason);
    }
    return cut(value, reason);
  }

  bool isOnlyPath(Value gate, Operation *source) {
    return !llvm::is_contained(sliceOf(storesOf(nest), [&](Value v) { return v == gate; }), source);
  }

  bool cutNestedReduction() {
    for (auto outer : nest.getOps<kg::ReduceOp>()) {
      bool product = Contraction::match(outer, *free).has_value();
      SmallVector<Operation *> slice = sliceOf(outer.getOperation());
      for (Operation *inner : llvm::reverse(slice)) {
        if (inner == outer || !isMajor(inner))
          continue;
        if (!intersect(free->of(inner->getResult(0)), Axes(outer.getAxes())).empty())
          return cutAfter(inner, "another reduction needs it at many points");
        if (product && !cutCastFactor())
          cutAfter(inner, "it feeds a matrix product");
        if (product)
          return true;
      }
    }
    return false;
  }

  /// A factor that is computed and then cast would be computed again for every tile that needs it.
  bool cutCastFactor() {
    constexpr int64_t OneTile = 64;
    for (auto sum : nest.getOps<kg::ReduceOp>()) {
      std::optional<Contraction> product = Contraction::match(sum, *free);
      for (int side = 0; product && side < 2; ++side, product->swapFactors())
        if (auto round = product->a.getDefiningOp<kg::RoundOp>();
            round && round.getTo().getIntOrFloatBitWidth() < 32 &&
            (countOf(product->n) > OneTile || llvm::any_of(sliceOf(round.getOperation()), isMajor)))
          return cut(round, "it is a factor of a matrix product");
    }
    return false;
  }

  int64_t workOf(Operation *reduction) {
    return countOf(unite(free->of(reduction->getResult(0)), free->of(reduction->getOperands())));
  }

  bool cutRefusedReduction() {
    for (Operation *store : storesOf(nest)) {
      auto major = llvm::filter_to_vector(sliceOf(store), isMajor);
      if (major.empty())
        continue;
      // What keeps the most axes is nearest to the store's own domain.
      auto rank = [&](Operation *op) {
        return std::pair(free->of(op->getResult(0)).size(), workOf(op));
      };
      Operation *anchor =
          *llvm::max_element(major, [&](auto a, auto b) { return rank(a) < rank(b); });
      Axes kept(free->of(anchor->getResult(0)));
      std::optional<Contraction> product = Contraction::match(anchor, *free);
      if (product && !sameSet(kept, free->domainOf(store)))
        return cutAfter(anchor, "a matrix product is stored at other points than its own");
      for (Operation *op : major) {
        if (op == anchor)
          continue;
        std::optional<Contraction> other = Contraction::match(op, *free);
        if (!sameSet(free->of(op->getResult(0)), kept))
          return cutAfter(op, "its kernel's other reductions keep different axes");
        if (product ? !other || !product->absorb(*other) : other.has_value())
          return cutAfter(other ? op : anchor,
                          "a matrix product shares a kernel only with its like");
      }
    }
    return false;
  }

  /// Whether `store` could overwrite something that `stores` have yet to read.
  bool overwrites(kg::StoreOp store, ArrayRef<Operation *> stores) {
    return llvm::any_of(sliceOf(stores), [&](Operation *op) {
      auto load = dyn_cast<kg::LoadOp>(op);
      return load && kg::rootOf(load.getTensor()) == kg::rootOf(store.getTensor()) &&
             (load.getTensor() != store.getTensor() || !canOverwrite(load, store, stores, *free));
    });
  }

  static bool writesArgument(Operation *store) {
    return isa<BlockArgument>(kg::rootOf(cast<kg::StoreOp>(store).getTensor()));
  }

  /// The stores to `inout` tensors that this nest also reads. They run last, after all those reads.
  SmallVector<Operation *> updates() {
    DenseSet<Value> read;
    for (auto load : nest.getOps<kg::LoadOp>())
      read.insert(kg::rootOf(load.getTensor()));
    return llvm::filter_to_vector(storesOf(nest), [&](Operation *store) {
      return writesArgument(store) && read.contains(kg::rootOf(Access::of(store)->tensor));
    });
  }

  bool cutOverwrite() {
    SmallVector<Operation *> late = updates();
    if (late.empty() || !pack().empty())
      return false;
    for (Operation *store : late)
      for (Value operand : store->getOperands())
        if (operand.getDefiningOp() && operand.getDefiningOp()->getParentOp() == nest &&
            llvm::any_of(accessesOf(sliceOf(operand.getDefiningOp())), [&](const Access &load) {
              return llvm::any_of(late, [&](Operation *other) {
                return kg::rootOf(Access::of(other)->tensor) == kg::rootOf(load.tensor);
              });
            }))
          return cut(operand, "it is read from memory that the same statements overwrite",
                     [&](OpOperand &use) { return use.getOwner() == store; });
    llvm_unreachable("updates that read no updated tensor can always be ordered");
  }

  bool cutRepeatedReduction(ArrayRef<Kernel> kernels) {
    DenseSet<Operation *> seen;
    Operation *last = nullptr;
    for (const Kernel &kernel : kernels)
      for (const Section &section : kernel)
        for (Operation *op : section.major)
          if (!seen.insert(op).second && (!last || last->isBeforeInBlock(op)))
            last = op;
    return last && cutAfter(last, "two kernels need it");
  }

  //===--- Packing ---===//

  Section sectionOf(Operation *store) {
    Section section{.stores = {store}, .kept = free->domainOf(store)};
    section.work = countOf(section.kept);
    for (Operation *op : sliceOf(store)) {
      if (std::optional<Access> access = Access::of(op))
        (access->writes() ? section.writes : section.reads).insert(kg::rootOf(access->tensor));
      if (!isMajor(op))
        continue;
      std::optional<Contraction> product = Contraction::match(op, *free);
      section.family = product ? Family::Contraction : Family::Reduce;
      section.kept = Axes(free->of(op->getResult(0)));
      section.work = std::max(section.work, workOf(op));
      if (product && section.major.empty())
        section.contraction = *product;
      else if (product)
        section.contraction.absorb(*product);
      section.major.insert(op);
    }
    return section;
  }

  static bool overlap(const DenseSet<Value> &a, const DenseSet<Value> &b) {
    return llvm::any_of(a, [&](Value value) { return b.contains(value); });
  }

  static bool conflict(const Section &a, const Section &b) {
    return overlap(a.writes, b.reads) || overlap(a.reads, b.writes);
  }

  /// Adds `added`'s store to the nest of `section`, if they fit one schedule and that saves work.
  bool join(Section &section, const Section &added) {
    Section joined = section;
    Operation *store = added.stores.front();
    bool sameDomain = llvm::any_of(section.stores, [&](Operation *other) {
      return sameSet(free->domainOf(other), free->domainOf(store));
    });
    bool related = overlap(section.reads, added.reads) || overlap(section.writes, added.writes);
    if (added.family == Family::Map || section.family == Family::Map) {
      if (!sameDomain || (!related && added.family != section.family))
        return false;
      if (section.family == Family::Map)
        joined.family = added.family, joined.kept = added.kept,
        joined.contraction = added.contraction;
    } else if (section.family != added.family || !sameSet(section.kept, added.kept) || !related) {
      return false;
    } else if (added.family == Family::Contraction) {
      for (Operation *op : added.major)
        if (!section.major.contains(op) &&
            !joined.contraction.absorb(*Contraction::match(op, *free)))
          return false;
    }

    joined.stores.push_back(store);
    joined.major.insert_range(added.major);
    joined.reads.insert_range(added.reads);
    joined.writes.insert_range(added.writes);
    joined.work = std::max(joined.work, added.work);
    for (Operation *each : joined.stores) {
      auto written = cast<kg::StoreOp>(each);
      if (joined.reads.contains(kg::rootOf(written.getTensor())) &&
          (!writesArgument(each) || overwrites(written, joined.stores)))
        return false;
    }
    section = std::move(joined);
    return true;
  }

  /// Whether `added` can be a further nest of `kernel`.
  static bool canShareLaunch(const Kernel &kernel, const Section &added) {
    constexpr size_t MostNests = 8;
    constexpr int64_t LongestSerial = 64, LeastRatio = 16;
    const Section &first = kernel.front();
    if (kernel.size() == MostNests)
      return false;
    if (first.family == Family::Contraction || added.family == Family::Contraction)
      return first.family == added.family && first.contraction.a == added.contraction.a &&
             storageTypeOf(first.contraction.b[0]) == storageTypeOf(added.contraction.b[0]) &&
             sameSet(first.contraction.k, added.contraction.k);
    if (first.family == Family::Map && added.family == Family::Map)
      return true;
    // A nest that is small beside the kernel runs plainly in a few extra blocks.
    return added.work * LeastRatio <= first.work && added.major.size() <= 4 &&
           added.work <= LongestSerial * countOf(added.kept);
  }

  /// Puts each store in the earliest kernel that takes it. Empty if an update cannot be placed.
  SmallVector<Kernel> pack() {
    SmallVector<Operation *> late = updates(), order = storesOf(nest);
    // Temporaries are in the order of their uses already. Large results go before small ones, which
    // may then join them.
    auto rank = [&](Operation *store) {
      if (!writesArgument(store))
        return std::pair<int, int64_t>(0, 0);
      return std::pair<int, int64_t>(llvm::is_contained(late, store) ? 2 : 1,
                                     -std::ssize(free->domainOf(store)));
    };
    llvm::stable_sort(order, [&](Operation *a, Operation *b) { return rank(a) < rank(b); });

    SmallVector<Kernel> kernels;
    DenseSet<Value> updated;
    for (Operation *store : order) {
      Section added = sectionOf(store);
      // Only the stores that update a tensor together may read it once that has begun.
      bool mustJoin = overlap(added.reads, updated);
      bool isLate = llvm::is_contained(late, store);
      if (isLate)
        updated.insert_range(added.writes);
      if (isLate && overwrites(cast<kg::StoreOp>(store), store))
        return {};
      if (place(kernels, added, mustJoin))
        continue;
      if (mustJoin)
        return {};
      kernels.push_back({std::move(added)});
    }
    return kernels;
  }

  bool place(SmallVector<Kernel> &kernels, const Section &added, bool mustJoin) {
    Kernel *host = nullptr;
    for (Kernel &kernel : llvm::reverse(kernels)) {
      auto conflicts = llvm::count_if(kernel, [&](const Section &s) { return conflict(s, added); });
      for (Section &section : kernel) {
        bool rides = &section != kernel.data() && section.family != kernel[0].family;
        bool othersFree = conflicts == (conflict(section, added) ? 1 : 0);
        bool grows = section.family != added.family && added.family != Family::Map;
        bool stale =
            mustJoin && llvm::any_of(kernels, [&](const Kernel &other) {
              return &other != &kernel && llvm::any_of(other, [&](const Section &s) {
                return overlap(s.writes, added.reads) && llvm::any_of(s.stores, writesArgument);
              });
            });
        if (othersFree && !stale && !(grows && kernel.size() > 1) &&
            (!rides || canShareLaunch(kernel, added)) && join(section, added))
          return true;
      }
      if (conflicts)
        break;
      if (!host && canShareLaunch(kernel, added))
        host = &kernel;
    }
    if (host && !mustJoin)
      host->push_back(added);
    return host && !mustJoin;
  }

  void copyInto(kg::GroupOp group, const Section &section) {
    auto builder = OpBuilder::atBlockEnd(group.getBody());
    auto copy = kg::NestOp::create(builder, section.stores[0]->getLoc());
    builder.setInsertionPointToEnd(copy.getBody());
    IRMapping mapping;
    for (Operation *op : sliceOf(section.stores)) {
      Operation *cloned = builder.clone(*op, mapping);
      // The last clause is that of the outermost op, or of the product that the kernel is built on.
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

  kg::NestOp nest;
  bool explain;
  std::optional<FreeAxes> free{std::in_place};
};

struct Fuse : impl::FuseBase<Fuse> {
  using FuseBase::FuseBase;
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      for (kg::NestOp nest : llvm::to_vector(function.getOps<kg::NestOp>()))
        Fusion(nest, explain).run();
  }
};

} // namespace
} // namespace kgen
