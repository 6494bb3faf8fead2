// Computes the reductions of many prefixes of one row from the totals of its blocks.
//
// A prefix is some whole blocks and a part of the next. The whole blocks are a prefix of the
// totals, which is found in the same way. A suffix is a prefix of the row read backwards.
#include "Statements.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Analysis/Subscripts.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_BLOCKPREFIXES
#include "kgen/Passes.h.inc"

namespace {

using gradient::NestBuilder;

/// A row has blocks of 2^3 terms, and its totals blocks of 2^4.
constexpr int64_t TermBits = 3, TotalBits = 4;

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

bool isZero(Value value) {
  auto literal = value.getDefiningOp<kg::LiteralOp>();
  return literal ? literal.getValue().isZero() : matchPattern(value, m_Zero());
}

/// A sum of `where(s <= t, term, 0)`, which is also what a prefix's gradient is.
std::optional<Prefix> maskedPrefixOf(Value value, Value axis, NestBuilder &nest) {
  auto select = value.getDefiningOp<arith::SelectOp>();
  if (!select || !isZero(select.getFalseValue()))
    return std::nullopt;
  if (auto test = select.getCondition().getDefiningOp<arith::CmpIOp>())
    if (std::optional<Prefix> found = rangeOf(test, axis, nest))
      return Prefix{select.getTrueValue(), found->edge, found->isSuffix};
  std::optional<Prefix> inner = maskedPrefixOf(select.getTrueValue(), axis, nest);
  if (inner)
    inner->term = nest.onlyIf(select.getCondition(), inner->term);
  return inner;
}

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
  Scanner(kg::ReduceOp reduce, const Prefix &prefix)
      : reduce(reduce), prefix(prefix), statement(cast<kg::NestOp>(reduce->getParentOp())) {}

  Value run(NestBuilder &nest) {
    Value axis = reduce.getAxes().front();
    Axes axes = findTerms(unite(nest.free.of(prefix.term), axis));
    place = llvm::find(axes, axis) - axes.begin();
    Number edge{&nest, prefix.edge}, length{&nest, nest.lengthOf(axis, 64)};
    edge = edge.with<arith::MinSIOp>(length).with<arith::MaxSIOp>(edge.constant(0));
    Value count = (prefix.isSuffix ? length - edge : edge).value;
    return reduceFirst({&nest, nest.make<kg::RoundOp>(count, Type(nest.builder.getI32Type()))},
                       terms, axes);
  }

private:
  static ArrayRef<kg::SizeAttr> extentsOf(Value tensor) {
    return cast<kg::TensorType>(tensor.getType()).getShape();
  }

  /// Sets `terms` to a tensor that holds them, and returns `axes` in the order of its own.
  Axes findTerms(Axes axes) {
    if (auto load = prefix.term.getDefiningOp<kg::LoadOp>())
      if (Axes own(load.getSubscripts()); sameSet(axes, own)) {
        terms = load.getTensor();
        return own;
      }
    if (SmallVector<Access> loads = loadsBehind(prefix.term); !loads.empty())
      axes = sortLike(largestOf(loads), axes);
    terms = allocate(storageTypeOf(prefix.term), shapeOf(axes));
    NestBuilder saver = newStatement();
    IRMapping copies;
    auto subscripts =
        llvm::map_to_vector(axes, [&](Value each) { return copyInto(saver, each, copies); });
    saver.store(copyInto(saver, prefix.term, copies), terms, subscripts);
    return axes;
  }

  NestBuilder newStatement() {
    OpBuilder builder(statement);
    return NestBuilder(kg::NestOp::create(builder, reduce.getLoc()));
  }

  Value allocate(Type element, ArrayRef<kg::SizeAttr> shape) {
    OpBuilder builder(statement);
    auto made = kg::AllocOp::create(builder, reduce.getLoc(),
                                    kg::TensorType::getDense(element, shape), "prefix");
    made->setAttr(kg::ReasonKey,
                  builder.getStringAttr("prefixes are made from the totals of blocks"));
    return made;
  }

  /// The element of `row` at `position`; the other subscripts are those of `axes`.
  Value read(Number position, Value row, ArrayRef<Value> axes) const {
    NestBuilder &nest = *position.nest;
    if (row == terms && prefix.isSuffix)
      position = numberOf(nest, nest.make<kg::ExtentOp>(extentsOf(row)[place]), 32) - position + -1;
    SmallVector<Value> subscripts(axes);
    subscripts[place] = position.value;
    return nest.loadPadded(row, subscripts);
  }

  /// `value` where `condition` holds, and elsewhere what leaves a reduction unchanged.
  Value onlyIf(NestBuilder &nest, Value condition, Value value) {
    if (reduce.getKind() == kg::Reduction::Sum)
      return nest.onlyIf(condition, value);
    bool isMax = reduce.getKind() == kg::Reduction::Max;
    if (value.getType().isF32())
      return nest.make<arith::SelectOp>(condition, value, nest.real(isMax ? -INFINITY : INFINITY));
    auto [lowest, highest] = kg::limitsOf(value.getType());
    return nest.make<arith::SelectOp>(
        condition, value, Number{&nest, value}.constant(isMax ? lowest : highest).value);
  }

  Value combine(NestBuilder &nest, Value a, Value b) {
    bool isFloat = a.getType().isF32();
    if (reduce.getKind() == kg::Reduction::Sum)
      return isFloat ? nest.make<arith::AddFOp>(a, b) : nest.make<arith::AddIOp>(a, b);
    if (reduce.getKind() == kg::Reduction::Max)
      return isFloat ? nest.make<arith::MaximumFOp>(a, b) : nest.make<arith::MaxSIOp>(a, b);
    return isFloat ? nest.make<arith::MinimumFOp>(a, b) : nest.make<arith::MinSIOp>(a, b);
  }

  /// Reduces the 2^bits elements of a block, or those of them below `end`.
  Value reduceBlock(Number block, int64_t bits, std::optional<Number> end, Value row,
                    ArrayRef<Value> axes) {
    NestBuilder &nest = *block.nest;
    Value member = nest.axis("member", kg::SizeAttr::get(row.getContext(), 1 << bits));
    Number position = block * block.constant(1 << bits) + numberOf(nest, member, 32);
    Value value = read(position, row, axes);
    return nest.make<kg::ReduceOp>(reduce.getKind(),
                                   end ? onlyIf(nest, position < *end, value) : value,
                                   ValueRange(member), ValueRange(), ValueRange());
  }

  /// Reduces the first `count` elements of `row`.
  Value reduceFirst(Number count, Value row, ArrayRef<Value> axes) {
    int64_t bits = row == terms ? TermBits : TotalBits;
    SmallVector<kg::SizeAttr> shape(extentsOf(row));
    if (kg::Symbols(reduce).valueOf(shape[place]) <= 1 << bits)
      return reduceBlock(count.constant(0), bits, count, row, axes);
    shape[place] = quotientOf(reduce, shape[place], 1 << bits);

    Value totals = allocate(reduce.getType(), shape), running = allocate(reduce.getType(), shape);
    NestBuilder up = newStatement();
    SmallVector<Value> own = up.axesOf(totals);
    up.store(reduceBlock(numberOf(up, own[place], 32), bits, {}, row, own), totals, own);
    NestBuilder down = newStatement();
    own = down.axesOf(running);
    down.store(reduceFirst(numberOf(down, own[place], 32) + 1, totals, own), running, own);
    // After the statements that it needs, which were made after it.
    down.nest->moveBefore(statement);

    NestBuilder &nest = *count.nest;
    Number whole = count >> bits;
    return combine(nest, onlyIf(nest, whole.constant(0) < whole, read(whole + -1, running, axes)),
                   reduceBlock(whole, bits, count, row, axes));
  }

  kg::ReduceOp reduce;
  Prefix prefix;
  kg::NestOp statement;
  /// The row, and which of its axes is reduced.
  Value terms;
  size_t place = 0;
};

void rewrite(kg::ReduceOp reduce, bool isInvariant) {
  // Below these, reducing each prefix by itself takes less time than the further launches.
  constexpr int64_t Shortest = 256, FewestPrefixes = 64, FewestTerms = int64_t{1} << 24;
  using enum kg::Reduction;
  Axes swept(reduce.getAxes());
  if (swept.size() != 1 || !llvm::is_contained({Sum, Max, Min}, reduce.getKind()) ||
      countOf(swept) < Shortest || countOf(swept) > INT32_MAX / 2 ||
      (!isInvariant && countOf(unite(FreeAxes().of(reduce.getResult()), swept)) < FewestTerms))
    return;
  NestBuilder nest = before(reduce);
  std::optional<Prefix> prefix = prefixOf(reduce, nest);
  if (prefix &&
      countOf(subtract(nest.free.of(prefix->edge), nest.free.of(prefix->term))) >= FewestPrefixes)
    reduce.replaceAllUsesWith(Scanner(reduce, *prefix).run(nest));
}

struct BlockPrefixes : impl::BlockPrefixesBase<BlockPrefixes> {
  void runOnOperation() override {
    if (getOperation()->hasAttr(kg::LiteralPlanKey))
      return;
    SmallVector<kg::ReduceOp> reductions;
    getOperation().walk([&](kg::ReduceOp reduce) { reductions.push_back(reduce); });
    for (kg::ReduceOp reduce : reductions)
      rewrite(reduce, getOperation()->hasAttr(kg::BatchInvariantKey));
  }
};

} // namespace
} // namespace kgen
