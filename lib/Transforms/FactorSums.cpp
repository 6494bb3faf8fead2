// Takes factors out of the sums that they do not vary in.
#include "kgen/Analysis/Structure.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_FACTORSUMS
#include "kgen/Passes.h.inc"

namespace {

using Factors = SmallVector<Value>;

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
  explicit Factoring(kg::NestOp nest) : nest(nest), builder(nest.getContext()) {}

  void run() {
    SmallVector<kg::ReduceOp> sums =
        llvm::filter_to_vector(nest.getOps<kg::ReduceOp>(), [](kg::ReduceOp op) {
          return op.getKind() == kg::Reduction::Sum && op.getType().isF32() &&
                 op.getBounds().empty();
        });
    // Decide first: rewriting one sum changes the operands of those that use it.
    SmallVector<Axes> innerAxes;
    for (kg::ReduceOp sum : sums)
      innerAxes.push_back(sharedAxes(sum, sums));
    for (auto [sum, inner] : llvm::zip(sums, innerAxes)) {
      builder.setInsertionPoint(sum);
      Axes outer = subtract(Axes(sum.getAxes()), inner);
      Value result = sumOver(sum, sum.getValue(), inner);
      sum.replaceAllUsesWith(outer.empty() ? result : sumOver(sum, result, outer));
    }
    eraseDeadOps(nest);
  }

private:
  /// The factors of `value` that vary along `axes`, and the others.
  std::pair<Factors, Factors> split(Value value, ArrayRef<Value> axes) {
    Factors all, varying, fixed;
    collectFactors(value, axes, free, all);
    for (Value factor : all)
      (intersect(axes, free.of(factor)).empty() ? fixed : varying).push_back(factor);
    return {varying, fixed};
  }

  /// The axes over which `sum` has a partial sum in common with another; else all its axes.
  Axes sharedAxes(kg::ReduceOp sum, ArrayRef<kg::ReduceOp> sums) {
    constexpr int64_t LeastShrinking = 16;
    Axes own(sum.getAxes());
    for (kg::ReduceOp other : sums) {
      Axes common = intersect(own, Axes(other.getAxes()));
      if (common.size() == own.size() || countOf(common) < LeastShrinking)
        continue;
      Factors mine = split(sum.getValue(), common).first;
      Factors theirs = split(other.getValue(), common).first;
      if (std::is_permutation(mine.begin(), mine.end(), theirs.begin(), theirs.end()))
        return common;
    }
    return own;
  }

  Value multiply(Location loc, ArrayRef<Value> factors) {
    Value product = factors.front();
    for (Value factor : factors.drop_front())
      product = arith::MulFOp::create(builder, loc, product, factor);
    return product;
  }

  Value sumOver(kg::ReduceOp original, Value value, ArrayRef<Value> axes) {
    Location loc = original.getLoc();
    auto [varying, fixed] = split(value, axes);
    // An empty sum is 0 even if a factor is infinite.
    if (varying.empty() || fixed.empty() || countOf(axes) == 0)
      varying = {value}, fixed = {};
    auto sum = kg::ReduceOp::create(builder, loc, kg::Reduction::Sum, multiply(loc, varying), axes,
                                    ValueRange());
    sum->setDiscardableAttrs(original->getDiscardableAttrDictionary());
    return fixed.empty() ? sum : multiply(loc, {sum, multiply(loc, fixed)});
  }

  kg::NestOp nest;
  OpBuilder builder;
  FreeAxes free;
};

struct FactorSums : impl::FactorSumsBase<FactorSums> {
  void runOnOperation() override {
    getOperation().walk([](kg::NestOp nest) { Factoring(nest).run(); });
  }
};

} // namespace
} // namespace kgen
