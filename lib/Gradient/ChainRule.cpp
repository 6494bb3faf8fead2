// A value's gradient varies along no axis that the value lacks. So it is summed right where the
// value is broadcast, and whatever is the same for the whole sum multiplies it afterwards. That
// leaves sums of plain products, whose common parts `kgen-factor-sums` can find.
#include "ChainRule.h"

#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Structure.h"

#include "llvm/Support/SaveAndRestore.h"

#include <cmath>
#include <numbers>

using namespace mlir;

namespace kgen::gradient {
namespace {

/// `value` where all of `conditions` hold, and 0 elsewhere. They are applied as late as possible,
/// so that an infinity or NaN in a branch not taken, or past a bound, never meets a zero in a
/// product. Where they must be applied, before a sum or at the end of a statement, one new
/// condition takes their place: that the result is not 0.
struct Adjoint {
  Value value;
  SmallVector<Value, 2> conditions;
  Guard guard = Guard::None;

  Adjoint with(Value other) const { return {other, conditions, guard}; }
  Adjoint when(Value condition, Guard why = Guard::Choice) const {
    Adjoint narrowed = *this;
    narrowed.conditions.push_back(condition);
    narrowed.guard = std::max(guard, why);
    return narrowed;
  }
};

/// The type that an operand was last stored in or rounded to.
Type narrowTypeOf(Value factor) {
  if (auto round = factor.getDefiningOp<kg::RoundOp>();
      round && round.getTo().isF32() && round.getValue().getType().isInteger())
    return narrowTypeOf(round.getValue());
  Type type = storageTypeOf(factor);
  if (auto load = factor.getDefiningOp<kg::LoadOp>()) {
    auto stores = llvm::filter_to_vector(load.getTensor().getUsers(), llvm::IsaPred<kg::StoreOp>);
    if (type.isF32() && stores.size() == 1)
      if (auto round = stores[0]->getOperand(0).getDefiningOp<kg::RoundOp>())
        type = round.getTo();
  }
  return type;
}

/// `value` without its constant factors, which go to `scale`.
Value withoutScales(Value value, double &scale) {
  while (auto scaling = scalingIn(value.getDefiningOp())) {
    value = value.getDefiningOp()->getOperand(scaling->first);
    scale *= scaling->second;
  }
  return value;
}

/// Constants leave a product only if that leaves operands for the tensor cores.
std::optional<GemmProduct> factorsOf(Value term) {
  GemmProduct bare;
  if (auto product = withoutScales(term, bare.scale).getDefiningOp<arith::MulFOp>()) {
    bare.operands = {withoutScales(product.getLhs(), bare.scale),
                     withoutScales(product.getRhs(), bare.scale)};
    if (llvm::all_of(bare.operands,
                     [](Value each) { return narrowTypeOf(each).getIntOrFloatBitWidth() < 32; }))
      return bare;
  }
  if (auto product = term.getDefiningOp<arith::MulFOp>())
    return GemmProduct{{product.getLhs(), product.getRhs()}};
  return std::nullopt;
}

/// The product that `op` sums, if its operands have the axes of a GEMM's, or its rows pick one.
std::optional<GemmProduct> matrixProductOf(Operation *op, FreeAxes &free) {
  auto sum = dyn_cast_if_present<kg::ReduceOp>(op);
  std::optional<GemmProduct> product =
      sum && sum.getKind() == kg::Reduction::Sum ? factorsOf(sum.getValue()) : std::nullopt;
  if (!product ||
      Gemm::fits(free.of(product->operands[0]), free.of(product->operands[1]), Axes(sum.getAxes())))
    return product;
  std::optional<Gemm> picked = Gemm::matchAny(op, free);
  return picked && picked->groups.empty() ? product : std::nullopt;
}

/// Whether `value` is computed from a GEMM, in its own statement or an earlier one.
bool followsGemm(Value value, FreeAxes &free) {
  llvm::SetVector<Value> reached;
  reached.insert(value);
  for (size_t i = 0; i < reached.size(); ++i) {
    Operation *op = reached[i].getDefiningOp();
    if (matrixProductOf(op, free))
      return true;
    if (op)
      reached.insert_range(op->getOperands());
    if (isa<kg::TensorType>(reached[i].getType()))
      for (Operation *user : reached[i].getUsers())
        if (auto store = dyn_cast<kg::StoreOp>(user))
          reached.insert(store.getValue());
  }
  return false;
}

class ChainRule {
public:
  ChainRule(NestBuilder &nest, const Active &active, GemmPrecision precision)
      : b(nest), active(active), precision(precision) {}

  SmallVector<std::pair<kg::LoadOp, Gradient>> run(Value result, Gradient seed,
                                                   ArrayRef<Value> domain) {
    SmallVector<std::pair<kg::LoadOp, Gradient>> loads;
    points = Axes(domain);
    send(result, guarded({seed.value, {}, seed.guard}));
    SmallVector<Operation *> ops = sliceOf(result.getDefiningOp());
    for (Operation *op : llvm::reverse(ops)) {
      Adjoint adjoint = adjoints.lookup(op->getResult(0));
      if (!adjoint.value)
        continue;
      b.loc = op->getLoc();
      points = Axes(b.free.of(op->getResult(0)));
      if (auto load = dyn_cast<kg::LoadOp>(op))
        loads.emplace_back(load, Gradient{settle(adjoint), adjoint.guard});
      else
        visit(op, adjoint);
    }
    return loads;
  }

private:
  /// Adds the condition that `adjoint` is not 0, so that a guard's zeros are never multiplied by
  /// the NaN or infinity that the guard hid.
  Adjoint guarded(const Adjoint &adjoint) {
    if (adjoint.guard == Guard::None)
      return adjoint;
    Value condition = isNonzero(adjoint.value);
    tested[condition] = adjoint.value;
    return adjoint.when(condition);
  }

  /// Applies the conditions, except those that `keep` picks.
  Adjoint apply(const Adjoint &adjoint, function_ref<bool(Value)> keep) {
    Adjoint result{adjoint.value, {}, adjoint.guard};
    for (Value condition : adjoint.conditions)
      if (keep(condition))
        result.conditions.push_back(condition);
      else if (!isScaled(adjoint.value, tested.lookup(condition)))
        result.value = b.onlyIf(condition, result.value);
    return result;
  }

  /// Whether `value` is `base` times some constants, and so is 0 where `base` is.
  static bool isScaled(Value value, Value base) {
    auto scaling = value == base ? std::nullopt : scalingIn(value.getDefiningOp());
    return scaling ? isScaled(value.getDefiningOp()->getOperand(scaling->first), base)
                   : value == base;
  }

  Value settle(const Adjoint &adjoint) {
    return apply(adjoint, [](Value) { return false; }).value;
  }

  /// Sums over the axes along which the current op repeats `operand`.
  Adjoint gather(Value operand, const Adjoint &adjoint) {
    Axes repeated = subtract(points, b.free.of(operand));
    Adjoint masked = apply(adjoint, [&](Value condition) {
      return intersect(repeated, b.free.of(condition)).empty();
    });
    Adjoint sum = masked.with(b.sum(masked.value, repeated));
    return masked.conditions.size() < adjoint.conditions.size() ? guarded(sum) : sum;
  }

  /// Adds to the gradient of `operand`. `finish` is applied after the sum.
  void send(Value operand, const Adjoint &share, function_ref<Value(Value)> finish = nullptr) {
    if (!active.contains(operand))
      return;
    Adjoint added = gather(operand, share);
    if (finish)
      added.value = finish(added.value);
    Adjoint &total = adjoints[operand];
    if (!total.value) {
      total = added;
      return;
    }
    auto common = [&](Value condition) {
      return llvm::is_contained(total.conditions, condition) &&
             llvm::is_contained(added.conditions, condition);
    };
    Adjoint earlier = apply(total, common), later = apply(added, common);
    bool applied = earlier.conditions.size() + later.conditions.size() <
                   total.conditions.size() + added.conditions.size();
    total = earlier.with(b.add(earlier.value, later.value));
    total.guard = joinGuards(earlier.guard, later.guard);
    if (applied)
      total = guarded(total);
  }

  /// How `condition` guards `branch`. One part of an `and` or an `or` that is a mask makes it one.
  Guard guardBy(Value condition, Value branch) {
    Operation *op = condition.getDefiningOp();
    if (isa_and_present<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op)) {
      Guard guard = Guard::Choice;
      for (Value part : op->getOperands())
        if (!matchPattern(part, m_Constant()))
          guard = std::max(guard, guardBy(part, branch));
      return guard;
    }
    auto compare = dyn_cast_if_present<arith::CmpFOp>(op);
    if (!compare)
      return Guard::Mask;
    Gemms left = active.lookup(compare.getLhs()), right = active.lookup(compare.getRhs());
    // `h == h` is there to hide NaN.
    bool testsItself = left == right && (compare.getPredicate() == arith::CmpFPredicate::OEQ ||
                                         compare.getPredicate() == arith::CmpFPredicate::UNE);
    return !testsItself && (left | right).contains(active.lookup(branch)) ? Guard::Choice
                                                                          : Guard::Mask;
  }

  Adjoint times(const Adjoint &g, Value slope) { return g.with(b.multiply(g.value, slope)); }
  Value scaled(Value value, double factor) { return b.multiply(value, b.real(factor)); }
  Value compare(arith::CmpFPredicate predicate, Value x, Value y) {
    return b.make<arith::CmpFOp>(predicate, x, y);
  }
  Value isNonzero(Value x) { return compare(arith::CmpFPredicate::UNE, x, b.real(0)); }
  /// Where a function has levelled off, what comes before or after it may have overflowed.
  Adjoint saturating(const Adjoint &g, Value slope) {
    return times(g, slope).when(isNonzero(slope));
  }

  /// `g` as an operand for the tensor cores, if `sum` uses them.
  Adjoint roundedFor(Value sum, const Adjoint &g) {
    Type type = precision == GemmPrecision::Rounded ? operandTypeOf(sum, b.free) : Type();
    return type && active.contains(sum) ? Adjoint{b.make<kg::RoundOp>(settle(g), type), {}, g.guard}
                                        : g;
  }

  /// A condition inside their sums would keep a GEMM's gradients from being GEMMs. So the guard is
  /// applied to `g` first, and what is not finite in the other operand counts as 0. A 16-bit GEMM
  /// would need a copy of each operand for that, and makes it only under a mask.
  /// `range` has the conditions of the sum's bounds. Each goes outside the new sum if it can, and
  /// else on the other operand.
  void visitGemm(kg::ReduceOp sum, const GemmProduct &product, const Adjoint &g,
                 ArrayRef<Value> range) {
    Type narrow = operandTypeOf(sum, b.free);
    auto [first, second] = product.operands;
    // Where rows pick an operand, a condition on whole rows is outside both new sums as it is.
    if (!Gemm::fits(b.free.of(first), b.free.of(second), Axes(sum.getAxes())) &&
        product.scale == 1 && range.empty() && llvm::all_of(g.conditions, [&](Value condition) {
          return subtract(b.free.of(condition), intersect(b.free.of(first), b.free.of(second)))
              .empty();
        }))
      return send(sum.getValue(), g.with(roundedFor(sum, {g.value}).value));
    Value weight =
        settle(roundedFor(sum, product.scale == 1 ? g : times(g, b.real(product.scale))));
    for (unsigned side : {0, 1}) {
      Value own = product.operands[side], other = product.operands[1 - side];
      if (g.guard >= (narrow ? Guard::Mask : Guard::Choice)) {
        other = b.onlyIf(
            compare(arith::CmpFPredicate::OLT, b.make<math::AbsFOp>(other), b.real(INFINITY)),
            other);
        other = narrow ? b.make<kg::RoundOp>(other, narrow) : other;
      }
      if (!active.contains(own))
        continue;
      Adjoint share{{}, {}, range.empty() ? g.guard : Guard::Mask};
      for (Value condition : range)
        if (subtract(b.free.of(condition), b.free.of(own)).empty())
          share.conditions.push_back(condition);
        else
          other =
              b.make<kg::RoundOp>(b.onlyIf(condition, other), narrow ? narrow : other.getType());
      Adjoint term = guarded(gather(own, share.with(b.multiply(weight, other))));
      llvm::SaveAndRestore keep(points, Axes(b.free.of(own)));
      send(own, term);
    }
  }

  void visit(Operation *op, const Adjoint &g) {
    using Predicate = arith::CmpFPredicate;
    Value x = op->getOperand(0), y = op->getOperands().back(), result = op->getResult(0);
    auto negate = [&](Value value) { return b.negate(value); };
    auto choose = [&](Value first, Value ifTrue, Value ifFalse) {
      send(ifTrue, g.when(first, guardBy(first, ifTrue)));
      send(ifFalse, g.when(b.make<arith::XOrIOp>(first, b.make<arith::ConstantIntOp>(1, 1)),
                           guardBy(first, ifFalse)));
    };
    TypeSwitch<Operation *>(op)
        .Case([&](kg::RoundOp) { send(x, g); })
        .Case([&](kg::ReduceOp reduce) { visitReduce(reduce, g); })
        .Case([&](arith::AddFOp) {
          // A bias sums the rounded gradient that its GEMM needs, so one copy serves both.
          for (auto [own, other] : {std::pair(x, y), std::pair(y, x)})
            send(own, b.free.of(own).size() < points.size() ? roundedFor(other, g) : g);
        })
        .Case([&](arith::SubFOp) {
          send(x, g);
          send(y, g, negate);
        })
        .Case([&](arith::NegFOp) { send(x, g, negate); })
        .Case([&](arith::MulFOp product) { visitProduct(product, g); })
        .Case([&](arith::DivFOp) {
          bool broadcast = b.free.of(y).size() < points.size();
          send(x, broadcast ? times(g, b.divide(b.real(1), y)) : g.with(b.divide(g.value, y)));
          send(y, times(g, result), [&](Value sum) { return b.negate(b.divide(sum, y)); });
        })
        .Case([&](arith::SelectOp select) { choose(x, select.getTrueValue(), y); })
        .Case([&](arith::MaximumFOp) { choose(compare(Predicate::UGT, x, y), x, y); })
        .Case([&](arith::MinimumFOp) { choose(compare(Predicate::ULT, x, y), x, y); })
        .Case([&](math::AbsFOp) {
          Value negative = compare(Predicate::OLT, x, b.real(0));
          Value flipped = b.make<arith::SelectOp>(negative, b.negate(g.value), g.value);
          send(x, g.with(flipped).when(isNonzero(x)));
        })
        .Case([&](math::SqrtOp) { send(x, g.with(b.divide(g.value, scaled(result, 2)))); })
        .Case([&](math::RsqrtOp) {
          // One factor at a time: the cube alone would leave the range of f32 much sooner.
          send(x, times(times(times(g, result), result), scaled(result, -0.5)));
        })
        .Case([&](math::ExpOp) { send(x, times(g, result)); })
        .Case([&](math::LogOp) { send(x, g.with(b.divide(g.value, x))); })
        .Case([&](math::Exp2Op) { send(x, times(g, scaled(result, std::numbers::ln2))); })
        .Case([&](math::Log1pOp) { send(x, g.with(b.divide(g.value, b.add(x, b.real(1))))); })
        .Case<math::FloorOp, math::RoundEvenOp>([](auto) {})
        .Case([&](math::SinOp) { send(x, times(g, b.make<math::CosOp>(x))); })
        .Case([&](math::CosOp) { send(x, times(g, b.make<math::SinOp>(x)), negate); })
        .Case([&](math::PowFOp) {
          Value lower = b.make<math::PowFOp>(x, b.subtract(y, b.real(1)));
          send(x, times(g, b.multiply(y, lower)).when(isNonzero(y)));
          send(y, times(g, b.multiply(result, b.make<math::LogOp>(x))).when(isNonzero(x)));
        })
        .Case([&](math::TanhOp) {
          send(x, saturating(g, b.subtract(b.real(1), b.multiply(result, result))));
        })
        .Case([&](kg::SigmoidOp) {
          send(x, saturating(g, b.multiply(result, b.subtract(b.real(1), result))));
        })
        .Case([&](math::ErfOp) {
          Value bell = b.make<math::ExpOp>(b.negate(b.multiply(x, x)));
          send(x, saturating(g, scaled(bell, 2 * std::numbers::inv_sqrtpi)));
        })
        .Default(
            [](Operation *) { llvm_unreachable("each float op of the front end has a rule"); });
  }

  void visitProduct(arith::MulFOp product, const Adjoint &g) {
    Value x = product.getLhs(), y = product.getRhs();
    if (x == y)
      return send(x, times(g, scaled(x, 2)));
    // The slope of x * sigmoid(x) in this form takes two operations, and never overflows.
    if (auto sigmoid = y.getDefiningOp<kg::SigmoidOp>(); sigmoid && sigmoid.getValue() == x)
      return send(x, times(g, b.add(y, b.multiply(product, b.subtract(b.real(1), y)))));
    send(x, times(g, y));
    send(y, times(g, x));
  }

  /// The number of elements that `reduce` takes in, as a float.
  Value termsOf(kg::ReduceOp reduce) {
    if (reduce.getBounds().empty())
      return b.volumeOf(Axes(reduce.getAxes()));
    Value count, zero = b.make<arith::ConstantIntOp>(0, 64);
    for (auto [axis, bound] : llvm::zip(reduce.getAxes(), reduce.getBounds())) {
      Value length =
          b.make<arith::MinSIOp>(b.make<arith::MaxSIOp>(bound, zero), b.lengthOf(axis, 64));
      if (Value start = startAlong(reduce, axis))
        length = b.make<arith::SubIOp>(
            length, b.make<arith::MinSIOp>(b.make<arith::MaxSIOp>(start, zero), length));
      count = count ? b.make<arith::MulIOp>(count, length) : length;
    }
    return b.make<kg::RoundOp>(count, reduce.getType());
  }

  /// Whether this point is the first that has the largest `value`. Comparing values instead would
  /// rely on two kernels' computing them to the same bits.
  Value isFirstLargest(kg::ReduceOp reduce, Value value) {
    Value position;
    for (Value axis : reduce.getAxes()) {
      Value digit = b.toInteger(axis, 32);
      position =
          position
              ? b.make<arith::AddIOp>(b.make<arith::MulIOp>(position, b.lengthOf(axis, 32)), digit)
              : digit;
    }
    return b.equal(position, reduceLike(reduce, kg::Reduction::ArgMax, value));
  }

  Value reduceLike(kg::ReduceOp reduce, kg::Reduction kind, Value value) {
    return b.make<kg::ReduceOp>(kind, value, ValueRange(reduce.getAxes()),
                                ValueRange(reduce.getBounds()), ValueRange(reduce.getStarts()));
  }

  void visitReduce(kg::ReduceOp reduce, Adjoint g) {
    Value body = reduce.getValue();
    Adjoint unbounded = g;
    points = unite(points, Axes(reduce.getAxes()));
    for (Value axis : reduce.getAxes()) {
      if (Value start = startAlong(reduce, axis))
        g = g.when(b.make<arith::CmpIOp>(arith::CmpIPredicate::sge, b.toInteger(axis, 64), start),
                   Guard::Mask);
      if (Value bound = endAlong(reduce, axis))
        g = g.when(b.make<arith::CmpIOp>(arith::CmpIPredicate::slt, b.toInteger(axis, 64), bound),
                   Guard::Mask);
    }
    auto share = [&](double total) { return times(g, b.divide(b.real(total), termsOf(reduce))); };
    switch (reduce.getKind()) {
    case kg::Reduction::Sum:
      if (std::optional<GemmProduct> product = gemmProductOf(reduce, b.free))
        return visitGemm(reduce, *product, unbounded,
                         ArrayRef(g.conditions).drop_front(unbounded.conditions.size()));
      return send(body, g);
    case kg::Reduction::Mean:
      return send(body, share(1));
    case kg::Reduction::Var:
      // The deviations sum to zero, so nothing flows through the mean.
      return send(body,
                  times(share(2), b.subtract(body, reduceLike(reduce, kg::Reduction::Mean, body))));
    case kg::Reduction::Max:
      return send(body, g.when(isFirstLargest(reduce, body)));
    case kg::Reduction::Min:
      return send(body, g.when(isFirstLargest(reduce, b.negate(body))));
    case kg::Reduction::ArgMax:
      llvm_unreachable("an integer has no gradient");
    }
  }

  NestBuilder &b;
  const Active &active;
  GemmPrecision precision;
  DenseMap<Value, Adjoint> adjoints;
  /// The gradient that each condition made by `guarded` compares with 0.
  DenseMap<Value, Value> tested;
  /// The axes along which the current op runs.
  Axes points;
};

} // namespace

std::optional<GemmProduct> gemmProductOf(Value value, FreeAxes &free) {
  std::optional<GemmProduct> product = matrixProductOf(value.getDefiningOp(), free);
  auto sum = value.getDefiningOp<kg::ReduceOp>();
  if (!product || sum.getBounds().empty())
    return product;
  // Bounds that differ between rows become zeros in that operand, which an infinite gradient turns
  // into NaN past them. Only the weights of a chain are worth that.
  Axes bounding =
      unite(unite(free.of(sum.getBounds()), free.of(sum.getStarts())), Axes(sum.getAxes()));
  auto masked = llvm::filter_to_vector(product->operands, [&](Value operand) {
    return subtract(bounding, free.of(operand)).empty();
  });
  return masked.size() == 2 || (masked.size() == 1 && followsGemm(masked[0], free)) ? product
                                                                                    : std::nullopt;
}

Type operandTypeOf(Value value, FreeAxes &free) {
  std::optional<GemmProduct> product = gemmProductOf(value, free);
  if (!product)
    return {};
  // bf16 holds every 8-bit number, and has the range for a gradient that their scales multiply.
  auto widened = [](Value factor) {
    Type type = narrowTypeOf(factor);
    return type.getIntOrFloatBitWidth() == 8 ? BFloat16Type::get(type.getContext()) : type;
  };
  Type type = widened(product->operands[0]);
  return (type.isF16() || type.isBF16()) && type == widened(product->operands[1]) ? type : Type();
}

SmallVector<std::pair<kg::LoadOp, Gradient>> applyChainRule(NestBuilder &nest, Value result,
                                                            Gradient seed, ArrayRef<Value> domain,
                                                            const Active &active,
                                                            GemmPrecision precision) {
  return ChainRule(nest, active, precision).run(result, seed, domain);
}

} // namespace kgen::gradient
