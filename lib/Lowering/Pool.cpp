#include "Pool.h"

#include <limits>

using namespace mlir;

namespace kgen {

using enum TileLayout::Source;
using enum TileLayout::Dimension;

Pool::Pool(Builder &b, kg::PoolOp op, const TileLayout &layout, Index lane)
    : b(b), kind(op.getKind()), layout(layout),
      size{static_cast<int64_t>(op.getHeight()), static_cast<int64_t>(op.getWidth())}, lane(lane),
      first(lane) {
  for (int64_t mask = 1; mask < layout.sizeOf(Lane); mask *= 2)
    if (Shift move = layout.positionOf(Lane, mask);
        move != Shift{} && move[Rows] < size[Rows] && move[Columns] < size[Columns]) {
      masks.push_back(mask);
      first = first - lane / mask % 2 * mask;
    }
}

bool Pool::startsIn(int64_t reg) const {
  Shift at = layout.positionOf(Register, reg);
  return at[Rows] % size[Rows] == 0 && at[Columns] % size[Columns] == 0;
}

SmallVector<int64_t> Pool::registersFrom(int64_t reg) const {
  Shift start = layout.positionOf(Register, reg);
  return llvm::filter_to_vector(llvm::seq(reg, layout.sizeOf(Register)), [&](int64_t other) {
    Shift at = layout.positionOf(Register, other);
    return llvm::all_of(std::array{Rows, Columns}, [&](TileLayout::Dimension along) {
      return at[along] / size[along] == start[along] / size[along];
    });
  });
}

Value Pool::acrossLanes(Value own, function_ref<Value(Value, Value)> join) const {
  for (int64_t mask : masks)
    own = join(own, b.pure<simt::ShuffleXorOp>(own, mask));
  return own;
}

// Sums deviations from the block's first element. They are scaled down, so that their sums overflow
// only where those from the mean would.
Value Pool::momentOf(ArrayRef<Value> elements) const {
  constexpr double Scale = 0.125;
  auto real = [&](double value) { return b.number(b.getF32Type(), value); };
  auto add = [&](Value x, Value y) { return b.pure<arith::AddFOp>(x, y); };
  auto times = [&](Value x, double y) { return b.pure<arith::MulFOp>(x, real(y)); };
  auto fma = [&](Value x, Value y, Value z) { return b.pure<math::FmaOp>(x, y, z); };
  auto count = static_cast<double>(size[Rows] * size[Columns]);

  Value shift = b.pure<simt::ShuffleOp>(elements[0], Value(first));
  shift = b.select(b.pure<arith::CmpFOp>(arith::CmpFPredicate::OLT, b.pure<math::AbsFOp>(shift),
                                         real(std::numeric_limits<double>::infinity())),
                   shift, real(0));
  Value drift = real(-0.0), squares = real(-0.0);
  for (Value element : elements) {
    Value deviation = fma(element, real(Scale), times(shift, -Scale));
    drift = fma(deviation, real(1 / count), drift);
    squares = fma(deviation, deviation, squares);
  }
  drift = acrossLanes(drift, add);
  if (kind == kg::Reduction::Mean)
    return fma(drift, real(1 / Scale), shift);
  Value spread = fma(times(drift, -count), drift, acrossLanes(squares, add));
  return times(b.pure<arith::MaximumFOp>(spread, real(0)), 1 / (count * Scale * Scale));
}

Value Pool::reduce(ArrayRef<Value> elements) const {
  if (kind == kg::Reduction::Mean || kind == kg::Reduction::Var)
    return momentOf(elements);
  auto join = [&](Value x, Value y) {
    return kind == kg::Reduction::Sum   ? b.pure<arith::AddFOp>(x, y)
           : kind == kg::Reduction::Max ? b.pure<arith::MaximumFOp>(x, y)
                                        : b.pure<arith::MinimumFOp>(x, y);
  };
  Value own = elements[0];
  for (Value element : elements.drop_front())
    own = join(own, element);
  return acrossLanes(own, join);
}

} // namespace kgen
