#include "kgen/Analysis/Chain.h"

#include "kgen/Analysis/Structure.h"

using namespace mlir;

namespace kgen {
namespace {

using Link = Chain::Link;

constexpr size_t MostFirsts = 2;

/// The ops that `value` is made of, down to and with its major reductions.
SmallVector<Operation *> partsOf(Value value) {
  llvm::SetVector<Operation *> found;
  if (Operation *root = value.getDefiningOp())
    found.insert(root);
  for (size_t i = 0; i < found.size(); ++i)
    for (Value operand : isMajor(found[i]) ? ValueRange() : found[i]->getOperands())
      if (Operation *source = operand.getDefiningOp())
        found.insert(source);
  return found.takeVector();
}

bool varies(Value value, ArrayRef<Value> axes, FreeAxes &free) {
  return !intersect(free.of(value), axes).empty();
}

/// `op` as a GEMM with one operand that varies along all the keys, and one along none.
std::optional<Link> asFirst(Operation *op, ArrayRef<Value> keys, FreeAxes &free) {
  auto sum = dyn_cast<kg::ReduceOp>(op);
  auto product = sum ? sum.getValue().getDefiningOp<arith::MulFOp>() : arith::MulFOp();
  if (!product || !isMajor(op) || isChained(op) || sum.getKind() != kg::Reduction::Sum ||
      !sum.getBounds().empty() || !subtract(keys, free.of(sum.getResult())).empty())
    return std::nullopt;
  Link link{product.getLhs(), product.getRhs(), sum, Axes(sum.getAxes())};
  if (varies(link.a, keys, free))
    std::swap(link.a, link.b);
  if (varies(link.a, keys, free) || !varies(link.a, link.own, free) ||
      !varies(link.b, link.own, free))
    return std::nullopt;
  return link;
}

/// The GEMMs behind `value` that differ at each of its points.
SmallVector<Link, 2> firstsOf(Value value, ArrayRef<Value> keys, FreeAxes &free) {
  SmallVector<Link, 2> firsts;
  for (Operation *op : partsOf(value))
    if (std::optional<Link> link = asFirst(op, keys, free);
        link && sameSet(free.of(link->sum.getResult()), free.of(value)))
      firsts.push_back(*link);
  return firsts;
}

bool hasSameRange(kg::ReduceOp a, kg::ReduceOp b) {
  return sameSet(Axes(a.getAxes()), Axes(b.getAxes())) &&
         llvm::all_of(a.getAxes(), [&](Value axis) {
           return startAlong(a, axis) == startAlong(b, axis) &&
                  endAlong(a, axis) == endAlong(b, axis);
         });
}

/// Whether `value` is `weight` times something that does not depend on it.
bool isProportional(Value value, kg::WeightOp weight) {
  Operation *op = value.getDefiningOp();
  if (op == weight)
    return true;
  if (!op)
    return false;
  auto uses = llvm::filter_to_vector(llvm::make_pointer_range(op->getOpOperands()), [&](auto *use) {
    return llvm::is_contained(partsOf(use->get()), weight);
  });
  return uses.size() == 1 && passesScale(*uses[0]) && isProportional(uses[0]->get(), weight);
}

bool fitsOneTile(const Link &link) {
  kg::SizeAttr width = extentOf(link.a.getContext(), link.own);
  return width.isStatic() && width.getFactor() >= 1 && width.getFactor() <= Chain::Widest;
}

/// Works out the chain's dimensions from its links.
Refusal arrange(Chain &chain, FreeAxes &free) {
  if (chain.firsts.size() > MostFirsts || chain.seconds.size() > chain.firsts.size())
    return "it is one of more GEMMs than a chain can hold";
  chain.m = chain.rows;
  chain.n = chain.d = {};
  for (const Link &link : llvm::concat<Link>(chain.seconds, chain.firsts)) {
    if (!chain.isDeep() && !fitsOneTile(link))
      return "a chain of GEMMs needs head sizes that are not dynamic, and at most 256";
    chain.m = subtract(chain.m, free.of(link.b));
    Axes &dimension = chain.n.empty() || sameSet(chain.n, link.own) ? chain.n : chain.d;
    if (!dimension.empty() && !sameSet(dimension, link.own))
      return "a chain of GEMMs can have only two head axes";
    dimension = link.own;
  }
  for (const Link &link : llvm::concat<Link>(chain.seconds, chain.firsts))
    if (Type type = chain.elementType(); !(type.isF16() || type.isBF16()) ||
                                         storageTypeOf(link.a) != type ||
                                         storageTypeOf(link.b) != type)
      return "a chain of GEMMs needs all its operands in f16, or all in bf16. Cast them, as in "
             "sum(j: T(p[i, j]) * v[j, e])";
  if (const Link &link = chain.firsts[0];
      chain.isDeep() && (chain.k.size() > 1 || !extentOf(chain.k[0]).isStatic() ||
                         !sameSet(subtract(free.of(link.b), free.of(link.a)), chain.k)))
    return "a GEMM's epilogue can reduce only all its columns, along one axis that is not dynamic";
  if (chain.seconds.size() == 2 && (sameSet(chain.seconds[0].own, chain.seconds[1].own) ||
                                    countOf(chain.n) + countOf(chain.d) > Chain::Widest))
    return "the accumulators of its chain would not fit in registers";
  return {};
}

/// Finds the second GEMM in `reduce`, if it is one. Returns the value that is made of the scores.
Value splitTerm(kg::ReduceOp reduce, Chain &chain, FreeAxes &free) {
  auto product = reduce.getValue().getDefiningOp<arith::MulFOp>();
  if (!product || reduce.getKind() != kg::Reduction::Sum)
    return reduce.getValue();
  SmallVector<Link, 2> ways;
  for (unsigned side : {0, 1}) {
    Value a = product->getOperand(side), b = product->getOperand(1 - side);
    if (Axes own = subtract(free.of(b), free.of(a));
        !own.empty() && varies(b, chain.k, free) && !firstsOf(a, chain.k, free).empty())
      ways.push_back({a, b, reduce, own});
  }
  // If both operands are GEMMs, one that is deep or only rounded is more likely a projection.
  auto rank = [&](const Link &way) {
    return std::pair(llvm::all_of(firstsOf(way.a, chain.k, free), fitsOneTile),
                     partsOf(way.a).size());
  };
  if (!ways.empty())
    chain.seconds = {
        *llvm::max_element(ways, [&](const Link &x, const Link &y) { return rank(x) < rank(y); })};
  return ways.empty() ? reduce.getValue() : chain.seconds[0].a;
}

Refusal complete(Chain &chain, kg::ReduceOp reduce, Value made, FreeAxes &free) {
  using enum kg::Reduction;
  if (!reduce.getValue().getType().isF32() || llvm::is_contained({Mean, Var}, reduce.getKind()))
    return "a chain of GEMMs can reduce only floats, and not by mean or var";
  if (!reduce.getBounds().empty() && chain.k.size() > 1)
    return "a chain of GEMMs can have bounds only if it sums over one axis";
  chain.rows = subtract(free.of(made), chain.k);
  if (chain.seconds.empty())
    chain.ofRows = {reduce};
  if (!subtract(unite(free.of(reduce.getBounds()), free.of(reduce.getStarts())), chain.rows)
           .empty())
    return "the bounds of a chain of GEMMs must not vary along other axes than its scores";
  for (Operation *op : partsOf(made)) {
    if (isa<kg::ReduceOp>(op) && !isMajor(op) &&
        !firstsOf(op->getOperand(0), chain.k, free).empty())
      return "a short reduction combines its results before they are reduced";
    auto weight = dyn_cast<kg::WeightOp>(op);
    auto top = weight ? weight.getTop().getDefiningOp<kg::ReduceOp>() : kg::ReduceOp();
    if (!isChained(top))
      continue;
    if (chain.weight || reduce.getKind() != Sum || top.getKind() != Max ||
        top.getValue() != weight.getValue() || !hasSameRange(top, reduce) ||
        !sameSet(free.of(top.getResult()), chain.rows) || !isProportional(made, weight))
      return "its sum is not proportional to one weight";
    chain.weight = weight;
    chain.ofRows.insert(chain.ofRows.begin(), top);
  }
  Refusal refusal = arrange(chain, free);
  if (refusal.empty() && !chain.seconds.empty() && !made.getDefiningOp<kg::RoundOp>())
    return "it only picks the elements that another GEMM reads";
  return refusal;
}

} // namespace

bool passesScale(OpOperand &use) {
  Operation *op = use.getOwner();
  unsigned place = use.getOperandNumber();
  if (isa<arith::SelectOp>(op))
    return place > 0 && matchPattern(op->getOperand(3 - place), m_AnyZeroFloat());
  return isa<kg::RoundOp, arith::MulFOp>(op) || (isa<arith::DivFOp>(op) && place == 0);
}

std::optional<Chain> Chain::match(Operation *op, FreeAxes &free, Refusal *why) {
  auto reduce = dyn_cast<kg::ReduceOp>(op);
  if (!reduce || !isMajor(op))
    return std::nullopt;
  Chain chain;
  chain.k = Axes(reduce.getAxes());
  Value made = splitTerm(reduce, chain, free);
  chain.firsts = firstsOf(made, chain.k, free);
  if (chain.firsts.empty())
    return std::nullopt;
  Refusal refusal = complete(chain, reduce, made, free);
  if (why)
    *why = refusal;
  return refusal.empty() ? std::optional(std::move(chain)) : std::nullopt;
}

std::optional<Chain> Chain::of(ArrayRef<Operation *> ops, FreeAxes &free) {
  SmallVector<Chain, 2> parts;
  for (Operation *op : llvm::make_filter_range(ops, isChained)) {
    std::optional<Chain> one = match(op, free);
    if (!one)
      return std::nullopt;
    parts.push_back(std::move(*one));
  }
  if (parts.empty())
    return std::nullopt;
  // Two with scores of their own may be joined only by a third that has both.
  llvm::stable_sort(parts, [](auto &a, auto &b) { return a.firsts.size() > b.firsts.size(); });
  for (const Chain &part : llvm::drop_begin(parts))
    if (!parts[0].absorb(part, free))
      return std::nullopt;
  return std::move(parts[0]);
}

bool Chain::absorb(const Chain &other, FreeAxes &free) {
  if (!sameSet(rows, other.rows) || !hasSameRange(reductions()[0], other.reductions()[0]) ||
      (weight && other.weight && weight != other.weight) ||
      llvm::none_of(other.firsts, [&](Link link) { return includes(link.sum.getOperation()); }))
    return false;
  Chain both = *this;
  both.weight = weight ? weight : other.weight;
  for (auto [from, to] : {std::pair{&other.firsts, &both.firsts}, {&other.seconds, &both.seconds}})
    for (Link link : *from)
      if (!includes(link.sum.getOperation()))
        to->push_back(link);
  for (kg::ReduceOp reduce : other.ofRows)
    if (!includes(reduce.getOperation()))
      both.ofRows.push_back(reduce);
  std::ranges::stable_partition(both.ofRows, [&](kg::ReduceOp op) { return op == both.top(); });
  if (!arrange(both, free).empty())
    return false;
  *this = std::move(both);
  return true;
}

SmallVector<kg::ReduceOp> Chain::reductions() const {
  SmallVector<kg::ReduceOp> all = ofRows;
  for (const Link &link : seconds)
    all.push_back(link.sum);
  return all;
}

SmallVector<Operation *> Chain::sliceAfterScores() const {
  return sliceOf(llvm::to_vector_of<Operation *>(reductions()),
                 [](Value value) { return isScores(value.getDefiningOp()); });
}

bool Chain::includes(ArrayRef<Operation *> ops) const {
  return llvm::all_of(ops, [&](Operation *op) {
    return llvm::is_contained(reductions(), op) ||
           llvm::any_of(firsts, [&](const Link &link) { return link.sum == op; });
  });
}

bool Chain::canStore(ArrayRef<Value> domain) const {
  return sameSet(domain, rows) || llvm::any_of(seconds, [&](const Link &link) {
           return sameSet(domain, unite(rows, link.own));
         });
}

bool Chain::isWeighted(kg::ReduceOp sum) const {
  return weight && llvm::is_contained(partsOf(sum.getValue()), weight);
}

kg::ReduceOp Chain::top() const {
  return weight ? kg::WeightOp(weight).getTop().getDefiningOp<kg::ReduceOp>() : kg::ReduceOp();
}

bool Chain::isDeep() const {
  return firsts.size() == 1 && seconds.empty() && !fitsOneTile(firsts[0]);
}

Type Chain::elementType() const { return storageTypeOf(firsts.front().a); }

} // namespace kgen
