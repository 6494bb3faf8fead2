// Takes factors out of the sums that they do not vary in.
#include "Statements.h"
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

/// A GEMM may apply this many powers of two of each operand's scales after its sum.
constexpr double Moderate = 16;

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
  explicit Factoring(kg::NestOp nest)
      : nest(nest), b(nest.getLoc(), nest.getContext()),
        isLiteral(nest->getParentOfType<ModuleOp>()->hasAttr(kg::LiteralPlanKey)) {}

  void run() {
    if (!isLiteral)
      for (kg::ReduceOp op : llvm::to_vector(nest.getOps<kg::ReduceOp>()))
        exposeGemm(op);
    SmallVector<kg::ReduceOp> sums =
        llvm::filter_to_vector(nest.getOps<kg::ReduceOp>(), [](kg::ReduceOp op) {
          // An empty sum is 0 even if a factor is infinite.
          return op.getKind() == kg::Reduction::Sum && op.getType().isF32() &&
                 op.getBounds().empty() && countOf(Axes(op.getAxes())) > 0;
        });
    // Decide first: rewriting one sum changes the operands of those that use it.
    SmallVector<Axes> innerAxes;
    for (kg::ReduceOp sum : sums)
      innerAxes.push_back(pickedAxes(sum).value_or(sharedAxes(sum, sums)));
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

  /// For a sum such as that of `h[m, j, k] * w[e[m, j], n, k]` over j and k, the axes over which it
  /// is a GEMM whose rows pick their operand.
  std::optional<Axes> pickedAxes(kg::ReduceOp sum) {
    constexpr int64_t MostChoices = 16;
    for (const Access &load : loadsBehind(sum.getValue()))
      for (Value key : load.subscripts) {
        Axes all(sum.getAxes()), inner = subtract(all, free.of(key));
        if (isLiteral || loadsBehind(key).empty() || inner.empty() ||
            countOf(subtract(all, inner)) > MostChoices)
          continue;
        b.setInsertionPoint(sum);
        current = sum;
        Factors varying = split(sum.getValue(), inner).first;
        if (varying.empty())
          continue;
        if (auto pick = Pick::match(reduce(multiply(varying), inner).getDefiningOp(), free)) {
          picks[sum] = {pick->gemm.b[0], pick->gemm.m};
          return inner;
        }
      }
    return std::nullopt;
  }

  Value number(double value) {
    return arith::ConstantOp::create(b, b.getF32FloatAttr(static_cast<float>(value)));
  }

  Value multiply(ArrayRef<Value> factors) {
    Value product = factors.front();
    for (Value factor : factors.drop_front())
      product = arith::MulFOp::create(b, product, factor);
    return product;
  }

  Value reduce(Value value, ArrayRef<Value> axes) {
    auto sum = kg::ReduceOp::create(b, kg::Reduction::Sum, value, axes, ValueRange(), ValueRange());
    sum->setDiscardableAttrs(current->getDiscardableAttrDictionary());
    return sum;
  }

  Value scale(Value sum, ArrayRef<Value> factors) { return scaleSafely(b, ranges, sum, factors); }

  /// The axes of an operand, apart from its scales and the rows that pick it.
  Axes matrixAxesOf(Value operand, ArrayRef<Value> axes) {
    Factors varying = split(operand, axes).first;
    auto [picked, rows] = picks.lookup(current);
    return subtract(free.of(varying), llvm::is_contained(varying, picked) ? rows : Axes());
  }

  /// Whether `value` is a product of two matrices, apart from scales.
  bool isScaledGemm(Value value, ArrayRef<Value> axes) {
    auto product = value.getDefiningOp<arith::MulFOp>();
    if (!product)
      return false;
    return Gemm::fits(matrixAxesOf(product.getLhs(), axes), matrixAxesOf(product.getRhs(), axes),
                      axes);
  }

  /// If `value` multiplies or divides something by what does not vary along `axes`, those two.
  std::pair<Value, Value> peel(Value value, ArrayRef<Value> axes) {
    Operation *op = value.getDefiningOp();
    if (!isa_and_present<arith::MulFOp, arith::DivFOp>(op))
      return {};
    unsigned side = isa<arith::MulFOp>(op) && !varies(op->getOperand(0), axes);
    Value inner = op->getOperand(side), by = op->getOperand(1 - side);
    return varies(by, axes) ? std::pair<Value, Value>() : std::pair(inner, by);
  }

  /// The product of two matrices that `value` is a multiple of, or null.
  arith::MulFOp gemmIn(Value value, ArrayRef<Value> axes) {
    while (value && !isScaledGemm(value, axes))
      value = peel(value, axes).first;
    return value ? value.getDefiningOp<arith::MulFOp>() : arith::MulFOp();
  }

  bool hasManyRows(arith::MulFOp product, ArrayRef<Value> axes) {
    Axes left = subtract(matrixAxesOf(product.getLhs(), axes), axes),
         right = subtract(matrixAxesOf(product.getRhs(), axes), axes);
    return Gemm::hasManyRows(current, subtract(left, right), subtract(right, left));
  }

  /// `value` with factors in place of its negations, and of its operands' divisors whose
  /// reciprocals f32 holds.
  Value asProduct(Value value, ArrayRef<Value> axes, int depth = 6) {
    Operation *op = value.getDefiningOp();
    if (depth == 0 || !isa_and_present<arith::MulFOp, arith::DivFOp, arith::NegFOp>(op) ||
        !varies(value, axes))
      return value;
    Value x = asProduct(op->getOperand(0), axes, depth - 1), y = op->getOperands().back();
    if (isa<arith::NegFOp>(op))
      return multiply({x, number(-1)});
    if (isa<arith::MulFOp>(op)) {
      y = asProduct(y, axes, depth - 1);
      return x == op->getOperand(0) && y == op->getOperand(1) ? value : multiply({x, y});
    }
    if (varies(y, axes))
      return value;
    if (gemmIn(x, axes))
      return x == op->getOperand(0) ? value : arith::DivFOp::create(b, x, y);
    if (Range range = ranges.of(y); !Range{-range.most, -range.least}.isNormal())
      return value;
    return multiply({x, b.createOrFold<arith::DivFOp>(number(1), y)});
  }

  /// Spells a sum or a mean as a scaled GEMM, if it is one and has the rows for tiles to pay.
  void exposeGemm(kg::ReduceOp op) {
    Axes axes(op.getAxes());
    bool isMean = op.getKind() == kg::Reduction::Mean;
    if ((!isMean && op.getKind() != kg::Reduction::Sum) || !op.getType().isF32() ||
        !op.getBounds().empty() || !isMajor(op))
      return;
    b.setInsertionPoint(op);
    b.setLoc(op.getLoc());
    current = op;
    Value term = asProduct(op.getValue(), axes);
    arith::MulFOp product = gemmIn(term, axes);
    if (!product || !hasManyRows(product, axes))
      return;
    op.getValueMutable().assign(term);
    if (!isMean)
      return;
    kg::SizeAttr extent = extentOf(b.getContext(), axes);
    Value count =
        extent.isStatic()
            ? number(static_cast<double>(extent.getFactor()))
            : kg::RoundOp::create(
                  b, arith::IndexCastOp::create(b, b.getI64Type(), kg::ExtentOp::create(b, extent)),
                  Type(b.getF32Type()))
                  .getResult();
    op.replaceAllUsesWith(arith::DivFOp::create(b, reduce(term, axes), count).getResult());
  }

  /// The sum of a GEMM whose products are multiplied or divided by scales; else null. `factors`
  /// multiply all of it.
  Value scaleAfterGemm(Value value, ArrayRef<Value> axes, Factors factors = {}) {
    auto [inner, by] = peel(value, axes);
    if (!inner)
      return {};
    if (value.getDefiningOp<arith::MulFOp>()) {
      factors.insert(factors.begin(), by);
      return isScaledGemm(inner, axes) ? scale(sumOver(inner, axes), factors)
                                       : scaleAfterGemm(inner, axes, factors);
    }
    Value sum = isScaledGemm(inner, axes) ? sumOver(inner, axes) : scaleAfterGemm(inner, axes);
    return sum ? scale(arith::DivFOp::create(b, sum, by), factors) : Value();
  }

  /// bf16's subnormals have 16 bits fewer than f32's. So a row of a scaled operand is lifted by
  /// that much if all of it is tiny, which is also when that cannot overflow the sum. `size` is the
  /// operand, or a bound on it. Returns the factor and its inverse.
  std::pair<Value, Value> liftFor(Value size, ArrayRef<Value> axes) {
    constexpr double Tiny = 0x1p-48, Lift = 0x1p16;
    size = math::AbsFOp::create(b, size);
    if (Axes swept = intersect(axes, free.of(size)); !swept.empty())
      size = kg::ReduceOp::create(b, kg::Reduction::Max, size, swept, ValueRange(), ValueRange());
    Value isTiny = arith::CmpFOp::create(b, arith::CmpFPredicate::OLT, size, number(Tiny));
    return {arith::SelectOp::create(b, isTiny, number(Lift), number(1)),
            arith::SelectOp::create(b, isTiny, number(1 / Lift), number(1))};
  }

  /// The product `value` in its own order, with what `replace` gives for each of its `factors`.
  /// Null stands for 1.
  Value rebuild(Value value, ArrayRef<Value> factors, function_ref<Value(Value)> replace) {
    if (llvm::is_contained(factors, value))
      return replace(value);
    Operation *product = value.getDefiningOp();
    Value x = rebuild(product->getOperand(0), factors, replace),
          y = rebuild(product->getOperand(1), factors, replace);
    return x && y ? multiply({x, y}) : x ? x : y;
  }

  /// A GEMM with scales on its operands. Only moderate scales move after the sum. Operands that are
  /// exact in bf16 stay so, and so on the tensor cores, by keeping only the power of two of each
  /// other scale. That is all that the range depends on.
  Value scaleOperands(arith::MulFOp product, ArrayRef<Value> axes) {
    if (!isMajor(current))
      return reduce(product, axes);
    bool isWide = hasManyRows(product, axes);
    bool narrow = llvm::all_of(product->getOperands(), [&](Value operand) {
      Value matrix = multiply(split(operand, axes).first);
      return isWide ? isExactIn(matrix, b.getBF16Type(), ranges) : storageTypeOf(matrix).isBF16();
    });
    Factors operands, after;
    for (Value operand : product->getOperands()) {
      auto [varying, fixed] = split(operand, axes);
      Factors moved, kept;
      double room = Moderate;
      for (Value factor : fixed) {
        Range range = ranges.of(factor);
        double size = std::max({-range.least, range.most, 0.0});
        bool isOwn = subtract(free.of(factor), free.of(varying)).empty();
        bool moves = size <= room && (!isOwn || free.of(factor).empty());
        if (!moves && !isOwn)
          return reduce(product, axes);
        room -= moves ? size : 0;
        (moves ? moved : kept).push_back(factor);
      }
      llvm::append_range(after, moved);
      // With `bounding`, a factor of a narrow type stands for its largest value, which needs no
      // sweep.
      auto scaled = [&](bool bounding) {
        Factors left = moved;
        return rebuild(operand, llvm::to_vector(llvm::concat<Value>(varying, fixed)),
                       [&](Value factor) -> Value {
                         if (auto *found = llvm::find(left, factor); found != left.end()) {
                           left.erase(found);
                           return {};
                         }
                         if (!varies(factor, axes))
                           return narrow ? exponentOf(b, b.getLoc(), factor) : factor;
                         Range range = ranges.of(factor);
                         return bounding && range.most - range.least <= 4 * Moderate
                                    ? number(std::exp2(range.most))
                                    : factor;
                       });
      };
      operands.push_back(scaled(false));
      if (!narrow || kept.empty())
        continue;
      for (Value factor : kept)
        after.push_back(arith::DivFOp::create(b, factor, exponentOf(b, b.getLoc(), factor)));
      auto [lift, inverse] = liftFor(scaled(true), axes);
      operands.back() = kg::RoundOp::create(b, multiply({operands.back(), lift}), b.getBF16Type());
      after.push_back(inverse);
    }
    // What is left of those scales is moderate, so their order does not matter.
    Value sum = reduce(multiply(operands), axes);
    return after.empty() ? sum : multiply({sum, multiply(after)});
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
    if (staysInRange(varying, axes) || (isLiteral && isScaledGemm(value, axes)))
      return scale(reduce(multiply(varying), axes), fixed);
    return isScaledGemm(value, axes) ? scaleOperands(value.getDefiningOp<arith::MulFOp>(), axes)
                                     : reduce(value, axes);
  }

  kg::NestOp nest;
  ImplicitLocOpBuilder b;
  /// In the literal plan, a GEMM's operands are read as they are, and all scales follow the sum.
  bool isLiteral;
  FreeAxes free;
  Ranges ranges;
  kg::ReduceOp current;
  /// The sums that have a partial sum in common with another.
  DenseSet<Operation *> shared;
  /// For the sums whose rows pick an operand: that operand, and the rows.
  DenseMap<Operation *, std::pair<Value, Axes>> picks;
};

struct FactorSums : impl::FactorSumsBase<FactorSums> {
  void runOnOperation() override {
    getOperation().walk([](kg::NestOp nest) { Factoring(nest).run(); });
  }
};

} // namespace
} // namespace kgen
