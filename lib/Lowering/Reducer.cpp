#include "kgen/Lowering/Reducer.h"

#include <limits>

using namespace mlir;

namespace kgen {
namespace {

using kg::Reduction;
using FloatTest = arith::CmpFPredicate;
using IntegerTest = arith::CmpIPredicate;

constexpr double Infinity = std::numeric_limits<double>::infinity();
constexpr double NoPosition = std::numeric_limits<int32_t>::max();

} // namespace

State Reducer::element(Value value, function_ref<Value()> position) const {
  if (kind == Reduction::ArgMax)
    return {value, position()};
  if (kind == Reduction::Var)
    return {b->number(type, 1), value, b->number(type, -0.0)};
  return kind == Reduction::Mean ? State{b->number(type, 1), value} : State{value};
}

State Reducer::emptyAccumulator() const {
  // A moment's accumulator is the count, the sums of deviations and of their squares, and the
  // shift.
  if (isMoment() || kind == Reduction::Sum)
    return State(kind == Reduction::Sum ? 1 : kind == Reduction::Mean ? 3 : 4, b->number(type, 0));
  unsigned bits = type.getIntOrFloatBitWidth();
  bool lowest = kind != Reduction::Min;
  State empty = {type.isF32() ? b->number(type, lowest ? -Infinity : Infinity)
                              : b->constant(b->getIntegerAttr(type, lowest ? llvm::minIntN(bits)
                                                                           : llvm::maxIntN(bits)))};
  if (kind == Reduction::ArgMax)
    empty.push_back(b->number(b->getI32Type(), NoPosition));
  return empty;
}

Value Reducer::finiteOrZero(Value value) const {
  Value finite = b->pure<arith::CmpFOp>(FloatTest::OLT, b->pure<math::AbsFOp>(value),
                                        b->number(type, Infinity));
  return b->select(finite, value, b->number(type, 0));
}

Value Reducer::quotient(Value a, Value count) const {
  Value inverse = matchPattern(count, m_Constant())
                      ? b->pure<arith::DivFOp>(b->number(type, 1), count)
                      : b->pure<simt::FastReciprocalOp>(count);
  return b->pure<arith::MulFOp>(a, inverse);
}

State Reducer::deviations(const State &state, Value shift, Value live) const {
  Value zero = b->number(type, 0), count = state[0];
  Value each = b->select(live, b->pure<arith::SubFOp>(state[1], shift), zero);
  State sums = {b->select(live, count, zero), b->pure<arith::MulFOp>(each, count)};
  if (kind == Reduction::Var) {
    Value spread =
        matchPattern(state[2], m_AnyZeroFloat()) ? state[2] : b->select(live, state[2], zero);
    sums.push_back(b->pure<arith::AddFOp>(b->pure<arith::MulFOp>(sums[1], each), spread));
  }
  return sums;
}

State Reducer::join(const State &a, const State &c) const {
  bool real = type.isF32();
  if (kind == Reduction::Max)
    return {real ? b->pure<arith::MaximumFOp>(a[0], c[0]) : b->pure<arith::MaxSIOp>(a[0], c[0])};
  if (kind == Reduction::Min)
    return {real ? b->pure<arith::MinimumFOp>(a[0], c[0]) : b->pure<arith::MinSIOp>(a[0], c[0])};
  if (kind != Reduction::ArgMax) {
    State sums = a;
    for (auto [sum, added] : llvm::zip(sums, c))
      sum = real ? b->pure<arith::AddFOp>(sum, added) : b->pure<arith::AddIOp>(sum, added);
    return sums;
  }
  // NaN is greater than any number.
  auto exceeds = [&](Value x, Value y) {
    if (!real)
      return b->pure<arith::CmpIOp>(IntegerTest::sgt, x, y);
    return b->both(b->pure<arith::CmpFOp>(FloatTest::UGT, x, y),
                   b->pure<arith::CmpFOp>(FloatTest::ORD, y, y));
  };
  Value earlier = b->pure<arith::CmpIOp>(IntegerTest::slt, c[1], a[1]);
  Value wins = b->pure<arith::OrIOp>(exceeds(c[0], a[0]),
                                     b->select(exceeds(a[0], c[0]), b->boolean(false), earlier));
  return {b->select(wins, c[0], a[0]), b->select(wins, c[1], a[1])};
}

State Reducer::absorb(State accumulator, const State &state, Value live, Value first) const {
  if (isMoment()) {
    if (!matchPattern(first, m_Zero()))
      accumulator.back() = b->select(first, finiteOrZero(state[1]), accumulator.back());
    return join(accumulator, deviations(state, accumulator.back(), live));
  }
  State masked = emptyAccumulator();
  for (auto [field, value] : llvm::zip(masked, state))
    field = b->select(live, value, field);
  return join(accumulator, masked);
}

State Reducer::seal(const State &accumulator) const {
  if (!isMoment())
    return accumulator;
  Value count = accumulator[0];
  Value drift = quotient(accumulator[1], b->pure<arith::MaximumFOp>(count, b->number(type, 1)));
  State state = {count, b->pure<arith::AddFOp>(accumulator.back(), drift)};
  if (kind == Reduction::Var)
    state.push_back(b->pure<arith::MaximumFOp>(
        b->pure<arith::SubFOp>(accumulator[2], b->pure<arith::MulFOp>(accumulator[1], drift)),
        b->number(type, 0)));
  return state;
}

State Reducer::acrossLanes(const State &state, Index lane, int64_t lanes) const {
  if (lanes == 1)
    return state;
  State own = state;
  Value shift;
  if (isMoment()) {
    shift = b->emit<simt::ShuffleOp>(finiteOrZero(state[1]), lane / lanes * lanes);
    own = deviations(state, shift, b->boolean(true));
  }
  // Each step is symmetric, so all lanes end with the same bits.
  for (int64_t mask = lanes / 2; mask > 0; mask /= 2) {
    State other;
    for (Value field : own)
      other.push_back(matchPattern(field, m_Constant()) ? field
                                                        : b->emit<simt::ShuffleXorOp>(field, mask));
    own = join(own, other);
  }
  if (isMoment())
    own.push_back(shift);
  return seal(own);
}

Value Reducer::result(const State &state, Reduction wanted) const {
  if (wanted == Reduction::Var)
    return quotient(state[2], state[0]);
  if (wanted == Reduction::Mean)
    return b->select(b->pure<arith::CmpFOp>(FloatTest::OGT, state[0], b->number(type, 0)), state[1],
                     b->number(type, std::numeric_limits<double>::quiet_NaN()));
  if (wanted != Reduction::ArgMax)
    return state[0];
  Value none =
      b->pure<arith::CmpIOp>(IntegerTest::eq, state[1], b->number(b->getI32Type(), NoPosition));
  return b->select(none, b->number(b->getI32Type(), 0), state[1]);
}

} // namespace kgen
