// Rewrites a chain's sums so that they need only the maximum so far.
//
// An exponent that is linear in x, with the slope `rate`, splits at any point `top`:
//
//   exp(f(x)) = exp(rate * (x - top)) * exp(f(top))
//
// With the maximum of x for `top`, the first factor is a `kg.weight`, and the second leaves the
// sum. So it does not matter how the text spells the shift: a maximum, one with a guard for empty
// rows, or a logsumexp.
#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Transforms/Passes.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

#include <cmath>
#include <numbers>

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_ONLINEREDUCTIONS
#include "kgen/Passes.h.inc"

namespace {

/// Some ops, outermost first, each of which takes the next through the operand that is named.
using Path = SmallVector<OpOperand *>;

class Rewriter {
public:
  Rewriter(kg::ReduceOp sum, FreeAxes &free)
      : sum(sum), keys(sum.getAxes()), b(sum.getLoc(), sum), free(free) {
    for (Operation *op : sliceOf(sum.getOperation()))
      if ((isChained(op) && sameSet(Axes(cast<kg::ReduceOp>(op).getAxes()), keys)) ||
          llvm::any_of(op->getOperands(), [&](Value v) { return waits(v); }))
        waiting.insert(op);
  }

  void run() {
    Operation *power = findPower();
    if (!power)
      return;
    Path exponent = {&power->getOpOperand(0)};
    double rate = isa<math::Exp2Op>(power) ? std::numbers::ln2 : 1;
    if (!findLinearPart(exponent, rate))
      return;
    Value x = exponent.back()->get();
    bool isMasked =
        llvm::any_of(inside, [](OpOperand *use) { return isa<arith::SelectOp>(use->getOwner()); });
    if (!sameSet(free.of(x), free.of(power->getResult(0))) || (isMasked && !findPeaked(x)))
      return;
    auto [unscaled, scaling] = withoutScale(x, rate);
    kg::ReduceOp top = reduce(kg::Reduction::Max, unscaled);
    std::optional<Chain> chain = Chain::match(top, free), own = Chain::match(sum, free);
    if (!chain || !own || !sameSet(chain->rows, own->rows))
      return;
    Value largest = wrap(scaling, top);
    replaceMaximum(x, largest);

    Value weight = kg::WeightOp::create(b, unscaled, top, APFloat(rate));
    Value total = reduce(kg::Reduction::Sum, wrap(inside, weight));
    Value zero = arith::ConstantOp::create(b, b.getF32FloatAttr(0));
    // If masks hide all its terms, a sum is 0, whatever has left it.
    Value isLive =
        isMasked ? arith::CmpFOp::create(b, arith::CmpFPredicate::UNE, total, zero) : hasTerms();
    total = wrap(outside, arith::MulFOp::create(b, total, wrap(exponent, largest)));
    sum.replaceAllUsesWith(b.createOrFold<arith::SelectOp>(isLive, total, zero));
  }

private:
  /// Whether `value` needs a reduction over all the keys.
  bool waits(Value value) const { return waiting.contains(value.getDefiningOp()); }
  bool varies(Value value) { return !intersect(free.of(value), keys).empty(); }

  /// An empty sum is 0, whatever has left it.
  Value hasTerms() {
    Value extent = b.createOrFold<kg::ExtentOp>(extentOf(b.getContext(), keys));
    Value from = arith::ConstantIntOp::create(b, 0, 64),
          to = b.createOrFold<arith::IndexCastOp>(b.getI64Type(), extent);
    if (Value start = startAlong(sum, keys[0]))
      from = arith::MaxSIOp::create(b, start, from);
    if (Value end = endAlong(sum, keys[0]))
      to = arith::MinSIOp::create(b, end, to);
    return b.createOrFold<arith::CmpIOp>(arith::CmpIPredicate::slt, from, to);
  }

  /// What a mask outside the exponential hides may be huge or NaN, and must not become the maximum
  /// unless the text has it so. Replaces `x` by the form of it whose maximum the text takes, if
  /// any.
  bool findPeaked(Value &x) {
    auto hasMaximum = [&](Value value) {
      return llvm::any_of(value.getUsers(), [&](Operation *op) { return isMaximumOf(op, value); });
    };
    for (OpOperand *use : inside)
      for (Operation *user : x.getUsers())
        if (unsigned place = use->getOperandNumber();
            isa<arith::SelectOp>(use->getOwner()) && isa<arith::SelectOp>(user) &&
            user->getOperand(0) == use->getOwner()->getOperand(0) && user->getOperand(place) == x &&
            foldedValueOf(user->getOperand(3 - place)) == -INFINITY && user->isBeforeInBlock(sum) &&
            hasMaximum(user->getResult(0))) {
          x = user->getResult(0);
          return true;
        }
    return hasMaximum(x);
  }

  /// The one operand of `op` that waits and varies, or null.
  OpOperand *pendingIn(Operation *op) {
    auto found =
        llvm::filter_to_vector(llvm::make_pointer_range(op->getOpOperands()),
                               [&](auto *use) { return waits(use->get()) && varies(use->get()); });
    return found.size() == 1 ? found[0] : nullptr;
  }

  /// The exponential that the term is proportional to. The factors on the way go to `outside` if
  /// they wait, and else to `inside`.
  Operation *findPower() {
    Operation *op = sum.getValue().getDefiningOp();
    while (!isa_and_present<math::ExpOp, math::Exp2Op>(op)) {
      OpOperand *use = op ? pendingIn(op) : nullptr;
      if (!use || !passesScale(*use) || !use->get().getType().isF32() ||
          !op->getResult(0).getType().isF32())
        return nullptr;
      (llvm::count_if(op->getOperands(), [&](Value v) { return waits(v); }) > 1 ? outside : inside)
          .push_back(use);
      op = use->get().getDefiningOp();
    }
    return waiting.contains(op) ? op : nullptr;
  }

  /// Follows shifts and scales to a value that does not wait.
  bool findLinearPart(Path &path, double &rate) {
    while (waits(path.back()->get())) {
      Operation *op = path.back()->get().getDefiningOp();
      unsigned side = 0;
      if (auto scaling = scalingIn(op)) {
        side = scaling->first;
        rate *= scaling->second;
      } else if (isa<arith::AddFOp, arith::SubFOp>(op)) {
        side = isa<arith::AddFOp>(op) && !varies(op->getOperand(0));
        if (varies(op->getOperand(1 - side)))
          return false;
      } else {
        return false;
      }
      path.push_back(&op->getOpOperand(side));
    }
    return true;
  }

  /// `x` with no constant scales, even under masks, and those scales. They go into `rate`, which
  /// saves a multiply for each score.
  std::pair<Value, Path> withoutScale(Value x, double &rate) {
    Path masks, scalings;
    Value rest = x;
    while (Operation *op = rest.getDefiningOp()) {
      auto isMasked = [&](unsigned place) {
        return foldedValueOf(op->getOperand(place)) == -INFINITY;
      };
      OpOperand *use = nullptr;
      if (auto scaling = scalingIn(op); scaling && scalings.size() < 2) {
        use = scalings.emplace_back(&op->getOpOperand(scaling->first));
        rate *= scaling->second;
      } else if (isa<arith::SelectOp>(op) && (isMasked(1) || isMasked(2))) {
        use = masks.emplace_back(&op->getOpOperand(isMasked(2) ? 1 : 2));
      } else {
        break;
      }
      rest = use->get();
    }
    // Before any maximum of x, which is to be replaced.
    Operation *first = sum;
    for (Operation *user : x.getUsers())
      if (isMaximumOf(user, x) && !user->use_empty() && user->isBeforeInBlock(first))
        first = user;
    b.setInsertionPoint(first);
    return {scalings.empty() ? x : wrap(masks, rest), scalings};
  }

  bool isMaximumOf(Operation *op, Value x) {
    auto other = dyn_cast<kg::ReduceOp>(op);
    return isChained(op) && other.getKind() == kg::Reduction::Max && other.getValue() == x &&
           llvm::equal(op->getOperands().drop_front(), sum->getOperands().drop_front());
  }

  /// Scaling keeps the order of floats, so `largest` has the same bits.
  void replaceMaximum(Value x, Value largest) {
    for (Operation *user : llvm::to_vector(x.getUsers()))
      if (isMaximumOf(user, x) && user != largest.getDefiningOp())
        user->getResult(0).replaceAllUsesWith(largest);
    b.setInsertionPoint(sum);
  }

  /// Copies of the ops of `path`, around `value`.
  Value wrap(ArrayRef<OpOperand *> path, Value value) {
    for (OpOperand *use : llvm::reverse(path)) {
      Operation *copy = b.clone(*use->getOwner());
      copy->setOperand(use->getOperandNumber(), value);
      value = copy->getResult(0);
    }
    return value;
  }

  kg::ReduceOp reduce(kg::Reduction kind, Value value) {
    auto copy = cast<kg::ReduceOp>(b.clone(*sum));
    copy.setKind(kind);
    copy.getValueMutable().assign(value);
    return copy;
  }

  kg::ReduceOp sum;
  Axes keys;
  ImplicitLocOpBuilder b;
  FreeAxes &free;
  DenseSet<Operation *> waiting;
  Path inside, outside;
};

/// A deep GEMM costs too much to run twice. It is stored after all if some of its reductions still
/// wait for others.
void unmarkIfRepeated(Operation *scores, kg::NestOp nest) {
  FreeAxes free;
  SmallVector<Operation *> readers;
  bool isDeep = false, waits = false;
  for (kg::ReduceOp reduce : nest.getOps<kg::ReduceOp>())
    if (std::optional<Chain> chain = Chain::of(reduce.getOperation(), free);
        chain && chain->includes(scores)) {
      isDeep |= chain->isDeep();
      waits |= llvm::any_of(sliceOf(reduce.getOperation()), [&](Operation *op) {
        return llvm::is_contained(readers, op) && op != chain->top();
      });
      readers.push_back(reduce);
    }
  if (!isDeep || (!waits && Chain::of(readers, free)))
    return;
  scores->removeAttr(kg::ScoresKey);
  for (Operation *reader : readers)
    reader->removeAttr(kg::ChainedKey);
}

struct OnlineReductions : impl::OnlineReductionsBase<OnlineReductions> {
  void runOnOperation() override {
    getOperation().walk([&](kg::NestOp nest) {
      FreeAxes free;
      auto sums = llvm::filter_to_vector(nest.getOps<kg::ReduceOp>(),
                                         [](kg::ReduceOp op) { return isChained(op); });
      if (sums.empty())
        return;
      for (kg::ReduceOp sum : sums)
        if (sum.getKind() == kg::Reduction::Sum)
          Rewriter(sum, free).run();
      eraseDeadOps(nest);
      // Each sum has made a maximum and a weight of its own.
      IRRewriter rewriter(&getContext());
      DominanceInfo dominance;
      eliminateCommonSubExpressions(rewriter, dominance, nest);
      for (kg::ReduceOp reduce : nest.getOps<kg::ReduceOp>())
        if (isScores(reduce))
          unmarkIfRepeated(reduce, nest);
    });
  }
};

} // namespace
} // namespace kgen
