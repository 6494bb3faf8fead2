// Takes factors out of the sums that they do not vary in.
#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Gradient/Gradient.h"
#include "kgen/Transforms/Passes.h"

#include <cmath>

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_FACTORSUMS
#include "kgen/Passes.h.inc"

namespace {

using Factors = SmallVector<Value>;

/// A GEMM may apply this many powers of two of a scale after its sum.
constexpr float Moderate = 16;

/// The factors of `value`, split for as long as that separates some that do not vary along all of
/// `axes` from the rest.
void collectFactors(Value value, ArrayRef<Value> axes, FreeAxes &free, Factors &factors) {
  constexpr size_t MostFactors = 16;
  auto product = value.getDefiningOp<arith::MulFOp>();
  if (product && factors.size() < MostFactors && !intersect(axes, free.of(value)).empty()) {
    Factors parts = factors;
    parts.push_back(value); // Counts towards the limit while its own factors are sought.
    for (Value operand : product->getOperands())
      collectFactors(operand, axes, free, parts);
    ArrayRef<Value> own = ArrayRef(parts).drop_front(factors.size() + 1);
    if (llvm::any_of(own, [&](Value part) { return !subtract(axes, free.of(part)).empty(); })) {
      llvm::append_range(factors, own);
      return;
    }
  }
  factors.push_back(value);
}

class Factoring {
public:
  explicit Factoring(kg::NestOp nest) : nest(nest), b(nest.getLoc(), nest.getContext()) {}

  void run() {
    SmallVector<kg::ReduceOp> sums =
        llvm::filter_to_vector(nest.getOps<kg::ReduceOp>(), [](kg::ReduceOp op) {
          // An empty sum is 0 even if a factor is infinite.
          return op.getKind() == kg::Reduction::Sum && op.getType().isF32() &&
                 op.getBounds().empty() && countOf(Axes(op.getAxes())) > 0;
        });
    // Decide first: rewriting one sum changes the operands of those that use it.
    SmallVector<Axes> innerAxes;
    for (kg::ReduceOp sum : sums)
      innerAxes.push_back(sharedAxes(sum, sums));
    for (auto [sum, inner] : llvm::zip(sums, innerAxes)) {
      b.setInsertionPoint(sum);
      b.setLoc(sum.getLoc());
      current = sum;
      Axes outer = subtract(Axes(sum.getAxes()), inner);
      Value result = sumOver(sum.getValue(), inner);
      sum.replaceAllUsesWith(outer.empty() ? result : sumOver(result, outer));
    }
    eraseDeadOps(nest);
    for (auto sum : nest.getOps<kg::ReduceOp>())
      sum->removeDiscardableAttr(DerivedKey);
  }

private:
  bool varies(Value value, ArrayRef<Value> axes) {
    return !intersect(axes, free.of(value)).empty();
  }

  /// The factors of `value` that vary along `axes`, and the others.
  std::pair<Factors, Factors> split(Value value, ArrayRef<Value> axes) {
    Factors all, varying, fixed;
    collectFactors(value, axes, free, all);
    for (Value factor : all)
      (varies(factor, axes) ? varying : fixed).push_back(factor);
    return {varying, fixed};
  }

  /// Whether the sum of these factors alone stays within f32, whatever the data.
  bool staysInRange(ArrayRef<Value> factors, ArrayRef<Value> axes) {
    Range product{0, 0};
    return llvm::all_of(factors, [&](Value factor) {
      product = product * ranges.of(factor);
      return Ranges::sumOf(product, axes).isNormal();
    });
  }

  /// The axes over which `sum` has a partial sum in common with another; else all its axes.
  Axes sharedAxes(kg::ReduceOp sum, ArrayRef<kg::ReduceOp> sums) {
    constexpr int64_t LeastShrinking = 16;
    Axes own(sum.getAxes()), inner = own;
    for (kg::ReduceOp other : sums) {
      Axes common = intersect(own, Axes(other.getAxes()));
      if (other == sum || countOf(common) < LeastShrinking)
        continue;
      auto [mine, fixed] = split(sum.getValue(), common);
      Factors theirs = split(other.getValue(), common).first;
      if (!std::is_permutation(mine.begin(), mine.end(), theirs.begin(), theirs.end()) ||
          !(fixed.empty() || sum->hasAttr(DerivedKey) || staysInRange(mine, common)))
        continue;
      shared.insert(sum);
      inner = inner.size() == own.size() ? common : inner;
    }
    return inner;
  }

  Value number(float value) { return arith::ConstantOp::create(b, b.getF32FloatAttr(value)); }

  Value multiply(ArrayRef<Value> factors) {
    Value product = factors.front();
    for (Value factor : factors.drop_front())
      product = arith::MulFOp::create(b, product, factor);
    return product;
  }

  Value reduce(Value value, ArrayRef<Value> axes) {
    auto sum = kg::ReduceOp::create(b, kg::Reduction::Sum, value, axes, ValueRange());
    sum->setDiscardableAttrs(current->getDiscardableAttrDictionary());
    return sum;
  }

  /// `sum` times all the `factors`. Two whose product leaves f32 are both large or both small, so
  /// they can go on one after the other; any other two go on together.
  Value scale(Value sum, ArrayRef<Value> factors) {
    using Test = arith::CmpFPredicate;
    if (factors.empty())
      return sum;
    Value pending = factors.front();
    for (Value factor : factors.drop_front()) {
      Value both = multiply({pending, factor});
      if ((ranges.of(pending) * ranges.of(factor)).isNormal()) {
        pending = both;
        continue;
      }
      Value size = math::AbsFOp::create(b, both);
      Value fits = arith::AndIOp::create(
          b, arith::CmpFOp::create(b, Test::OLT, size, number(INFINITY)),
          arith::OrIOp::create(b, arith::CmpFOp::create(b, Test::OGE, size, number(0x1p-126F)),
                               arith::CmpFOp::create(b, Test::OEQ, factor, number(0))));
      sum = multiply({sum, arith::SelectOp::create(b, fits, number(1), pending)});
      pending = arith::SelectOp::create(b, fits, both, factor);
    }
    return multiply({sum, pending});
  }

  /// Whether `value` is a product of two matrices, apart from scales.
  bool isScaledGemm(Value value, ArrayRef<Value> axes) {
    auto product = value.getDefiningOp<arith::MulFOp>();
    if (!product)
      return false;
    Axes left = free.of(split(product.getLhs(), axes).first),
         right = free.of(split(product.getRhs(), axes).first);
    return Gemm::fits(left, right, axes);
  }

  /// The sum of a GEMM whose products are multiplied or divided by scales; else null. `factors`
  /// multiply all of it.
  Value scaleAfterGemm(Value value, ArrayRef<Value> axes, Factors factors = {}) {
    Operation *op = value.getDefiningOp();
    if (!isa_and_present<arith::MulFOp, arith::DivFOp>(op))
      return {};
    unsigned side = isa<arith::MulFOp>(op) && !varies(op->getOperand(0), axes);
    Value inner = op->getOperand(side), by = op->getOperand(1 - side);
    if (varies(by, axes))
      return {};
    if (isa<arith::MulFOp>(op)) {
      factors.insert(factors.begin(), by);
      return isScaledGemm(inner, axes) ? scale(sumOver(inner, axes), factors)
                                       : scaleAfterGemm(inner, axes, factors);
    }
    Value sum = isScaledGemm(inner, axes) ? sumOver(inner, axes) : scaleAfterGemm(inner, axes);
    return sum ? scale(arith::DivFOp::create(b, sum, by), factors) : Value();
  }

  /// The power of two in `value`. A small one is raised by up to `2^Moderate`, so that bf16 holds
  /// what f32 would have held as a subnormal number.
  Value exponentOf(Value value) {
    Value bits = arith::BitcastOp::create(b, b.getI32Type(), value);
    bits = arith::AndIOp::create(b, bits, arith::ConstantIntOp::create(b, 0x7F800000, 32));
    Value power = arith::BitcastOp::create(b, b.getF32Type(), bits);
    Value raised = multiply({arith::MaximumFOp::create(b, power, number(0x1p-126F)), number(std::exp2(Moderate))});
    Value large = arith::MinimumFOp::create(b, arith::MaximumFOp::create(b, power, number(1)), number(0x1p127F));
    return arith::MinimumFOp::create(b, raised, large);
  }

  /// A GEMM with scales on its operands. Those that are exact in bf16 stay so, and so on the tensor
  /// cores, by keeping only each scale's power of two. That is all that the range depends on.
  Value scaleOperands(arith::MulFOp product, ArrayRef<Value> axes) {
    std::array sides = {split(product.getLhs(), axes), split(product.getRhs(), axes)};
    std::array operands = {multiply(sides[0].first), multiply(sides[1].first)};
    Axes left = subtract(free.of(operands[0]), axes), right = subtract(free.of(operands[1]), axes);
    bool isWide = Gemm::hasManyRows(current, subtract(left, right), subtract(right, left));
    bool narrow = llvm::all_of(operands, [&](Value operand) {
      return isWide ? isExactIn(operand, b.getBF16Type(), ranges) : storageTypeOf(operand).isBF16();
    });
    Factors after;
    for (size_t side : {0, 1})
      for (Value factor : sides[side].second) {
        auto takes = [&](size_t i) {
          return subtract(free.of(factor), free.of(operands[i])).empty();
        };
        Range range = ranges.of(factor);
        if ((range.least >= -Moderate && range.most <= Moderate && free.of(factor).empty()) ||
            (!takes(0) && !takes(1))) {
          after.push_back(factor);
          continue;
        }
        Value &operand = operands[takes(side) ? side : 1 - side];
        Value kept = narrow ? exponentOf(factor) : factor;
        operand = multiply({operand, kept});
        if (narrow) {
          operand = kg::RoundOp::create(b, operand, b.getBF16Type());
          after.push_back(arith::DivFOp::create(b, factor, kept));
        }
      }
    // What is left of those scales is moderate, so their order does not matter.
    Value sum = reduce(multiply(operands), axes);
    return narrow && !after.empty() ? multiply({sum, multiply(after)}) : scale(sum, after);
  }

  Value sumOver(Value value, ArrayRef<Value> axes) {
    if (Value sum = scaleAfterGemm(value, axes))
      return sum;
    auto [varying, fixed] = split(value, axes);
    if (varying.empty() || fixed.empty())
      return reduce(value, axes);
    if (current->hasAttr(DerivedKey) && (shared.contains(current) || isScaledGemm(value, axes))) {
      fixed.insert(fixed.begin(), reduce(multiply(varying), axes));
      return multiply(fixed);
    }
    if (staysInRange(varying, axes))
      return scale(reduce(multiply(varying), axes), fixed);
    return isScaledGemm(value, axes) ? scaleOperands(value.getDefiningOp<arith::MulFOp>(), axes)
                                     : reduce(value, axes);
  }

  kg::NestOp nest;
  ImplicitLocOpBuilder b;
  FreeAxes free;
  Ranges ranges;
  kg::ReduceOp current;
  /// The sums that have a partial sum in common with another.
  DenseSet<Operation *> shared;
};

struct FactorSums : impl::FactorSumsBase<FactorSums> {
  void runOnOperation() override {
    getOperation().walk([](kg::NestOp nest) { Factoring(nest).run(); });
  }
};

} // namespace
} // namespace kgen
