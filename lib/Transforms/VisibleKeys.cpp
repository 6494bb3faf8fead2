// A condition is a *mask* if no reduction gains anything from a point where it fails. One that
// compares the key with anything else is solved for the key, which gives each row a span of keys.
// Other conditions, such as a tensor of booleans, are left to be evaluated at every point.
#include "VisibleKeys.h"

#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Subscripts.h"
#include "kgen/Dialect/Tile.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace kgen {
namespace {

using Test = arith::CmpIPredicate;

/// No axis is this long.
constexpr int64_t Far = int64_t{1} << 40;

enum class Known : uint8_t { Nothing, Zero, Lowest, True, False };

Known constantOf(Value value) {
  if (matchPattern(value, m_AnyZeroFloat()))
    return Known::Zero;
  if (matchPattern(value, m_NegInfFloat()))
    return Known::Lowest;
  if (value.getType().isInteger(1) && matchPattern(value, m_Constant()))
    return matchPattern(value, m_Zero()) ? Known::False : Known::True;
  return Known::Nothing;
}

/// What is known of an op's result. The other operands are taken to be finite.
Known propagate(Operation *op, ArrayRef<Known> of, Ranges &ranges) {
  using enum Known;
  auto isPositive = [&](unsigned place) { return ranges.of(op->getOperand(place)).sign == 1; };
  auto when = [](bool holds, Known known) { return holds ? known : Nothing; };
  auto product = [&] {
    if (of[0] == Zero || of[1] == Zero)
      return Zero;
    return when((of[0] == Lowest && isPositive(1)) || (of[1] == Lowest && isPositive(0)), Lowest);
  };
  auto sum = [&](Known x, Known y) {
    return x == Lowest || y == Lowest ? Lowest : when(x == y, x);
  };
  return TypeSwitch<Operation *, Known>(op)
      .Case([&](arith::SelectOp) {
        return of[0] == True ? of[1] : of[0] == False ? of[2] : when(of[1] == of[2], of[1]);
      })
      .Case([&](arith::AndIOp) { return when(llvm::is_contained(of, False), False); })
      .Case([&](arith::OrIOp) { return when(llvm::is_contained(of, True), True); })
      .Case([&](arith::XOrIOp) {
        return when(!llvm::is_contained(of, Nothing), of[0] == of[1] ? False : True);
      })
      .Case([&](arith::MulFOp) { return product(); })
      .Case([&](arith::AddFOp) { return sum(of[0], of[1]); })
      .Case([&](math::FmaOp) { return sum(product(), of[2]); })
      .Case([&](arith::SubFOp) { return when(of[0] == Lowest || of[0] == of[1], of[0]); })
      .Case([&](arith::DivFOp) { return when(of[0] == Zero || isPositive(1), of[0]); })
      .Case([&](arith::NegFOp) { return when(of[0] == Zero, Zero); })
      .Case([&](arith::MaximumFOp) {
        return of[0] == Lowest ? of[1] : when(of[1] == Lowest || of[0] == of[1], of[0]);
      })
      .Case([&](kg::RoundOp round) {
        return when(of[0] == Zero || round.getTo().getIntOrFloatBitWidth() > 8,
                    when(isa<FloatType>(round.getTo()), of[0]));
      })
      .Case<math::ExpOp, math::Exp2Op, kg::SigmoidOp, kg::WeightOp>(
          [&](auto) { return when(of[0] == Lowest, Zero); })
      .Default(Nothing);
}

/// The keys in `[from, below)`.
struct Span {
  Value from, below;
};
/// A condition holds for no key outside `possible`, and for all in `certain`.
struct Solution {
  Span possible, certain;
};
/// `slope * key + offset`.
struct Line {
  int64_t slope;
  Value offset;
};

class Solver {
public:
  Solver(ImplicitLocOpBuilder &b, Problem &problem, ArrayRef<Value> keys)
      : b(b), chain(problem.structure.chain), free(problem.free), keys(keys),
        slice(chain.sliceAfterScores()) {}

  void run() {
    Span bounds = {chain.start() ? chain.start() : number(0),
                   chain.end() ? chain.end() : number(Far)};
    Solution all = {bounds, bounds};
    SmallVector<Value> holds, fails;
    for (Operation *op : slice)
      for (bool wanted : {true, false}) {
        Value condition = op->getResult(0);
        // Each part of a conjunction is a mask by itself.
        if (!condition.getType().isInteger(1) || isa<arith::XOrIOp>(op) ||
            isConjunction(op, wanted) || !isMask(condition, wanted))
          continue;
        if (std::optional<Solution> solution = solve(condition, wanted)) {
          all = both(all, *solution);
          (wanted ? holds : fails).push_back(condition);
        }
      }
    tile::KeysOp::create(b, all.possible.from, all.possible.below, all.certain.from,
                         all.certain.below, holds, fails);
  }

private:
  static bool isConjunction(Operation *op, bool wanted) {
    return wanted ? isa<arith::AndIOp>(op) : isa<arith::OrIOp>(op);
  }

  bool isMask(Value condition, bool wanted) {
    if (llvm::any_of(sliceOf(condition.getDefiningOp()), llvm::IsaPred<kg::ReduceOp>))
      return false;
    DenseMap<Value, Known> known = {{condition, wanted ? Known::False : Known::True}};
    auto of = [&](Value value) { return known.lookup_or(value, constantOf(value)); };
    for (Operation *op : slice)
      if (!matchPattern(op, m_Constant()))
        known.try_emplace(op->getResult(0),
                          propagate(op, llvm::map_to_vector(op->getOperands(), of), ranges));
    return llvm::all_of(chain.reductions(), [&](kg::ReduceOp reduce) {
      return llvm::is_contained({kg::Reduction::Sum, kg::Reduction::Max}, reduce.getKind()) &&
             of(reduce.getValue()) ==
                 (reduce.getKind() == kg::Reduction::Sum ? Known::Zero : Known::Lowest);
    });
  }

  Value number(int64_t value) { return arith::ConstantIntOp::create(b, value, 64); }
  template <class Op, class... Operands> Value make(Operands... operands) {
    return b.createOrFold<Op>(operands...);
  }
  Value plus(Value x, int64_t y) { return make<arith::AddIOp>(x, number(y)); }
  Value times(Value x, int64_t y) { return make<arith::MulIOp>(x, number(y)); }
  Span meet(Span x, Span y) {
    return {make<arith::MaxSIOp>(x.from, y.from), make<arith::MinSIOp>(x.below, y.below)};
  }
  Span hull(Span x, Span y) {
    return {make<arith::MinSIOp>(x.from, y.from), make<arith::MaxSIOp>(x.below, y.below)};
  }
  Span choose(Value condition, Span yes, Span no) {
    return {make<arith::SelectOp>(condition, yes.from, no.from),
            make<arith::SelectOp>(condition, yes.below, no.below)};
  }
  Solution both(Solution x, Solution y) {
    return {meet(x.possible, y.possible), meet(x.certain, y.certain)};
  }
  Solution either(Solution x, Solution y) {
    Span shared = meet(x.certain, y.certain);
    auto lengthOf = [&](Span span) { return make<arith::SubIOp>(span.below, span.from); };
    Span longer = choose(make<arith::CmpIOp>(Test::sge, lengthOf(x.certain), lengthOf(y.certain)),
                         x.certain, y.certain);
    return {hull(x.possible, y.possible),
            choose(make<arith::CmpIOp>(Test::sle, shared.from, shared.below),
                   hull(x.certain, y.certain), longer)};
  }

  std::optional<Solution> solve(Value condition, bool wanted) {
    Span everything = {number(0), number(Far)}, nothing = {number(Far), number(0)};
    Operation *op = condition.getDefiningOp();
    if (isa_and_present<arith::ExtUIOp>(op) && op->getOperand(0).getType().isInteger(1))
      return solve(op->getOperand(0), wanted);
    if (!condition.getType().isInteger(1) && !isa_and_present<arith::SelectOp>(op))
      return std::nullopt;
    if (condition.getType().isInteger(1) && intersect(free.of(condition), keys).empty()) {
      Span span =
          wanted ? choose(condition, everything, nothing) : choose(condition, nothing, everything);
      return Solution{span, span};
    }
    if (isa<arith::XOrIOp>(op) && matchPattern(op->getOperand(1), m_One()))
      return solve(op->getOperand(0), !wanted);
    if (isa<arith::AndIOp, arith::OrIOp>(op)) {
      std::optional<Solution> x = solve(op->getOperand(0), wanted),
                              y = solve(op->getOperand(1), wanted);
      if (!x || !y)
        return std::nullopt;
      return isConjunction(op, wanted) ? both(*x, *y) : either(*x, *y);
    }
    if (auto select = dyn_cast<arith::SelectOp>(op)) {
      std::array parts = {solve(select.getCondition(), true), solve(select.getTrueValue(), wanted),
                          solve(select.getCondition(), false),
                          solve(select.getFalseValue(), wanted)};
      if (llvm::is_contained(parts, std::nullopt))
        return std::nullopt;
      return either(both(*parts[0], *parts[1]), both(*parts[2], *parts[3]));
    }
    auto compare = dyn_cast<arith::CmpIOp>(op);
    if (!compare)
      return std::nullopt;
    Test test = wanted ? compare.getPredicate() : arith::invertPredicate(compare.getPredicate());
    Value left = compare.getLhs(), right = compare.getRhs();
    // `where` makes integers of the conditions that it picks from.
    if ((test == Test::eq || test == Test::ne) && matchPattern(right, m_Zero()) &&
        left.getDefiningOp<arith::SelectOp>())
      return solve(left, test == Test::ne);
    std::optional<Span> span;
    if (test == Test::slt || test == Test::sle)
      span = whereBelow(left, right, test == Test::sle);
    if (test == Test::sgt || test == Test::sge)
      span = whereBelow(right, left, test == Test::sge);
    if (test == Test::eq)
      if (auto x = whereBelow(left, right, true), y = whereBelow(right, left, true); x && y)
        span = meet(*x, *y);
    return span ? std::optional(Solution{*span, *span}) : std::nullopt;
  }

  std::optional<Span> whereBelow(Value left, Value right, bool orEqual) {
    auto distance = left.getDefiningOp<math::AbsIOp>();
    auto [dividend, over] = quotientIn(distance ? distance.getOperand() : left);
    auto [bound, under] = quotientIn(right);
    std::optional<Line> x = lineOf(dividend), y = lineOf(bound);
    if (!x || !y || x->slope == y->slope || ((distance || over > 1) && y->slope != 0) ||
        (under > 1 && x->slope != 0) || (distance && over > 1))
      return std::nullopt;
    // From here on, x < y. For whole numbers, x // c < y is x < y * c, and x < y // c is
    // (x + 1) * c <= y.
    if (under > 1)
      x->offset = plus(times(plus(x->offset, !orEqual), under), -1);
    else
      y->offset = times(plus(y->offset, orEqual), over);
    Span span = whereBelow(*x, *y);
    return distance ? meet(span, whereBelow({-x->slope, times(x->offset, -1)}, *y)) : span;
  }

  Span whereBelow(Line x, Line y) {
    Value gap = make<arith::SubIOp>(y.offset, x.offset);
    int64_t slope = x.slope - y.slope;
    auto over = [&](Value value, int64_t divisor) {
      return make<arith::FloorDivSIOp>(value, number(divisor));
    };
    if (slope > 0)
      return {number(0), over(plus(gap, slope - 1), slope)};
    return {plus(over(times(gap, -1), -slope), 1), number(Far)};
  }

  /// `value` as a dividend and a constant divisor, which is 1 unless the keys are divided.
  std::pair<Value, int64_t> quotientIn(Value value) {
    constexpr int64_t Largest = 1 << 20;
    if (auto quotient = value.getDefiningOp<arith::FloorDivSIOp>();
        quotient && !intersect(free.of(value), keys).empty())
      if (int64_t divisor = getConstantIntValue(quotient.getRhs()).value_or(0);
          divisor > 1 && divisor <= Largest)
        return {quotient.getLhs(), divisor};
    return {value, 1};
  }

  std::optional<Line> lineOf(Value value) {
    std::optional<int64_t> slope;
    auto inner = kg::SizeAttr::get(b.getContext(), 1);
    for (Value axis : llvm::reverse(keys)) {
      if (extentOf(axis).is(1))
        continue;
      std::optional<int64_t> step = stepAlong(value, axis, free);
      slope = slope ? slope : step;
      if (!step || (*slope != 0 && !inner.isStatic()) || *step != *slope * inner.getFactor())
        return std::nullopt;
      inner = inner * extentOf(axis);
    }
    if (!value.getType().isInteger(32) && !value.getType().isInteger(64))
      return std::nullopt;
    IRMapping atZero;
    for (Value axis : keys)
      atZero.map(axis, arith::ConstantIndexOp::create(b, 0).getResult());
    auto isFixed = [&](Value each) { return intersect(free.of(each), keys).empty(); };
    if (!isFixed(value))
      for (Operation *op : sliceOf(value.getDefiningOp(), isFixed))
        if (!isa<kg::AxisOp>(op))
          b.clone(*op, atZero);
    Value offset = atZero.lookupOrDefault(value);
    offset = offset.getType().isInteger(32)
                 ? make<arith::ExtSIOp>(b.getI64Type(), offset)
                 : make<arith::MaxSIOp>(make<arith::MinSIOp>(offset, number(Far)), number(-Far));
    return Line{slope.value_or(0), offset};
  }

  ImplicitLocOpBuilder &b;
  const Chain &chain;
  FreeAxes &free;
  Ranges ranges;
  ArrayRef<Value> keys;
  SmallVector<Operation *> slice;
};

} // namespace

void addVisibleKeys(ImplicitLocOpBuilder &b, Problem &problem, ArrayRef<Value> keys) {
  Solver(b, problem, keys).run();
}

} // namespace kgen
