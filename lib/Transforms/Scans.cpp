#include "Scans.h"

#include "Statements.h"
#include "kgen/Analysis/Subscripts.h"
#include "kgen/Schedule/Scan.h"

using namespace mlir;

namespace kgen {
namespace {

using gradient::NestBuilder;

/// A reduction of `term` along an axis, up to an i64 `edge` or from it on.
struct Prefix {
  Value term, edge;
  bool isSuffix;
};

/// The prefix or suffix of `axis` over which `test` holds.
std::optional<Prefix> rangeOf(arith::CmpIOp test, Value axis, NestBuilder &nest) {
  using enum arith::CmpIPredicate;
  arith::CmpIPredicate predicate = test.getPredicate();
  if (!llvm::is_contained({slt, sle, sgt, sge}, predicate))
    return std::nullopt;
  Value low = test.getLhs(), high = test.getRhs();
  if (predicate == sgt || predicate == sge)
    std::swap(low, high);
  std::optional<int64_t> rise = stepAlong(high, axis, nest.free),
                         fall = stepAlong(low, axis, nest.free);
  if (!rise || !fall || std::abs(*rise - *fall) != 1 || !intervalOf(low) || !intervalOf(high))
    return std::nullopt;
  // The test is that `room + (rise - fall) * axis` is positive.
  IRMapping atZero;
  for (Value other : nest.free.of(test.getResult()))
    atZero.map(other, other == axis ? nest.index(0) : other);
  Number room = numberOf(nest, copyInto(nest, high, atZero)) -
                numberOf(nest, copyInto(nest, low, atZero)) +
                (predicate == sle || predicate == sge);
  bool isSuffix = *rise > *fall;
  return Prefix{{}, (isSuffix ? room.constant(1) - room : room).value, isSuffix};
}

/// The prefix or suffix that one of the tests of `condition` picks out of `term`.
std::optional<Prefix> pickedBy(Value condition, Value term, Value axis, NestBuilder &nest) {
  if (auto test = condition.getDefiningOp<arith::CmpIOp>())
    if (std::optional<Prefix> found = rangeOf(test, axis, nest))
      return Prefix{term, found->edge, found->isSuffix};
  if (auto both = condition.getDefiningOp<arith::AndIOp>())
    for (unsigned side : {0, 1})
      if (std::optional<Prefix> found = pickedBy(both->getOperand(side), term, axis, nest)) {
        found->term = nest.onlyIf(both->getOperand(1 - side), found->term);
        return found;
      }
  return std::nullopt;
}

/// A sum of `where(s <= t, term, 0)`, which is also what a prefix's gradient is.
std::optional<Prefix> maskedPrefixOf(Value value, Value axis, NestBuilder &nest) {
  auto select = value.getDefiningOp<arith::SelectOp>();
  if (!select || (!matchPattern(select.getFalseValue(), m_Zero()) &&
                  !matchPattern(select.getFalseValue(), m_AnyZeroFloat())))
    return std::nullopt;
  if (auto found = pickedBy(select.getCondition(), select.getTrueValue(), axis, nest))
    return found;
  std::optional<Prefix> inner = maskedPrefixOf(select.getTrueValue(), axis, nest);
  if (inner)
    inner->term = nest.onlyIf(select.getCondition(), inner->term);
  return inner;
}

/// The axis whose position `edge` is, or is one past, if that is like `swept` and not among
/// `fixed`.
Value followedBy(Value edge, Value swept, ArrayRef<Value> fixed, FreeAxes &free) {
  Axes moving(free.of(edge));
  if (moving.size() != 1 || extentOf(moving[0]) != extentOf(swept) ||
      llvm::is_contained(fixed, moving[0]) || stepAlong(edge, moving[0], free) != 1)
    return {};
  Interval range = intervalOf(edge);
  return range && (range->first == 0 || range->first == 1) ? moving[0] : Value();
}

/// The reduction of no terms.
Value emptyLike(Value value, kg::Reduction kind, NestBuilder &nest) {
  bool isSum = kind == kg::Reduction::Sum, isMax = kind == kg::Reduction::Max;
  if (value.getType().isF32())
    return nest.real(isSum ? 0 : isMax ? -INFINITY : INFINITY);
  auto [lowest, highest] = kg::limitsOf(value.getType());
  return Number{&nest, value}.constant(isSum ? 0 : isMax ? lowest : highest).value;
}

/// `reduce` over all its axes but the one at `place`.
Value reduceOthers(kg::ReduceOp reduce, size_t place, NestBuilder &nest) {
  if (reduce.getAxes().size() == 1)
    return reduce.getValue();
  auto without = [&](ValueRange all) {
    SmallVector<Value> rest(all);
    if (!rest.empty())
      rest.erase(rest.begin() + place);
    return rest;
  };
  Axes others = without(reduce.getAxes());
  bool isBounded = llvm::any_of(
      others, [&](Value axis) { return startAlong(reduce, axis) || endAlong(reduce, axis); });
  return nest.make<kg::ReduceOp>(
      reduce.getKind(), reduce.getValue(), ValueRange(others),
      ValueRange(without(isBounded ? reduce.getBounds() : ValueRange())),
      ValueRange(without(isBounded ? reduce.getStarts() : ValueRange())));
}

Value rewrite(kg::ReduceOp reduce);

/// The prefix along the axis at `place` whose edge follows another axis. The reduction's other
/// axes and bounds go into its terms.
std::optional<Prefix> followingPrefixOf(kg::ReduceOp reduce, size_t place, NestBuilder &nest) {
  Value axis = reduce.getAxes()[place];
  for (bool isSuffix : {false, true}) {
    Value edge = isSuffix ? startAlong(reduce, axis) : endAlong(reduce, axis),
          other = isSuffix ? endAlong(reduce, axis) : startAlong(reduce, axis);
    SmallVector<Value> rest(reduce->getOperands());
    if (!edge)
      continue;
    rest.erase(llvm::find(rest, edge));
    if (!followedBy(edge, axis, nest.free.of(rest), nest.free))
      continue;
    Value term = reduceOthers(reduce, place, nest);
    if (auto inner = term.getDefiningOp<kg::ReduceOp>(); term != reduce.getValue())
      term = rewrite(inner);
    if (other) {
      Number at = numberOf(nest, axis), limit{&nest, other};
      term = nest.make<arith::SelectOp>(isSuffix ? at < limit : limit < at + 1, term,
                                        emptyLike(term, reduce.getKind(), nest));
    }
    return Prefix{term, edge, isSuffix};
  }
  return std::nullopt;
}

/// The same along the only axis, for any edge or for a mask.
std::optional<Prefix> prefixOf(kg::ReduceOp reduce, NestBuilder &nest) {
  Value axis = reduce.getAxes().front(), start = startAlong(reduce, axis);
  if (Value end = endAlong(reduce, axis); start || end)
    return start && end ? std::nullopt
                        : std::optional(Prefix{reduce.getValue(), start ? start : end, !end});
  return reduce.getKind() == kg::Reduction::Sum ? maskedPrefixOf(reduce.getValue(), axis, nest)
                                                : std::nullopt;
}

class Scanner {
public:
  Scanner(kg::ReduceOp reduce, Value swept, const Prefix &prefix, NestBuilder &nest)
      : kind(reduce.getKind()), swept(swept), prefix(prefix), nest(nest), settings(reduce) {}

  /// The scan along the axis that the edge follows. Null if there is none.
  Value inPlace() {
    Value axis = followedBy(prefix.edge, swept, nest.free.of(prefix.term), nest.free);
    if (!axis)
      return {};
    return scan(termAlong(axis), axis, (intervalOf(prefix.edge)->first == 1) == prefix.isSuffix);
  }

  /// Stores the scan of the whole row, and reads it at the edge.
  Value throughMemory() {
    Axes axes = axesOf(prefix.term, swept);
    Value saved = save(scan(prefix.term, swept, false), axes);
    Number edge{&nest, prefix.edge}, length{&nest, nest.lengthOf(swept, 64)};
    edge = edge.with<arith::MinSIOp>(length).with<arith::MaxSIOp>(edge.constant(0));
    Value found =
        nest.loadPadded(saved, replaced(axes, swept, (edge + (prefix.isSuffix - 1)).value));
    return nest.make<arith::SelectOp>(prefix.isSuffix ? edge < length : edge.constant(0) < edge,
                                      found, emptyLike(found, kind, nest));
  }

private:
  static Axes replaced(Axes subscripts, Value axis, Value by) {
    llvm::replace(subscripts, axis, by);
    return subscripts;
  }

  /// Those of a scan of `term`, in the order of its data. A GEMM writes either order, so there they
  /// follow a store that has `like` in the place of `axis`, if there is one.
  Axes axesOf(Value term, Value axis, Value like = {}) {
    Axes axes = unite(nest.free.of(term), axis);
    SmallVector<Access> loads = loadsBehind(term);
    if (llvm::none_of(sliceOf(term.getDefiningOp() ? term.getDefiningOp() : axis.getDefiningOp()),
                      [&](Operation *op) { return Gemm::match(op, nest.free).has_value(); }))
      return loads.empty() ? axes : sortLike(largestOf(loads), axes);
    for (const Access &access : accessesOf(storesOf(nest.nest)))
      if (like && sameSet(access.axes(), replaced(axes, axis, like)))
        return replaced(sortLike(access, access.axes()), like, axis);
    return axes;
  }

  Value allocate(Type element, ArrayRef<kg::SizeAttr> shape, StringRef reason) {
    return temporaryBefore(nest.nest, nest.loc, element, shape, "prefix", reason);
  }

  Value save(Value value, ArrayRef<Value> axes) {
    Value saved = allocate(storageTypeOf(value), shapeOf(axes),
                           "a scan's terms or results are needed at other points than their own");
    nest.store(value, saved, axes);
    return saved;
  }

  /// The term, with `axis` in place of the swept one.
  Value termAlong(Value axis) {
    auto isFixed = [&](Value value) { return !llvm::is_contained(nest.free.of(value), swept); };
    if (isFixed(prefix.term))
      return prefix.term;
    SmallVector<Operation *> moved =
        sliceOf(prefix.term.getDefiningOp(), [&](Value it) { return it == swept || isFixed(it); });
    // Another reduction may run over `axis`.
    if (llvm::any_of(moved, llvm::IsaPred<kg::ReduceOp, kg::ScanOp>)) {
      Axes axes = axesOf(prefix.term, swept, axis);
      return nest.load(save(prefix.term, axes), replaced(axes, swept, axis));
    }
    IRMapping copies;
    copies.map(swept, axis);
    for (Operation *op : moved)
      nest.builder.clone(*op, copies);
    return copies.lookup(prefix.term);
  }

  /// The length of the segments into which rows are cut so that they fill the GPU; 0 for none.
  int64_t segmentFor(Value term, Value axis) {
    constexpr int64_t RowSegment = 4096, EnoughRows = 512, EnoughColumns = 1 << 15;
    int64_t length = countOf(axis), rows = countOf(subtract(nest.free.of(term), axis));
    if (settings.batchInvariant)
      return length > RowSegment ? RowSegment : 0;
    if (!scansColumns(term, axis, settings))
      return length > 4 * RowSegment && rows < EnoughRows ? RowSegment : 0;
    if (length <= 128 || rows >= EnoughColumns)
      return 0;
    return length * rows >= 1 << 26 ? 128 : 32;
  }

  /// A segment starts from the scan of the totals of those before it.
  Value scan(Value term, Value axis, bool isExclusive) {
    int64_t segment = segmentFor(term, axis);
    auto make = [&](Value start, bool exclusive, bool total) {
      return nest.make<kg::ScanOp>(kind, term, axis, start, segment, prefix.isSuffix, exclusive,
                                   total);
    };
    if (segment == 0)
      return make({}, isExclusive, false);
    Value each = nest.axis("segment", quotientOf(nest.nest, extentOf(axis), segment, true));
    Axes axes = axesOf(term, axis), own = replaced(axes, axis, each);
    Axes at = replaced(axes, axis, (numberOf(nest, axis) >> llvm::Log2_64(segment)).value);
    const char *reason = "long rows are scanned in segments, to fill the GPU";
    Value totals = allocate(term.getType(), shapeOf(own), reason),
          starts = allocate(term.getType(), shapeOf(own), reason);
    nest.store(make({}, false, true), totals, at);
    nest.store(scan(nest.load(totals, own), each, true), starts, own);
    return make(nest.loadPadded(starts, at), isExclusive, false);
  }

  kg::Reduction kind;
  Value swept;
  Prefix prefix;
  NestBuilder &nest;
  Settings settings;
};

/// What takes the place of `reduce`, which may be itself.
Value rewrite(kg::ReduceOp reduce) {
  // Below these, reducing each prefix by itself takes less time than a further launch.
  constexpr int64_t Shortest = 256, FewestPrefixes = 64, FewestTerms = int64_t{1} << 24;
  using enum kg::Reduction;
  Axes swept(reduce.getAxes());
  if (!llvm::is_contained({Sum, Max, Min}, reduce.getKind()) || !isMajor(reduce) ||
      isChained(reduce) || isScores(reduce) || countOf(swept) == 0 ||
      llvm::any_of(swept, [](Value axis) { return countOf(axis) > INT32_MAX / 2; }))
    return reduce;
  NestBuilder nest = before(reduce);
  for (auto [place, axis] : llvm::enumerate(swept))
    if (std::optional<Prefix> prefix = followingPrefixOf(reduce, place, nest))
      return Scanner(reduce, axis, *prefix, nest).inPlace();
  std::optional<Prefix> prefix = swept.size() == 1 ? prefixOf(reduce, nest) : std::nullopt;
  if (!prefix)
    return reduce;
  Scanner scanner(reduce, swept[0], *prefix, nest);
  if (Value result = scanner.inPlace())
    return result;
  bool pays =
      countOf(swept) >= Shortest &&
      countOf(subtract(nest.free.of(prefix->edge), nest.free.of(prefix->term))) >= FewestPrefixes &&
      (Settings(reduce).batchInvariant ||
       countOf(unite(nest.free.of(reduce.getResult()), swept)) >= FewestTerms);
  return pays ? scanner.throughMemory() : reduce;
}

} // namespace

void formScans(kg::NestOp nest) {
  if (nest->getParentOfType<ModuleOp>()->hasAttr(kg::LiteralPlanKey))
    return;
  for (kg::ReduceOp reduce : llvm::to_vector(nest.getOps<kg::ReduceOp>()))
    if (Value result = rewrite(reduce); result != reduce.getResult())
      reduce.replaceAllUsesWith(result);
  eraseDeadOps(nest);
}

} // namespace kgen
