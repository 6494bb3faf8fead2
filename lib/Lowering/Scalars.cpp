#include "kgen/Lowering/Scalars.h"

#include <cmath>
#include <numbers>

using namespace mlir;

namespace kgen {
namespace {

Value saturate(Builder &b, Value integer, Type to) {
  Type from = integer.getType();
  unsigned bits = to.getIntOrFloatBitWidth();
  if (bits >= from.getIntOrFloatBitWidth())
    return from == to ? integer : b.pure<arith::ExtSIOp>(to, integer);
  auto [lowest, highest] = kg::limitsOf(to);
  integer = b.pure<arith::MaxSIOp>(integer, b.constant(b.getIntegerAttr(from, lowest)));
  integer = b.pure<arith::MinSIOp>(integer, b.constant(b.getIntegerAttr(from, highest)));
  if (from.isInteger(64))
    integer = b.pure<arith::TruncIOp>(b.getI32Type(), integer);
  return bits == 32 ? integer : b.pure<simt::NarrowOp>(to, integer);
}

/// An integer as an f32 that rounds to bf16 as the integer does. Bits that f32 would round away are
/// gathered in one that it keeps.
Value toFloatForBf16(Builder &b, Value integer) {
  constexpr int64_t Exact = 24, Spare = 10;
  Type type = integer.getType();
  auto number = [&](int64_t value) { return b.constant(b.getIntegerAttr(type, value)); };
  Value size = b.pure<math::AbsIOp>(integer), kept = integer;
  for (int64_t top = Exact; top < type.getIntOrFloatBitWidth(); top += Exact - Spare) {
    int64_t low = (int64_t{1} << (top - Spare)) - 1;
    Value carry = b.pure<arith::AddIOp>(b.pure<arith::AndIOp>(integer, number(low)), number(low));
    kept =
        b.select(b.pure<arith::CmpIOp>(arith::CmpIPredicate::uge, size, number(int64_t{1} << top)),
                 b.pure<arith::AndIOp>(b.pure<arith::OrIOp>(integer, carry), number(~low)), kept);
  }
  return b.pure<arith::SIToFPOp>(b.getF32Type(), kept);
}

/// e to the power `scale * x`, times 2 to the power `offset`, or 0 where that is subnormal.
Value fastExp(Builder &b, Value x, double scale, double offset = 0) {
  APFloat factor(0.0F);
  if (auto product = x.getDefiningOp<arith::MulFOp>();
      product && matchPattern(product.getRhs(), m_ConstantFloat(&factor)) &&
      std::abs(ilogb(factor * APFloat(static_cast<float>(scale)))) < 64)
    return fastExp(b, product.getLhs(), scale * factor.convertToFloat(), offset);
  Value slope = b.number(x.getType(), scale * std::numbers::log2e);
  return b.pure<simt::FastExp2Op>(
      offset == 0 ? b.pure<arith::MulFOp>(x, slope)
                  : b.pure<math::FmaOp>(x, slope, b.number(x.getType(), offset)));
}

/// The hardware's reciprocal flushes subnormals. Scaling by 2^-24 keeps both it and its operand
/// normal for every result that f32 holds.
Value sigmoid(Builder &b, Value x, bool mayFlush) {
  double offset = mayFlush ? 0 : -24;
  Value scale = b.number(x.getType(), std::exp2(offset));
  Value divisor = b.pure<arith::AddFOp>(fastExp(b, x, -1, offset), scale);
  return b.pure<arith::MulFOp>(b.pure<simt::FastReciprocalOp>(divisor), scale);
}

/// A product with a reciprocal, to 2 ulps. A divisor near an end of `range` is scaled into the
/// middle first. One correction makes an exact quotient exact, and nearly all others IEEE's.
Value fastDivide(Builder &b, Value x, Value y, Range range, bool corrects) {
  using Test = arith::CmpFPredicate;
  constexpr double Low = -100, High = 125;
  auto number = [&](double value) { return b.number(x.getType(), value); };
  Value size = b.pure<math::AbsFOp>(y), scale = number(1);
  if (range.least < Low)
    scale = b.select(b.pure<arith::CmpFOp>(Test::OLT, size, number(std::exp2(Low))), number(0x1p60),
                     scale);
  if (range.most > High)
    scale = b.select(b.pure<arith::CmpFOp>(Test::OGT, size, number(std::exp2(High))),
                     number(0x1p-4), scale);
  x = b.pure<arith::MulFOp>(x, scale);
  y = b.pure<arith::MulFOp>(y, scale);
  Value inverse = b.pure<simt::FastReciprocalOp>(y), rough = b.pure<arith::MulFOp>(x, inverse);
  if (!corrects)
    return rough;
  Value rest = b.pure<math::FmaOp>(b.pure<arith::NegFOp>(y), rough, x);
  // Skip the correction if the remainder is not finite, as after an infinity or a divisor of 0, or
  // if it is 0, since adding it would lose the sign of a zero.
  Value usable =
      b.both(b.pure<arith::CmpFOp>(Test::OLT, b.pure<math::AbsFOp>(rest), number(INFINITY)),
             b.pure<arith::CmpFOp>(Test::UNE, rest, number(0)));
  return b.select(usable, b.pure<math::FmaOp>(rest, inverse, rough), rough);
}

/// From 2 to this power on, every f32 is an integer.
constexpr int Integral = 23;

/// Payne and Hanek's reduction of an integral angle. The angle is an i64 times a power of 2^16, and
/// its product with the right 64 bits of 1 / 2pi wraps to the fraction of a turn.
Value reduceHugeAngle(Builder &b, Value angle) {
  constexpr int Bits = 160, Step = 16;
  const APInt turnsPerRadian(Bits, "28be60db9391054a7f09d5f47d4d377036d8a566", 16);
  auto number = [&](double value) { return b.number(angle.getType(), value); };
  auto bitsAfter = [&](int skipped) {
    return b.constant(
        b.getIntegerAttr(b.getI64Type(), turnsPerRadian.extractBits(64, Bits - 64 - skipped)));
  };
  Value window = bitsAfter(0), scale = number(1);
  for (int skipped = Step; skipped + 64 <= Bits; skipped += Step) {
    Value reaches = b.pure<arith::CmpFOp>(arith::CmpFPredicate::OGE, b.pure<math::AbsFOp>(angle),
                                          number(std::exp2(Integral + skipped)));
    window = b.select(reaches, bitsAfter(skipped), window);
    scale = b.select(reaches, number(std::exp2(-skipped)), scale);
  }
  Value turn =
      b.pure<arith::MulIOp>(b.pure<simt::ToI64Op>(b.pure<arith::MulFOp>(angle, scale)), window);
  // The addend is NaN for an infinite angle, and otherwise 0.
  return b.pure<math::FmaOp>(b.pure<arith::SIToFPOp>(angle.getType(), turn),
                             number(std::numbers::pi * 0x1p-63),
                             b.pure<arith::SubFOp>(angle, angle));
}

/// An angle within `range` less its whole turns, to about 3e-7. The turns are counted by adding and
/// taking away 1.5 * 2^23, and come off in two parts.
Value withinOneTurn(Builder &b, Value angle, Range range) {
  constexpr double Turn = 2 * std::numbers::pi, Magic = 0x1.8p23;
  if (range.most > Integral) {
    // A loop of at most one iteration, so that other angles pay only for a branch.
    Value isHuge = b.pure<arith::CmpFOp>(arith::CmpFPredicate::OGE, b.pure<math::AbsFOp>(angle),
                                         b.number(angle.getType(), std::exp2(Integral)));
    angle = b.loop(
        b.index(0), b.index(b.select(isHuge, b.index(1), b.index(0))), b.index(1), angle,
        [&](Index, ValueRange huge) { return Builder::Values{reduceHugeAngle(b, huge[0])}; })[0];
  }
  constexpr auto Head = static_cast<float>(Turn);
  auto number = [&](double value) { return b.number(angle.getType(), value); };
  Value turns = b.pure<arith::SubFOp>(b.pure<math::FmaOp>(angle, number(1 / Turn), number(Magic)),
                                      number(Magic));
  return b.pure<math::FmaOp>(turns, number(Head - Turn),
                             b.pure<math::FmaOp>(turns, number(-Head), angle));
}

/// Below 2^-5 the hardware's absolute error would be a large relative one; two terms of the series
/// do.
Value fastSin(Builder &b, Value angle, Range range) {
  auto number = [&](double value) { return b.number(angle.getType(), value); };
  Value x = withinOneTurn(b, angle, range), square = b.pure<arith::MulFOp>(x, x);
  Value series = b.pure<arith::MulFOp>(x, b.pure<math::FmaOp>(square, number(-1.0 / 6), number(1)));
  Value small = b.pure<arith::CmpFOp>(arith::CmpFPredicate::OLT, square, number(0x1p-10));
  return b.select(small, series, b.pure<simt::NearSinOp>(x));
}

/// The formula cancels near 0, where tanh(x) is x to 16 bits.
Value fastTanh(Builder &b, Value x) {
  auto number = [&](double value) { return b.number(x.getType(), value); };
  Value share = b.pure<simt::FastReciprocalOp>(b.pure<arith::AddFOp>(fastExp(b, x, 2), number(1)));
  Value small =
      b.pure<arith::CmpFOp>(arith::CmpFPredicate::OLT, b.pure<math::AbsFOp>(x), number(0x1p-7));
  return b.select(small, x, b.pure<math::FmaOp>(share, number(-2), number(1)));
}

/// 1 - 2^p(|x|), where p is a weighted minimax fit to log2(erfc). Good to 2e-7 absolutely.
Value fastErf(Builder &b, Value x) {
  auto number = [&](double value) { return b.number(x.getType(), value); };
  Value size = b.pure<arith::MinimumFOp>(b.pure<math::AbsFOp>(x), number(4));
  Value power = number(-2.73351925e-05);
  for (double coefficient : {3.07148759e-4, -1.07604545e-3, -1.38883805e-3, 2.87339166e-2,
                             -0.14867343, -0.91838181, -1.62791061})
    power = b.pure<math::FmaOp>(power, size, number(coefficient));
  Value result = b.pure<arith::SubFOp>(
      number(1), b.pure<simt::FastExp2Op>(b.pure<arith::MulFOp>(power, size)));
  auto bitsOf = [&](Value value) { return b.pure<arith::BitcastOp>(b.getI32Type(), value); };
  Value sign = b.pure<arith::AndIOp>(bitsOf(x), b.number(b.getI32Type(), INT32_MIN));
  return b.pure<arith::BitcastOp>(x.getType(), b.pure<arith::OrIOp>(bitsOf(result), sign));
}

} // namespace

Value widen(Builder &b, Value element) {
  Type to = kg::computeType(element.getType());
  if (to == element.getType())
    return element;
  return b.pure<simt::WidenOp>(to, element);
}

Value narrow(Builder &b, Value number, Type to) {
  if (auto widened = number.getDefiningOp<simt::WidenOp>();
      widened && widened.getElement().getType() == to)
    return widened.getElement();
  if (isa<FloatType>(to)) {
    // The other narrow types overflow before f32 has to round.
    if (!number.getType().isF32())
      number =
          to.isBF16() ? toFloatForBf16(b, number) : b.pure<arith::SIToFPOp>(b.getF32Type(), number);
    return to.isF32() ? number : b.pure<simt::NarrowOp>(to, number);
  }
  if (number.getType().isF32())
    number = to.isInteger(64) ? b.pure<simt::ToI64Op>(number) : b.pure<simt::ToI32Op>(number);
  return saturate(b, number, to);
}

// Subtracting first keeps the top's own weight at 1, however large the top is.
Value weigh(Builder &b, Value value, Value top, double rate) {
  Value isEmpty =
      b.pure<arith::CmpFOp>(arith::CmpFPredicate::OEQ, top, b.number(top.getType(), -INFINITY));
  Value shift = b.select(isEmpty, b.number(top.getType(), 0), top);
  return b.pure<simt::FastExp2Op>(b.pure<arith::MulFOp>(
      b.pure<arith::SubFOp>(value, shift), b.number(top.getType(), rate * std::numbers::log2e)));
}

Value applyScalarOp(Builder &b, Operation *op, ValueRange operands, Ranges &ranges) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return b.constant(constant.getValue());
  if (auto round = dyn_cast<kg::RoundOp>(op)) {
    Value number = operands[0];
    if (number.getType().isInteger() && isa<FloatType>(round.getTo()) &&
        isExactIn(round.getValue(), round.getTo(), ranges))
      number = narrow(b, number, b.getF32Type());
    return widen(b, narrow(b, number, round.getTo()));
  }
  if (auto weight = dyn_cast<kg::WeightOp>(op))
    return weigh(b, operands[0], operands[1], weight.getRate().convertToDouble());
  // Upstream keeps this sum for the sake of -0; an omitted bias should cost nothing.
  if (isa<arith::AddFOp>(op) && matchPattern(operands[1], m_AnyZeroFloat()))
    return operands[0];

  using Flags = arith::FastMathFlags;
  auto marked = op->getAttrOfType<arith::FastMathFlagsAttr>("fastmath");
  Flags flags = marked ? marked.getValue() : Flags::none;
  if (isa<kg::SigmoidOp>(op))
    return sigmoid(b, operands[0], flags == Flags::afn);
  if (isa<arith::DivFOp>(op) && (flags == Flags::afn || flags == Flags::arcp))
    return fastDivide(b, operands[0], operands[1], ranges.of(op->getOperand(1)),
                      flags == Flags::arcp);
  if (flags == Flags::afn) {
    if (isa<math::ExpOp>(op)) {
      // Squaring reaches the subnormal results.
      Value root = fastExp(b, operands[0], 0.5);
      return b.pure<arith::MulFOp>(root, root);
    }
    if (isa<math::SinOp>(op))
      return fastSin(b, operands[0], ranges.of(op->getOperand(0)));
    if (isa<math::CosOp>(op))
      return b.pure<simt::NearCosOp>(withinOneTurn(b, operands[0], ranges.of(op->getOperand(0))));
    if (isa<math::ErfOp>(op))
      return fastErf(b, operands[0]);
    if (isa<math::TanhOp>(op))
      return fastTanh(b, operands[0]);
  }
  Operation *copy = b.clone(*op);
  copy->setOperands(operands);
  return b.intern(copy);
}

} // namespace kgen
