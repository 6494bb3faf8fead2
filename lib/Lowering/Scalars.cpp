#include "kgen/Lowering/Scalars.h"

#include <numbers>

using namespace mlir;

namespace kgen {
namespace {

Value saturate(Builder &b, Value integer, Type to) {
  Type from = integer.getType();
  unsigned bits = to.getIntOrFloatBitWidth();
  if (bits >= from.getIntOrFloatBitWidth())
    return from == to ? integer : b.pure<arith::ExtSIOp>(to, integer);
  integer =
      b.pure<arith::MaxSIOp>(integer, b.constant(b.getIntegerAttr(from, llvm::minIntN(bits))));
  integer =
      b.pure<arith::MinSIOp>(integer, b.constant(b.getIntegerAttr(from, llvm::maxIntN(bits))));
  if (from.isInteger(64))
    integer = b.pure<arith::TruncIOp>(b.getI32Type(), integer);
  return bits == 32 ? integer : b.pure<simt::NarrowOp>(to, integer);
}

/// e to the power `scale * x`.
Value fastExp(Builder &b, Value x, double scale) {
  APFloat factor(0.0F);
  if (auto product = x.getDefiningOp<arith::MulFOp>();
      product && matchPattern(product.getRhs(), m_ConstantFloat(&factor)))
    return fastExp(b, product.getLhs(), scale * factor.convertToFloat());
  return b.pure<simt::FastExp2Op>(
      b.pure<arith::MulFOp>(x, b.number(x.getType(), scale * std::numbers::log2e)));
}

/// An angle less its whole turns. The turns are counted by adding and taking away 1.5 * 2^23, and
/// come off in two parts, so the result is good to about 3e-7 for angles up to 10^7.
Value withinOneTurn(Builder &b, Value angle) {
  constexpr double Turn = 2 * std::numbers::pi, Magic = 0x1.8p23;
  constexpr auto Head = static_cast<float>(Turn);
  auto number = [&](double value) { return b.number(angle.getType(), value); };
  Value turns = b.pure<arith::SubFOp>(b.pure<math::FmaOp>(angle, number(1 / Turn), number(Magic)),
                                      number(Magic));
  return b.pure<math::FmaOp>(turns, number(Head - Turn),
                             b.pure<math::FmaOp>(turns, number(-Head), angle));
}

/// Below 2^-5 the hardware's absolute error would be a large relative one; two terms of the series
/// do.
Value fastSin(Builder &b, Value angle) {
  auto number = [&](double value) { return b.number(angle.getType(), value); };
  Value x = withinOneTurn(b, angle), square = b.pure<arith::MulFOp>(x, x);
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
    if (!number.getType().isF32())
      number = b.pure<arith::SIToFPOp>(b.getF32Type(), number);
    return to.isF32() ? number : b.pure<simt::NarrowOp>(to, number);
  }
  if (number.getType().isF32())
    number = to.isInteger(64) ? b.pure<simt::ToI64Op>(number) : b.pure<simt::ToI32Op>(number);
  return saturate(b, number, to);
}

Value applyScalarOp(Builder &b, Operation *op, ValueRange operands) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return b.constant(constant.getValue());
  if (auto round = dyn_cast<kg::RoundOp>(op))
    return widen(b, narrow(b, operands[0], round.getTo()));
  // Upstream keeps this sum for the sake of -0; an omitted bias should cost nothing.
  if (isa<arith::AddFOp>(op) && matchPattern(operands[1], m_AnyZeroFloat()))
    return operands[0];
  if (isa<kg::SigmoidOp>(op))
    return b.pure<simt::FastReciprocalOp>(
        b.pure<arith::AddFOp>(fastExp(b, operands[0], -1), b.number(b.getF32Type(), 1)));

  auto flags = dyn_cast<arith::ArithFastMathInterface>(op);
  if (flags && flags.getFastMathFlagsAttr() &&
      flags.getFastMathFlagsAttr().getValue() == arith::FastMathFlags::afn) {
    if (isa<math::ExpOp>(op))
      return fastExp(b, operands[0], 1);
    if (isa<math::SinOp>(op))
      return fastSin(b, operands[0]);
    if (isa<math::CosOp>(op))
      return b.pure<simt::NearCosOp>(withinOneTurn(b, operands[0]));
    if (isa<math::TanhOp>(op))
      return fastTanh(b, operands[0]);
    if (isa<arith::DivFOp>(op))
      return b.pure<arith::MulFOp>(operands[0], b.pure<simt::FastReciprocalOp>(operands[1]));
  }
  Operation *copy = b.clone(*op);
  copy->setOperands(operands);
  return b.intern(copy);
}

} // namespace kgen
