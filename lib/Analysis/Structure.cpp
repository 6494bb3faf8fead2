#include "kgen/Analysis/Structure.h"

#include "kgen/Analysis/Packed.h"
#include "kgen/Analysis/Subscripts.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace kgen {
namespace {

constexpr int64_t LongestUnrolled = 8;
/// With fewer rows or columns than this, an f32 GEMM is limited by memory, as reductions are.
constexpr int64_t NarrowestWideGemm = 8;

/// Whether a major reduction among `ops` varies along an axis that another reduction runs over,
/// other than the stacked ones.
bool hasNestedDependence(ArrayRef<Operation *> ops, ArrayRef<Value> stacked, FreeAxes &free) {
  return llvm::any_of(ops, [&](Operation *op) {
    auto outer = dyn_cast<kg::ReduceOp>(op);
    return outer && llvm::any_of(sliceOf(op), [&](Operation *inner) {
             if (inner == op || !isMajor(inner))
               return false;
             Axes swept = intersect(free.of(inner->getResult(0)), Axes(outer.getAxes()));
             return !swept.empty() && !(isMajor(op) && sameSet(swept, stacked));
           });
  });
}

/// Whether the result of `op` goes into `host` and no other reduction for which `isOther` holds.
bool servesOnly(Operation *op, Operation *host, function_ref<bool(Operation *)> isOther) {
  llvm::SetVector<Operation *> reached(op->user_begin(), op->user_end());
  for (size_t i = 0; i < reached.size(); ++i) {
    if (reached[i] != host && isOther(reached[i]))
      return false;
    if (reached[i] != host)
      reached.insert_range(reached[i]->getUsers());
  }
  return true;
}

std::optional<Gemm> matchAll(ArrayRef<Operation *> major, FreeAxes &free) {
  std::optional<Gemm> all;
  for (Operation *op : major) {
    std::optional<Gemm> one = Gemm::match(op, free);
    if (!one || llvm::count_if(sliceOf(op), isMajor) > 1 || (all && !all->absorb(*one)))
      return std::nullopt;
    if (!all)
      all = one;
  }
  return all;
}

/// Whether the columns of the GEMM should be its `m` axes, since the output is contiguous along
/// those.
bool isTransposed(const Gemm &gemm, ArrayRef<Operation *> stores) {
  Axes columns = largestOf(accessesOf(stores)).memoryOrder();
  return !columns.empty() && llvm::is_contained(gemm.m, columns.back());
}

/// Whether a sum's bounds cut its one axis into segments that a tensor gives, and its loads can
/// start anywhere along that axis.
bool isSegmented(kg::ReduceOp sum, FreeAxes &free) {
  return sum.getStarts().size() == 1 && !loadsBehind(sum.getStarts()[0]).empty() &&
         intersect(unite(free.of(sum.getStarts()), free.of(sum.getBounds())),
                   free.of(sum.getValue()))
             .empty() &&
         llvm::none_of(loadsBehind(sum.getValue()), [&](const Access &load) {
           return load.axes().size() > 1 && load.strideAlong(sum.getAxes()[0]).is(1);
         });
}

/// `b` is taken not to vary along `ignored`.
std::optional<Gemm> gemmOf(Value a, Value b, kg::ReduceOp sum, FreeAxes &free,
                           ArrayRef<Value> ignored = {}) {
  Axes k(sum.getAxes()), second = subtract(free.of(b), ignored);
  Axes keptA = subtract(free.of(a), k), keptB = subtract(second, k);
  Operation *product = productOf(sum, free);
  if (!product || !Gemm::fits(free.of(a), second, k) ||
      !(sum.getBounds().empty() || isSegmented(sum, free)))
    return std::nullopt;
  Gemm gemm{a, {b}, {sum}, intersect(keptA, keptB), subtract(keptA, keptB), subtract(keptB, keptA),
            k};
  gemm.batch = unite(gemm.batch, subtract(free.of(sum.getResult()), unite(keptA, keptB)));
  for (Operation *op = sum.getValue().getDefiningOp(); op != product;) {
    unsigned side = !subtract(k, free.of(op->getOperand(0))).empty();
    gemm.groups = unite(gemm.groups, intersect(k, free.of(op->getOperand(1 - side))));
    op = op->getOperand(side).getDefiningOp();
  }
  if (product == sum.getValue().getDefiningOp())
    return gemm;
  // No matrix instruction takes more than 32 terms.
  kg::SizeAttr size = extentOf(sum.getContext(), subtract(k, gemm.groups));
  bool isGrouped = !gemm.groups.empty() && size.isStatic() && size.getFactor() > 0 &&
                   size.getFactor() % 32 == 0 && !gemm.isRanged() &&
                   !sum->getParentOfType<ModuleOp>()->hasAttr(kg::LiteralPlanKey);
  return isGrouped ? std::optional(gemm) : std::nullopt;
}

kg::ReduceOp asLongSum(Operation *op) {
  auto sum = dyn_cast<kg::ReduceOp>(op);
  return sum && isMajor(op) && sum.getKind() == kg::Reduction::Sum &&
                 !sum.getType().isInteger(64) && !isChained(op)
             ? sum
             : nullptr;
}

bool isNarrow(const Gemm &gemm) {
  return storageTypeOf(gemm.a).getIntOrFloatBitWidth() < 32 &&
         storageTypeOf(gemm.b[0]).getIntOrFloatBitWidth() < 32;
}

std::optional<Gemm> gemmIn(Operation *op, FreeAxes &free) {
  kg::ReduceOp sum = asLongSum(op);
  Operation *product = sum ? productOf(sum, free) : nullptr;
  return product ? gemmOf(product->getOperand(0), product->getOperand(1), sum, free) : std::nullopt;
}

std::optional<Pick> pickIn(Operation *op, FreeAxes &free) {
  constexpr int64_t FewRows = 16;
  kg::ReduceOp sum = asLongSum(op);
  Operation *product = sum && !gemmIn(op, free) ? productOf(sum, free) : nullptr;
  for (unsigned side = 0; product && side < 2; ++side) {
    Value a = product->getOperand(side), b = product->getOperand(1 - side);
    for (const Access &load : loadsBehind(b))
      for (auto [key, extent] : llvm::zip(load.subscripts, load.type().getShape())) {
        Value own = key;
        Axes rows(free.of(key));
        if (key.getType().isIndex() || rows.empty() ||
            !intersect(rows, Axes(sum.getAxes())).empty())
          continue;
        // A sort, which rows along several axes need, pays only if several share an operand.
        int64_t least = kg::Symbols(op).valueOf(extent) * (rows.size() > 1 ? 2 : 1);
        std::optional<Gemm> gemm = gemmOf(a, b, sum, free, rows);
        SmallVector<Operation *> rest =
            sliceOf(b.getDefiningOp(), [&](Value v) { return v == own; });
        if (!gemm || !subtract(gemm->m, rows).empty() || gemm->isRanged() ||
            countOf(rows) < std::max(FewRows, least) || countOf(rows) >= (1 << 30) ||
            llvm::any_of(rows,
                         [&](Value row) { return llvm::is_contained(rest, row.getDefiningOp()); }))
          continue;
        gemm->m = rows, gemm->batch = subtract(gemm->batch, rows);
        return Pick{*gemm, key};
      }
  }
  return std::nullopt;
}

} // namespace

bool isMajor(Operation *op) {
  if (auto merge = dyn_cast<kg::MergeOp>(op))
    return cast<kg::TensorType>(merge.getFields()[0].getType()).getStrides().back().is(1);
  auto reduce = dyn_cast<kg::ReduceOp>(op);
  if (!reduce || op->hasAttr(kg::UnrolledKey))
    return false;
  kg::SizeAttr extent = extentOf(op->getContext(), Axes(reduce.getAxes()));
  return !extent.isStatic() || extent.getFactor() > LongestUnrolled;
}

bool ridesAlong(Operation *op, Operation *host, FreeAxes &free) {
  auto small = dyn_cast<kg::ReduceOp>(op), large = dyn_cast<kg::ReduceOp>(host);
  if (!small || !large)
    return false;
  Axes fewer(free.of(small.getResult())), more(free.of(large.getResult())), swept(small.getAxes());
  auto sweepsAlike = [&](kg::ReduceOp other) {
    return sameSet(swept, Axes(other.getAxes())) && llvm::all_of(swept, [&](Value axis) {
             return boundAlong(small, axis) == boundAlong(other, axis) &&
                    startAlong(small, axis) == startAlong(other, axis);
           });
  };
  if (fewer.size() >= more.size() || !subtract(fewer, more).empty() || !sweepsAlike(large))
    return false;
  // Reductions with the same axes ride along together, as a softmax's maximum and sum do. That
  // saves a launch, but a longer sweep gains more from being split.
  constexpr int64_t LongestTogether = 4096;
  auto module = op->getParentOfType<ModuleOp>();
  bool isAlone = module->hasAttr(kg::LiteralPlanKey) || module->hasAttr(kg::BatchInvariantKey) ||
                 countOf(swept) > LongestTogether;
  auto isOther = [&](Operation *each) {
    auto peer = dyn_cast<kg::ReduceOp>(each);
    return isMajor(each) && each != op &&
           (isAlone || !peer || !sameSet(free.of(peer.getResult()), fewer) || !sweepsAlike(peer));
  };
  SmallVector<Operation *> needed = sliceOf(op),
                           present = sliceOf(host, [&](Value v) { return v == small.getResult(); });
  bool isAwaited = llvm::is_contained(sliceOf(host), op);
  return llvm::none_of(needed, isOther) && llvm::count_if(present, isOther) == 1 &&
         (!isAwaited || servesOnly(op, host, isOther)) &&
         llvm::all_of(needed, [&](Operation *each) {
           return !isa<kg::LoadOp>(each) || llvm::is_contained(present, each);
         });
}

std::optional<int64_t> typicalLengthOf(Operation *op, FreeAxes &free) {
  auto reduce = dyn_cast<kg::ReduceOp>(op);
  if (!reduce || reduce.getStarts().empty())
    return std::nullopt;
  int64_t terms = 1, most = INT64_MAX;
  Axes segments;
  for (auto [axis, start, end] :
       llvm::zip(reduce.getAxes(), reduce.getStarts(), reduce.getBounds())) {
    int64_t length = countOf(axis);
    if (Interval from = intervalOf(start), to = intervalOf(end); from && to)
      length = std::clamp<int64_t>(std::max(to->first - from->first, to->second - from->second), 0,
                                   length);
    else if (!loadsBehind(start).empty())
      segments = unite(segments, free.of(start));
    if (llvm::MulOverflow(terms, length, terms))
      return std::nullopt;
    if (APInt cap;
        reduce.getAxes().size() == 1 &&
        matchPattern(
            end, m_Op<arith::MinSIOp>(matchers::m_Any(), m_Op<arith::AddIOp>(matchers::m_Val(start),
                                                                             m_ConstantInt(&cap)))))
      most = std::max<int64_t>(cap.getSExtValue(), 0);
  }
  return std::min(terms / std::max<int64_t>(countOf(segments), 1), most);
}

DenseMap<Operation *, int64_t> unrolledCopiesIn(ArrayRef<Operation *> slice, FreeAxes &free) {
  DenseMap<Operation *, Axes> unrolled;
  DenseMap<Operation *, int64_t> copies;
  for (Operation *op : llvm::reverse(slice)) {
    Axes axes =
        op->getNumResults() ? intersect(unrolled.lookup(op), free.of(op->getResult(0))) : Axes();
    copies[op] = countOf(axes);
    if (auto reduce = dyn_cast<kg::ReduceOp>(op); reduce && !isMajor(op))
      axes = unite(axes, Axes(reduce.getAxes()));
    for (Value operand : op->getOperands())
      if (Operation *source = operand.getDefiningOp(); source && !axes.empty())
        unrolled[source] = unite(unrolled[source], axes);
  }
  return copies;
}

Type storageTypeOf(Value factor) {
  if (auto load = factor.getDefiningOp<kg::LoadOp>())
    return load.getTensor().getType().getElementType();
  if (auto round = factor.getDefiningOp<kg::RoundOp>())
    return round.getTo();
  return factor.getType();
}

bool Gemm::fits(ArrayRef<Value> a, ArrayRef<Value> b, ArrayRef<Value> k) {
  return !subtract(a, unite(b, k)).empty() && !subtract(b, unite(a, k)).empty() &&
         !intersect(a, k).empty() && !intersect(b, k).empty();
}

Operation *productOf(kg::ReduceOp sum, FreeAxes &free) {
  Axes k(sum.getAxes());
  auto isScale = [&](Value value) { return !subtract(k, free.of(value)).empty(); };
  for (Operation *op = sum.getValue().getDefiningOp();
       isa_and_present<arith::MulFOp, arith::MulIOp, arith::DivFOp>(op);) {
    Value x = op->getOperand(0), y = op->getOperand(1);
    bool divides = isa<arith::DivFOp>(op);
    if (!divides && (Gemm::fits(free.of(x), free.of(y), k) || isScale(x) == isScale(y)))
      return op;
    if (isa<arith::MulIOp>(op) || (divides && (isScale(x) || !isScale(y))))
      break;
    op = (isScale(x) ? y : x).getDefiningOp();
  }
  return nullptr;
}

std::optional<Gemm> Gemm::match(Operation *op, FreeAxes &free) {
  std::optional<Gemm> found = gemmIn(op, free);
  return found && (isNarrow(*found) || hasManyRows(op, found->m, found->n)) ? found : std::nullopt;
}

std::optional<Gemm> Gemm::matchAny(Operation *op, FreeAxes &free) {
  std::optional<Pick> pick = pickIn(op, free);
  return pick ? pick->gemm : gemmIn(op, free);
}

std::optional<Pick> Pick::match(Operation *op, FreeAxes &free) {
  std::optional<Pick> found = pickIn(op, free);
  return found && isNarrow(found->gemm) && found->gemm.batch.empty() ? found : std::nullopt;
}

std::optional<Pick> Pick::matchAll(ArrayRef<Operation *> sums, FreeAxes &free) {
  std::optional<Pick> all;
  for (Operation *op : sums) {
    std::optional<Pick> one = match(op, free);
    if (!one || (all && !all->absorb(*one)))
      return std::nullopt;
    all = all ? all : one;
  }
  return all;
}

bool Gemm::unpacks() const {
  return llvm::any_of(std::array{a, b[0]}, [](Value operand) {
    std::optional<Packed> packed = Packed::of(operand);
    return packed && !packed->within.empty();
  });
}

bool Gemm::hasManyRows(Operation *sum, ArrayRef<Value> m, ArrayRef<Value> n) {
  return sum->getParentOfType<ModuleOp>()->hasAttr(kg::BatchInvariantKey) ||
         std::min(countOf(m), countOf(n)) >= NarrowestWideGemm;
}

std::optional<Gemm> Gemm::recordedBy(kg::GemmOp op, FreeAxes &free) {
  std::optional<Gemm> all;
  for (auto [b, sum] : llvm::zip(op.getB(), op.getSums())) {
    std::optional<Gemm> one = gemmOf(op.getA(), b, sum.getDefiningOp<kg::ReduceOp>(), free);
    if (!one || (all && !all->absorb(*one)))
      return std::nullopt;
    if (!all)
      all = one;
  }
  return all;
}

void Gemm::record(kg::NestOp nest) const {
  auto builder = OpBuilder::atBlockEnd(nest.getBody());
  kg::GemmOp::create(builder, sums.front()->getLoc(), a, b,
                     llvm::map_to_vector(sums, [](kg::ReduceOp sum) -> Value { return sum; }));
}

void Gemm::swapOperands() {
  std::swap(a, b.front());
  std::swap(m, n);
}

bool Gemm::absorb(Gemm other) {
  constexpr size_t MostSums = 4;
  Gemm merged = *this;
  if (merged.b.size() == 1 && merged.a != other.a && !llvm::is_contained(other.b, merged.a))
    merged.swapOperands();
  if (other.b.size() == 1 && other.a != merged.a)
    other.swapOperands();
  if (merged.a != other.a || !sameSet(merged.n, other.n) || !sameSet(merged.k, other.k) ||
      !sameSet(merged.batch, other.batch) || sums.size() + other.sums.size() > MostSums ||
      storageTypeOf(merged.b[0]) != storageTypeOf(other.b[0]) || !sameSet(groups, other.groups) ||
      isRanged() || other.isRanged() || unpacks() || other.unpacks())
    return false;
  llvm::append_range(merged.b, other.b);
  llvm::append_range(merged.sums, other.sums);
  *this = merged;
  return true;
}

Value Sweep::boundAlong(Value axis) const {
  auto reduce = dyn_cast<kg::ReduceOp>(ops.front());
  return reduce ? kgen::boundAlong(reduce, axis) : Value();
}

Value Sweep::startAlong(Value axis) const {
  auto reduce = dyn_cast<kg::ReduceOp>(ops.front());
  return reduce ? kgen::startAlong(reduce, axis) : Value();
}

Structure Structure::of(kg::NestOp nest, FreeAxes &free) {
  Structure result;
  result.stores = storesOf(nest);
  SmallVector<Operation *> ops = sliceOf(result.stores);
  result.major = llvm::filter_to_vector(ops, isMajor);
  if (result.stores.empty())
    return result;
  if (std::optional<Chain> chain = Chain::of(result.major, free);
      chain && chain->includes(result.major) && llvm::all_of(result.stores, [&](Operation *store) {
        return chain->canStore(free.domainOf(store));
      })) {
    result.family = Family::Chain;
    result.kept = chain->rows;
    if (const Chain::Link &link = chain->firsts[0]; chain->isDeep()) {
      result.family = Family::Gemm;
      result.kept = unite(chain->rows, chain->k);
      result.gemm = {link.a,   {link.b}, {link.sum}, subtract(chain->rows, chain->m),
                     chain->m, chain->k, link.own};
    }
    result.chain = std::move(*chain);
    return result;
  }

  auto hosts = llvm::filter_to_vector(result.major, [&](Operation *op) {
    return llvm::none_of(result.major, [&](Operation *host) { return ridesAlong(op, host, free); });
  });
  result.kept =
      hosts.empty() ? free.domainOf(result.stores[0]) : Axes(free.of(hosts[0]->getResult(0)));
  for (Operation *op : hosts) {
    result.stacked = unite(result.stacked, free.of(op->getResult(0)));
    result.kept = intersect(result.kept, free.of(op->getResult(0)));
  }
  Axes widest = std::exchange(result.stacked, subtract(result.stacked, result.kept));
  bool exact = llvm::all_of(
      result.stores, [&](Operation *store) { return sameSet(free.domainOf(store), result.kept); });
  if (result.major.empty()) {
    result.family = exact ? Family::Map : Family::Plain;
    if (auto scans = llvm::filter_to_vector(ops, llvm::IsaPred<kg::ScanOp>);
        exact && scans.size() == 1 && sameSet(free.of(scans[0]->getResult(0)), result.kept)) {
      result.family = Family::Scan;
      result.scan = cast<kg::ScanOp>(scans[0]);
    }
    return result;
  }
  bool alike = llvm::all_of(hosts, [&](Operation *op) {
    return sameSet(free.of(op->getResult(0)), result.kept) ||
           sameSet(free.of(op->getResult(0)), widest);
  });
  bool covered = llvm::all_of(result.stores, [&](Operation *store) {
    return subtract(result.kept, free.domainOf(store)).empty();
  });
  if (!alike || !covered || hasNestedDependence(ops, result.stacked, free))
    return result;

  result.family = Family::Reduce;
  auto records = nest.getOps<kg::GemmOp>();
  std::optional<Gemm> gemm =
      records.empty() ? matchAll(result.major, free) : Gemm::recordedBy(*records.begin(), free);
  if (gemm && gemm->sums.size() == result.major.size() && exact && result.stacked.empty()) {
    result.family = Family::Gemm;
    result.gemm = *gemm;
    if (records.empty() && gemm->b.size() == 1 && isTransposed(*gemm, result.stores))
      result.gemm.swapOperands();
  }
  return result;
}

SmallVector<Sweep> Structure::sweeps(FreeAxes &free) const {
  SmallVector<Sweep> found;
  auto add = [&](Sweep sweep) {
    auto *same = llvm::find_if(found, [&](const Sweep &other) {
      return other.level == sweep.level && other.isStacked == sweep.isStacked &&
             other.merges() == sweep.merges() && sameSet(other.axes, sweep.axes) &&
             llvm::all_of(sweep.axes, [&](Value axis) {
               return other.boundAlong(axis) == sweep.boundAlong(axis) &&
                      other.startAlong(axis) == sweep.startAlong(axis);
             });
    });
    if (same == found.end())
      found.push_back(std::move(sweep));
    else
      same->ops.push_back(sweep.ops.front());
  };

  DenseMap<Operation *, int> levels;
  int last = 0;
  for (Operation *op : major) {
    int level = 0;
    for (Operation *inner : sliceOf(op))
      if (inner != op && isMajor(inner))
        level = std::max(level, levels[inner] + 1);
    levels[op] = level;
    last = std::max(last, level + 1);
    auto reduce = dyn_cast<kg::ReduceOp>(op);
    add({reduce ? Axes(reduce.getAxes()) : Axes(),
         {op},
         level,
         free.of(op->getResult(0)).size() > kept.size()});
  }
  for (Operation *store : stores)
    if (isa<kg::StoreOp>(store))
      add({subtract(free.domainOf(store), kept), {store}, last});
  llvm::stable_sort(found, [](const Sweep &a, const Sweep &b) { return a.level < b.level; });
  return found;
}

bool canOverwrite(kg::LoadOp load, kg::StoreOp store, ArrayRef<Operation *> stores, FreeAxes &free,
                  RowSharing rows) {
  if (load.getTensor().getType().getShape() != store.getTensor().getType().getShape())
    return false;
  // One thread handles every constant subscript of a point. Subscripts that are data may repeat,
  // and then several threads meet at one element.
  for (auto [read, written] : llvm::zip(load.getSubscripts(), store.getSubscripts()))
    if (!read.getType().isIndex() || !written.getType().isIndex() ||
        (read != written && !(getConstantIntValue(read) && getConstantIntValue(written))))
      return false;

  // Follows the element to its stores: it must not be needed at other points too.
  Axes domain = free.domainOf(store);
  if (!sameSet(free.of(load.getResult()), domain))
    return false;
  // For each op that needs it, whether it is only by way of reductions of its whole row.
  DenseMap<Operation *, bool> throughRow = {{load, false}};
  for (Operation *op : sliceOf(stores)) {
    std::optional<bool> settled;
    for (Value operand : op->getOperands())
      if (auto found = throughRow.find(operand.getDefiningOp()); found != throughRow.end())
        settled = settled.value_or(true) && found->second;
    if (!settled)
      continue;
    if (auto reduce = dyn_cast<kg::ReduceOp>(op)) {
      // A major reduction has read its whole row before anything is stored.
      Axes swept(reduce.getAxes());
      bool isGemm = llvm::any_of(op->getUsers(), llvm::IsaPred<kg::GemmOp>) ||
                    Gemm::match(op, free) || isChained(op) || isScores(op);
      if (rows == RowSharing::Shared && isMajor(op) && !isGemm &&
          sameSet(unite(free.of(reduce.getResult()), swept), domain))
        settled = true;
      else if (!*settled && !intersect(swept, domain).empty())
        return false;
    } else if (op->getNumResults() == 0) {
      // The blocks that share a longer store would each reduce the row again.
      Axes own = free.domainOf(op);
      if (*settled ? !subtract(own, domain).empty() : !sameSet(own, domain))
        return false;
    }
    throughRow[op] = *settled;
  }
  return true;
}

bool needsSharedRows(kg::NestOp nest, FreeAxes &free) {
  for (auto store : nest.getOps<kg::StoreOp>())
    for (auto load : nest.getOps<kg::LoadOp>())
      if (load.getTensor() == store.getTensor() &&
          !canOverwrite(load, store, storesOf(nest), free, RowSharing::Repeated))
        return true;
  return false;
}

} // namespace kgen
