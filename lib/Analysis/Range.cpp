#include "kgen/Analysis/Range.h"

#include "kgen/Analysis/Axes.h"
#include "kgen/Analysis/Structure.h"

#include <cmath>

using namespace mlir;

namespace kgen {
namespace {

constexpr double Smallest = -149, Largest = 128, Precision = 24;
/// No tensor has more elements than 2 to this power.
constexpr double MostTerms = 40;

Range ofConstant(double value) {
  int sign = value < 0 ? -1 : 1;
  if (value == 0 || !std::isfinite(value))
    return {Largest, Smallest, sign};
  return {std::log2(std::abs(value)), std::log2(std::abs(value)), sign};
}

Range either(Range a, Range b) {
  return {std::min(a.least, b.least), std::max(a.most, b.most), a.sign == b.sign ? a.sign : 0};
}

Range inverse(Range range) { return {-range.most, -range.least, range.sign}; }
Range negated(Range range) { return {range.least, range.most, -range.sign}; }
Range root(Range range) { return {range.least / 2, range.most / 2, 1}; }

std::optional<double> constantOf(Value value) {
  APFloat real(0.0F);
  APInt integer;
  if (matchPattern(value, m_ConstantFloat(&real)))
    return real.convertToDouble();
  if (matchPattern(value, m_ConstantInt(&integer)))
    return static_cast<double>(integer.getSExtValue());
  return std::nullopt;
}

bool holdsType(Type from, Type to) {
  auto source = dyn_cast<FloatType>(from), target = dyn_cast<FloatType>(to);
  if (!source || !target)
    return from == to;
  Range inner = Range::of(from), outer = Range::of(to);
  return source.getFPMantissaWidth() <= target.getFPMantissaWidth() && inner.least >= outer.least &&
         inner.most <= outer.most && (from == to || target.getWidth() > 8);
}

/// The lowest and the highest value of an integer.
using Interval = std::pair<int64_t, int64_t>;

bool isWithin(Interval inner, Interval outer) {
  return inner.first >= outer.first && inner.second <= outer.second;
}

Interval intervalOf(Value value, int depth) {
  Interval whole = kg::limitsOf(value.getType());
  if (APInt constant; matchPattern(value, m_ConstantInt(&constant)))
    return {constant.getSExtValue(), constant.getSExtValue()};
  Operation *op = value.getDefiningOp();
  if (isa_and_present<kg::LoadOp, kg::RoundOp>(op))
    return kg::limitsOf(storageTypeOf(value));
  if (isa_and_present<arith::ExtUIOp>(op))
    return {0, 1};
  if (depth == 0 || !value.getType().isInteger(32) ||
      !isa_and_present<arith::MaxSIOp, arith::MinSIOp, arith::SelectOp, arith::AddIOp,
                       arith::SubIOp, arith::MulIOp, arith::AndIOp, arith::ShRSIOp>(op))
    return whole;
  auto [a, b] = intervalOf(op->getOperands().take_back(2)[0], depth - 1);
  auto [c, d] = intervalOf(op->getOperands().back(), depth - 1);
  Interval found =
      TypeSwitch<Operation *, Interval>(op)
          .Case([&](arith::MaxSIOp) { return Interval{std::max(a, c), std::max(b, d)}; })
          .Case([&](arith::MinSIOp) { return Interval{std::min(a, c), std::min(b, d)}; })
          .Case([&](arith::AddIOp) { return Interval{a + c, b + d}; })
          .Case([&](arith::SubIOp) { return Interval{a - d, b - c}; })
          .Case(
              [&](arith::MulIOp) -> Interval { return std::minmax({a * c, a * d, b * c, b * d}); })
          .Case([&](arith::AndIOp) {
            return c >= 0 ? Interval{0, d} : a >= 0 ? Interval{0, b} : whole;
          })
          .Case([&](arith::ShRSIOp) {
            int64_t least = std::clamp<int64_t>(c, 0, 31);
            return Interval{std::min<int64_t>(a, 0) >> least, std::max<int64_t>(b, 0) >> least};
          })
          .Default(Interval{std::min(a, c), std::max(b, d)});
  return isWithin(found, whole) ? found : whole;
}

bool isExactIn(Value value, Type to, Ranges &ranges, int depth) {
  auto real = dyn_cast<FloatType>(to);
  if (!real)
    return value.getType().isSignlessInteger() &&
           isWithin(intervalOf(value, depth), kg::limitsOf(to));
  if (int64_t most = int64_t{1} << real.getFPMantissaWidth(); !value.getType().isF32())
    return real.getWidth() > 8 &&
           (ranges.of(value).most <= real.getFPMantissaWidth() ||
            (value.getType().isInteger(32) && isWithin(intervalOf(value, depth), {-most, most})));
  if (APFloat constant(0.0F); matchPattern(value, m_ConstantFloat(&constant))) {
    bool inexact = false;
    return constant.convert(real.getFloatSemantics(), APFloat::rmNearestTiesToEven, &inexact) ==
               APFloat::opOK &&
           (real.getWidth() > 8 || constant.isFinite());
  }
  Operation *op = value.getDefiningOp();
  if (!op || depth == 0)
    return to.isF32();
  auto holds = [&](Value operand) { return isExactIn(operand, to, ranges, depth - 1); };
  return TypeSwitch<Operation *, bool>(op)
      .Case([&](kg::LoadOp load) {
        return holdsType(load.getTensor().getType().getElementType(), to);
      })
      .Case([&](kg::RoundOp round) {
        return holdsType(round.getTo(), to) || (round.getTo().isF32() && holds(round.getValue()));
      })
      .Case<arith::NegFOp, math::AbsFOp, arith::MaximumFOp, arith::MinimumFOp, arith::SelectOp>(
          [&](auto) {
            return llvm::all_of(op->getOperands().drop_front(isa<arith::SelectOp>(op)), holds);
          })
      .Default(to.isF32());
}

} // namespace

Range Range::of(Type storage) {
  if (auto real = dyn_cast<FloatType>(storage)) {
    const llvm::fltSemantics &semantics = real.getFloatSemantics();
    return {std::log2(APFloat::getSmallest(semantics).convertToDouble()),
            std::log2(APFloat::getLargest(semantics).convertToDouble())};
  }
  if (storage.isUnsignedInteger())
    return {0, 1.0 * storage.getIntOrFloatBitWidth(), 1};
  return {0, storage.isIndex() ? 63 : storage.getIntOrFloatBitWidth() - 1.0};
}

Range Range::operator*(const Range &other) const {
  return {least + other.least, most + other.most, sign * other.sign};
}

Range Ranges::sumOf(Range range, ArrayRef<Value> axes) {
  bool known = llvm::all_of(axes, [](Value axis) { return extentOf(axis).isStatic(); });
  double terms =
      known ? std::log2(std::max<double>(static_cast<double>(countOf(axes)), 1)) : MostTerms;
  return {range.least - (range.sign ? 0 : Precision), range.most + terms, range.sign};
}

Range Ranges::of(Value value) {
  if (!value.getDefiningOp())
    return Range::of(value.getType());
  if (!known.contains(value))
    for (Operation *op :
         sliceOf(value.getDefiningOp(), [&](Value v) { return known.contains(v); })) {
      Range range = derive(op);
      known[op->getResult(0)] = {std::max(range.least, Smallest), std::min(range.most, Largest),
                                 range.sign};
    }
  return known.at(value);
}

bool Ranges::mayCancel(Operation *sum) {
  return of(sum->getOperand(0)).sign * of(sum->getOperand(1)).sign !=
         (isa<arith::SubFOp>(sum) ? -1 : 1);
}

Range Ranges::derive(Operation *op) {
  Type type = op->getResult(0).getType();
  if (std::optional<double> constant = constantOf(op->getResult(0)))
    return ofConstant(*constant);
  if (auto load = dyn_cast<kg::LoadOp>(op))
    return Range::of(load.getTensor().getType().getElementType());
  if (op->getNumOperands() == 0 || isa<kg::MergeOp>(op))
    return Range::of(type);

  Value first = op->getOperand(0), last = op->getOperands().back();
  Range x = of(first), y = of(last);
  auto add = [&](Range other) {
    Range sum = either(x, other);
    sum.most += 1;
    if (!sum.sign)
      sum.least -= Precision;
    // Such as the epsilon under a root.
    for (Value term : {first, last})
      if (std::optional<double> floor = constantOf(term); sum.sign && floor && *floor != 0)
        sum.least = of(term).least;
    return sum;
  };
  auto integer = [&](double most) {
    return most < Range::of(type).most ? Range{0, most} : Range::of(type);
  };
  return TypeSwitch<Operation *, Range>(op)
      .Case([&](kg::RoundOp round) {
        Range limits = Range::of(round.getTo());
        if (!isa<FloatType>(round.getTo()))
          return limits;
        return Range{std::max(limits.least, std::floor(x.least)),
                     std::min(limits.most, std::ceil(x.most)), x.sign};
      })
      .Case([&](kg::ReduceOp reduce) {
        Range sum = sumOf(x, Axes(reduce.getAxes()));
        if (!type.isF32())
          return Range::of(type);
        switch (reduce.getKind()) {
        case kg::Reduction::Sum:
          return sum;
        case kg::Reduction::Mean:
          return Range{Smallest, x.most, x.sign};
        case kg::Reduction::Var:
          return Range{Smallest, 2 * x.most, 1};
        default:
          return x;
        }
      })
      .Case([&](arith::AddFOp) { return add(y); })
      .Case([&](arith::SubFOp) { return add(negated(y)); })
      .Case([&](arith::MulFOp) {
        Range product = x * y;
        product.sign = first == last ? 1 : product.sign;
        return product;
      })
      .Case([&](arith::DivFOp) { return x * inverse(y); })
      .Case([&](arith::NegFOp) { return negated(x); })
      .Case([&](math::AbsFOp) { return Range{x.least, x.most, 1}; })
      .Case([&](arith::SelectOp select) { return either(of(select.getTrueValue()), y); })
      .Case([&](arith::MaximumFOp) {
        Range larger = either(x, y);
        larger.sign = x.sign == 1 || y.sign == 1 ? 1 : larger.sign;
        return larger;
      })
      .Case([&](arith::MinimumFOp) { return either(x, y); })
      .Case([&](math::SqrtOp) { return root(x); })
      .Case([&](math::RsqrtOp) { return inverse(root(x)); })
      .Case<math::ExpOp, math::Exp2Op>([](auto) { return Range{Smallest, Largest, 1}; })
      .Case<kg::SigmoidOp, kg::WeightOp>([](auto) { return Range{Smallest, 0, 1}; })
      .Case<math::TanhOp, math::ErfOp, math::SinOp, math::CosOp>(
          [](auto) { return Range{Smallest, 0}; })
      .Case([](arith::ExtUIOp) { return Range{0, 0, 1}; })
      .Case([&](arith::AndIOp) {
        Range mask = y.sign == 1 ? y : x;
        return mask.sign == 1 ? Range{0, std::max(mask.most, 0.0), 1} : Range::of(type);
      })
      .Case([&](arith::ShRSIOp) { return Range{0, std::max(x.most, 0.0), x.sign}; })
      .Case<arith::AddIOp, arith::SubIOp>(
          [&](auto) { return integer(std::max(x.most, y.most) + 1); })
      .Default(Range::of(type));
}

std::optional<std::pair<unsigned, double>> scalingIn(Operation *op) {
  if (!isa_and_present<arith::MulFOp, arith::DivFOp>(op))
    return std::nullopt;
  unsigned side = isa<arith::MulFOp>(op) && !std::isnan(foldedValueOf(op->getOperand(0)));
  double scale = foldedValueOf(op->getOperand(1 - side));
  if (!(scale > 0x1p-16 && scale < 0x1p16))
    return std::nullopt;
  return std::pair(side, isa<arith::DivFOp>(op) ? 1 / scale : scale);
}

double foldedValueOf(Value value) {
  if (auto literal = value.getDefiningOp<kg::LiteralOp>())
    return literal.getValue().convertToDouble();
  if (APFloat constant(0.0F); matchPattern(value, m_ConstantFloat(&constant)))
    return constant.convertToDouble();
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<math::SqrtOp, math::RsqrtOp, arith::MulFOp, arith::DivFOp>(op))
    return NAN;
  double x = foldedValueOf(op->getOperand(0));
  if (op->getNumOperands() == 1 || std::isnan(x))
    return isa<math::SqrtOp>(op) ? std::sqrt(x) : 1 / std::sqrt(x);
  double y = foldedValueOf(op->getOperand(1));
  return isa<arith::MulFOp>(op) ? x * y : x / y;
}

bool needsResidue(kg::ReduceOp reduce) {
  auto isSwept = [&](Value subscript) { return llvm::is_contained(reduce.getAxes(), subscript); };
  return reduce.getKind() == kg::Reduction::Var &&
         llvm::any_of(sliceOf(reduce.getOperation()), [&](Operation *op) {
           auto load = dyn_cast<kg::LoadOp>(op);
           return load && load.getTensor().getType().getElementBytes() >= 4 &&
                  llvm::any_of(load.getSubscripts(), isSwept);
         });
}

Hazards hazardsOf(kg::ReduceOp reduce, Ranges &ranges) {
  if (reduce.getKind() != kg::Reduction::Mean && reduce.getKind() != kg::Reduction::Var)
    return {};
  return {.gaps = !reduce.getBounds().empty() && reduce.getAxes().size() > 1,
          .overflow = 2 * (ranges.of(reduce.getValue()).most + 1) + MostTerms >= Largest,
          .residue = needsResidue(reduce)};
}

bool isExactIn(Value value, Type to, Ranges &ranges) {
  constexpr int Deepest = 6;
  return isExactIn(value, to, ranges, Deepest);
}

} // namespace kgen
