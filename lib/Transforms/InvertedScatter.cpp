// Sums a scatter's terms by solving its subscripts for one axis each.
//
// With `h = 2 * p + r`, element `h` sums over `r` the term at `p = (h - r) / 2`. The term is
// computed again there, so a convolution's gradient is a GEMM over a window, as the convolution is.
#include "Scatter.h"
#include "Statements.h"
#include "kgen/Analysis/Structure.h"

using namespace mlir;

namespace kgen {
namespace {

class Inverter {
public:
  Inverter(Scatter &scatter, ArrayRef<std::optional<Window>> windows)
      : scatter(scatter), nest(scatter.next()), windows(windows) {
    for (const std::optional<Window> &window : windows)
      if (window)
        solved.push_back(window->axis);
    taps = subtract(scatter.summed, solved);
  }

  void run() {
    SmallVector<Value> target = solve();
    Value term = scatter.store.getValue();
    if (Operation *product = productOfGemm(term)) {
      auto sum = term.getDefiningOp<kg::ReduceOp>();
      for (Value axis : sum.getAxes())
        summed.push_back(moved(axis));
      term = moved(product->getResult(0));
    } else {
      term = moved(term);
      for (Value axis : solved) {
        Number position{&nest, positions[axis]};
        unsigned bits = position.value.getType().getIntOrFloatBitWidth();
        conditions.append({position.constant(-1) < position,
                           position < Number{&nest, nest.lengthOf(axis, bits)}});
      }
    }
    for (Value condition : conditions)
      term = nest.onlyIf(condition, term);
    nest.store(nest.sum(term, summed), scatter.store.getTensor(), target);
  }

private:
  /// Finds the position along each solved axis, and returns the subscripts of the element.
  SmallVector<Value> solve() {
    for (Value axis : subtract(scatter.domain, solved))
      copyInto(nest, axis, copies);
    summed = Axes(llvm::map_range(taps, [&](Value axis) { return copies.lookup(axis); }));
    IRMapping atZero = copies;
    for (Value axis : solved)
      atZero.map(axis, nest.index(0));
    auto target = llvm::map_to_vector(scatter.store.getSubscripts(), [&](Value subscript) {
      return copyInto(nest, subscript, atZero);
    });
    for (auto [place, window] : llvm::zip(scatter.computed, windows)) {
      Value row = nest.axis("row", scatter.store.getTensor().getType().getShape()[place]);
      Value subscript = std::exchange(target[place], row);
      if (!window) {
        conditions.push_back(isAt(nest, row, subscript));
        continue;
      }
      unsigned bits = subscript.getType().getIntOrFloatBitWidth();
      Number wanted = numberOf(nest, row, bits),
             rest{&nest, copyInto(nest, window->numerator, atZero)};
      if (window->divisor > 1) {
        summed.push_back(nest.axis("part", kg::SizeAttr::get(row.getContext(), window->divisor)));
        wanted = wanted * wanted.constant(window->divisor) + numberOf(nest, summed.back(), bits);
      }
      Number distance = window->step > 0 ? wanted - rest : rest - wanted;
      Number step = wanted.constant(std::abs(window->step));
      Number position = distance.with<arith::FloorDivSIOp>(step);
      // Between two steps there is no term.
      positions[window->axis] =
          nest.make<arith::SelectOp>(nest.equal((position * step).value, distance.value),
                                     position.value, step.constant(-1).value);
    }
    return target;
  }

  bool variesAlong(Value value, ArrayRef<Value> axes) {
    return !intersect(free.of(value), axes).empty();
  }

  /// The product that `term` sums, if one factor is read as 0 wherever there is no term.
  Operation *productOfGemm(Value term) {
    auto sum = term.getDefiningOp<kg::ReduceOp>();
    if (!sum || sum.getKind() != kg::Reduction::Sum || !sum.getBounds().empty() ||
        !conditions.empty() || !intersect(Axes(sum.getAxes()), scatter.domain).empty())
      return nullptr;
    Operation *product = sum.getValue().getDefiningOp<arith::MulFOp>();
    for (unsigned side = 0; product && side < 2; ++side)
      if (Value own = product->getOperand(side);
          subtract(solved, free.of(own)).empty() && !variesAlong(own, taps) &&
          !variesAlong(product->getOperand(1 - side), solved)) {
        if (!isPlainLoad(own))
          atPositions[own] = reload(own);
        return product;
      }
    return nullptr;
  }

  static bool isPlainLoad(Value value) {
    auto load = value.getDefiningOp<kg::LoadOp>();
    return load && llvm::all_of(load.getSubscripts().getTypes(), llvm::IsaPred<IndexType>);
  }

  Value subscriptAt(Value subscript) {
    return positions.contains(subscript) ? positions[subscript] : moved(subscript);
  }

  /// Stores `value` where the scatter is, and reads it at the solved positions.
  Value reload(Value value) {
    Axes axes(free.of(value));
    if (SmallVector<Access> loads = loadsBehind(value); !loads.empty())
      axes = sortLike(largestOf(loads), axes);
    return nest.loadPadded(scatter.save(value, axes), llvm::map_to_vector(axes, [&](Value axis) {
                             return subscriptAt(axis);
                           }));
  }

  /// `value` at the solved positions.
  Value moved(Value value) {
    if (!variesAlong(value, solved))
      return copyInto(nest, value, copies);
    if (Value known = atPositions.lookup(value))
      return known;
    Operation *op = value.getDefiningOp();
    Value result;
    if (isa<kg::AxisOp>(op)) {
      result = nest.make<arith::IndexCastOp>(nest.builder.getIndexType(), positions[value]);
    } else if (isa<kg::ReduceOp>(op)) {
      result = reload(value);
    } else {
      auto load = dyn_cast<kg::LoadOp>(op);
      auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
        return load ? subscriptAt(operand) : moved(operand);
      });
      Operation *copy = nest.builder.clone(*op);
      copy->setOperands(operands);
      if (isPlainLoad(value))
        cast<kg::LoadOp>(copy).setPadded(true);
      result = copy->getResult(0);
    }
    return atPositions[value] = result;
  }

  Scatter &scatter;
  gradient::NestBuilder nest;
  ArrayRef<std::optional<Window>> windows;
  FreeAxes free;
  /// Of the scatter's axes, those that are solved for and those that are still summed.
  Axes solved, taps;
  /// The new nest's axes that an element sums over, and what must hold for a term to count.
  Axes summed;
  SmallVector<Value> conditions;
  DenseMap<Value, Value> positions, atPositions;
  /// Kept apart from `atPositions`, since a reduction in the term may run over a solved axis.
  IRMapping copies;
};

} // namespace

void invertWindows(Scatter &scatter, ArrayRef<std::optional<Window>> windows) {
  Inverter(scatter, windows).run();
}

} // namespace kgen
