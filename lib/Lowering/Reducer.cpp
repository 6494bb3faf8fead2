#include "kgen/Lowering/Reducer.h"

#include <limits>

using namespace mlir;

namespace kgen {
namespace {

using kg::Reduction;
using FloatTest = arith::CmpFPredicate;
using IntegerTest = arith::CmpIPredicate;

constexpr double Infinity = std::numeric_limits<double>::infinity();
constexpr double HugeShift = 0x1p40, HugeScale = 0x1p-48;
constexpr double NoPosition = std::numeric_limits<int32_t>::max();

} // namespace

State Reducer::element(Value value, function_ref<Value()> position) const {
  if (kind == Reduction::ArgMax)
    return {value, position()};
  if (hazards.residue)
    return {real(1), value, real(-0.0), real(-0.0)};
  if (kind == Reduction::Var)
    return {real(1), value, real(-0.0)};
  return kind == Reduction::Mean ? State{b->number(type, 1), value} : State{value};
}

State Reducer::emptyAccumulator() const {
  // A moment's accumulator is the count, the sums of deviations and of their squares, and then
  // what `shiftFor` gives.
  if (isMoment()) {
    State empty(sumCount(), real(0));
    empty.append(shiftFor(real(0)));
    return empty;
  }
  if (kind == Reduction::Sum)
    return {real(0)};
  unsigned bits = type.getIntOrFloatBitWidth();
  bool lowest = kind != Reduction::Min;
  State empty = {type.isF32() ? b->number(type, lowest ? -Infinity : Infinity)
                              : b->constant(b->getIntegerAttr(type, lowest ? llvm::minIntN(bits)
                                                                           : llvm::maxIntN(bits)))};
  if (kind == Reduction::ArgMax)
    empty.push_back(b->number(b->getI32Type(), NoPosition));
  return empty;
}

Value Reducer::isZero(Value count) const {
  return b->pure<arith::CmpFOp>(FloatTest::OEQ, count, real(0));
}

Value Reducer::isBelow(Value value, double size) const {
  return b->pure<arith::CmpFOp>(FloatTest::OLT, b->pure<math::AbsFOp>(value), real(size));
}

State Reducer::shiftFor(Value mean) const {
  Value shift = b->select(isBelow(mean, Infinity), mean, real(0));
  if (!isScaled())
    return {shift};
  Value scale =
      isRepair ? real(HugeScale) : b->select(isBelow(mean, HugeShift), real(1), real(HugeScale));
  return {b->pure<arith::MulFOp>(shift, scale), scale};
}

Value Reducer::quotient(Value a, Value count) const {
  Value inverse = matchPattern(count, m_Constant())
                      ? b->pure<arith::DivFOp>(b->number(type, 1), count)
                      : b->pure<simt::FastReciprocalOp>(count);
  return b->pure<arith::MulFOp>(a, inverse);
}

State Reducer::deviate(State sums, const State &state, ArrayRef<Value> shift, Value live) const {
  Value count = state[0], scale = isScaled() ? shift[1] : real(1);
  // Multiplying by 1 is free, and the scale is a power of two, so nothing here rounds twice.
  auto addProduct = [&](Value sum, Value x, Value y) {
    if (matchPattern(y, m_OneFloat()))
      return b->pure<arith::AddFOp>(sum, x);
    return b->pure<math::FmaOp>(x, y, sum);
  };
  Value each = addProduct(b->pure<arith::NegFOp>(shift[0]), state[1], scale);
  if (hazards.residue && !matchPattern(state[3], m_AnyZeroFloat()))
    each = addProduct(each, state[3], scale);
  each = b->select(live, each, real(0));
  sums[0] = b->pure<arith::AddFOp>(sums[0], b->select(live, count, real(0)));
  sums[1] = addProduct(sums[1], each, count);
  if (kind != Reduction::Var)
    return sums;
  if (!matchPattern(state[2], m_AnyZeroFloat()))
    sums[2] = addProduct(sums[2], b->select(live, state[2], real(0)),
                         b->pure<arith::MulFOp>(scale, scale));
  sums[2] = addProduct(sums[2], b->pure<arith::MulFOp>(each, count), each);
  return sums;
}

Value Reducer::overflowed(const State &state) const {
  if (kind != Reduction::Var || !hazards.overflow)
    return b->boolean(false);
  return b->pure<arith::CmpFOp>(FloatTest::UGE, state[2], real(Infinity));
}

Reducer Reducer::scaledDown() const {
  Reducer scaled = *this;
  scaled.isRepair = kind == Reduction::Var;
  return scaled;
}

State Reducer::repair(const State &state, const State &again) const {
  State chosen = state;
  for (size_t i = 1; i < state.size(); ++i)
    chosen[i] = b->select(overflowed(state), again[i], state[i]);
  return chosen;
}

State Reducer::guard(function_ref<State(const Reducer &)> step, bool branches) const {
  State state = step(*this);
  Value needed = overflowed(state);
  if (!branches && !matchPattern(needed, m_Zero()))
    needed = b->boolean(true);
  return State(b->replaceIf(needed, state,
                            [&] { return Builder::Values(repair(state, step(scaledDown()))); }));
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

Value Reducer::typicalOf(function_ref<std::pair<State, Value>(size_t)> fetch) const {
  if (!isMoment() || hazards.gaps)
    return {};
  Value first = fetch(0).first[1];
  auto meanAt = [&](size_t index) {
    auto [state, live] = fetch(index);
    return b->select(b->both(live, b->pure<arith::CmpFOp>(FloatTest::OGT, state[0], real(0))),
                     state[1], first);
  };
  Value second = meanAt(1), third = meanAt(2);
  return b->pure<arith::MaximumFOp>(
      b->pure<arith::MinimumFOp>(first, second),
      b->pure<arith::MinimumFOp>(b->pure<arith::MaximumFOp>(first, second), third));
}

State Reducer::absorb(State accumulator, const State &state, Value live, Value first,
                      Value typical) const {
  if (isMoment()) {
    MutableArrayRef<Value> shift = MutableArrayRef(accumulator).drop_front(sumCount());
    if (hazards.gaps)
      first = isZero(accumulator[0]);
    if (!matchPattern(first, m_Zero()))
      for (auto [kept, fresh] : llvm::zip(shift, shiftFor(typical ? typical : state[1])))
        kept = b->select(first, fresh, kept);
    State next = deviate(accumulator, state, shift, live);
    // With gaps there is no median of three to start from, so the shift follows the mean.
    return hazards.gaps ? recenter(next) : next;
  }
  if (auto product = state[0].getDefiningOp<arith::MulFOp>();
      kind == Reduction::Sum && product && product.getFastmath() == arith::FastMathFlags::contract)
    return {b->select(live,
                      b->pure<math::FmaOp>(product.getLhs(), product.getRhs(), accumulator[0]),
                      accumulator[0])};
  State masked = emptyAccumulator();
  for (auto [field, value] : llvm::zip(masked, state))
    field = b->select(live, value, field);
  return join(accumulator, masked);
}

bool Reducer::isLong(Index count) const {
  // The rounding errors of this many deviations from an outlier stay within about 1e-5 of the
  // result.
  constexpr int64_t MostPerShift = 128;
  return isMoment() && !hazards.gaps && (!count.isConstant() || count.offset > MostPerShift);
}

State Reducer::recenter(State accumulator) const {
  Value count = accumulator[0], before = accumulator[1];
  Value &shift = accumulator[sumCount()];
  // An empty accumulator's mean is NaN.
  Value drift = quotient(before, count), mean = b->pure<arith::AddFOp>(shift, drift);
  Value moves = isBelow(mean, Infinity);
  // Rounding would drop a small move's correction to the squares, and those all have one sign.
  if (kind == Reduction::Var)
    moves = b->both(moves,
                    b->pure<arith::CmpFOp>(FloatTest::OGT, b->pure<arith::MulFOp>(before, drift),
                                           b->pure<arith::MulFOp>(accumulator[2], real(0x1p-6))));
  mean = b->select(moves, mean, shift);
  Value step = b->pure<arith::SubFOp>(shift, mean);
  shift = mean;
  accumulator[1] = b->pure<math::FmaOp>(count, step, before);
  if (kind == Reduction::Var)
    accumulator[2] =
        b->pure<math::FmaOp>(step, b->pure<arith::AddFOp>(before, accumulator[1]), accumulator[2]);
  return accumulator;
}

State Reducer::seal(State accumulator) const {
  if (!isMoment())
    return accumulator;
  Value count = accumulator[0], undo = real(1);
  if (isScaled())
    undo = b->select(isBelow(accumulator.back(), 1), real(1 / HugeScale), undo);
  Value drift = quotient(accumulator[1], b->pure<arith::MaximumFOp>(count, real(1)));
  Value shift = accumulator[sumCount()], mean = b->pure<arith::AddFOp>(shift, drift);
  State state = {count, b->pure<arith::MulFOp>(mean, undo)};
  if (kind == Reduction::Var) {
    Value spread =
        b->pure<math::FmaOp>(b->pure<arith::NegFOp>(accumulator[1]), drift, accumulator[2]);
    state.push_back(b->pure<arith::MulFOp>(b->pure<arith::MaximumFOp>(spread, real(0)),
                                           b->pure<arith::MulFOp>(undo, undo)));
  }
  if (hazards.residue) {
    Value residue = b->pure<arith::AddFOp>(b->pure<arith::SubFOp>(shift, mean), drift);
    state.push_back(
        b->select(isBelow(mean, Infinity), b->pure<arith::MulFOp>(residue, undo), real(0)));
  }
  return state;
}

// Each step is symmetric, so all lanes end with the same bits.
State Reducer::exchange(State state, int64_t lanes) const {
  for (int64_t mask = lanes / 2; mask > 0; mask /= 2) {
    State other;
    for (Value field : state)
      other.push_back(matchPattern(field, m_Constant()) ? field
                                                        : b->emit<simt::ShuffleXorOp>(field, mask));
    state = join(state, other);
  }
  return state;
}

State Reducer::acrossLanes(const State &state, Index lane, int64_t lanes, int64_t warp) const {
  if (lanes == 1 || !isMoment())
    return exchange(state, lanes);
  State joined = momentAcross(state, lane, lanes);
  if (matchPattern(overflowed(joined), m_Zero()))
    return joined;
  // Shuffles need the whole warp, so its teams repair together.
  Value any = b->pure<arith::ExtUIOp>(b->getI32Type(), overflowed(joined));
  for (int64_t mask = lanes; mask < warp; mask *= 2)
    any = b->pure<arith::OrIOp>(any, b->emit<simt::ShuffleXorOp>(any, mask));
  return State(b->replaceIf(
      b->pure<arith::CmpIOp>(IntegerTest::ne, any, b->number(any.getType(), 0)), joined, [&] {
        return Builder::Values(repair(joined, scaledDown().momentAcross(state, lane, lanes)));
      }));
}

State Reducer::momentAcross(const State &state, Index lane, int64_t lanes) const {
  auto around = [&](Value mean) {
    State shift = shiftFor(mean);
    State sums =
        exchange(deviate(State(sumCount(), real(-0.0)), state, shift, b->boolean(true)), lanes);
    sums.append(shift);
    return seal(sums);
  };
  if (!hazards.gaps)
    return around(b->emit<simt::ShuffleOp>(state[1], lane / lanes * lanes));
  // The first lane may be empty when others are not. The largest mean may be an outlier, so it
  // serves only to find the team's.
  Value largest = b->select(isZero(state[0]), real(-Infinity), state[1]);
  for (int64_t mask = lanes / 2; mask > 0; mask /= 2)
    largest = b->pure<arith::MaximumFOp>(largest, b->emit<simt::ShuffleXorOp>(largest, mask));
  return around(around(largest)[1]);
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
