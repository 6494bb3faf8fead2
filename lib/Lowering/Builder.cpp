#include "kgen/Lowering/Builder.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

#include <numeric>

using namespace mlir;

namespace kgen {

Builder::Builder(Location loc, Block &body)
    : ImplicitLocOpBuilder(loc, body.getTerminator()), entry(body) {}

unsigned Builder::SameOp::getHashValue(const Operation *op) {
  return OperationEquivalence::computeHash(
      const_cast<Operation *>(op), OperationEquivalence::directHashValue,
      OperationEquivalence::ignoreHashValue, OperationEquivalence::IgnoreLocations);
}

bool Builder::SameOp::isEqual(const Operation *a, const Operation *b) {
  if (a == b || llvm::is_contained({a, b}, getEmptyKey()) ||
      llvm::is_contained({a, b}, getTombstoneKey()))
    return a == b;
  return OperationEquivalence::isEquivalentTo(const_cast<Operation *>(a),
                                              const_cast<Operation *>(b),
                                              OperationEquivalence::IgnoreLocations);
}

bool Builder::isInScope(Value value) const {
  for (Block *block = getInsertionBlock(); block; block = block->getParentOp()->getBlock())
    if (block == value.getParentBlock())
      return true;
  return false;
}

Value Builder::intern(Operation *op) {
  SmallVector<OpFoldResult> folded;
  while (succeeded(op->fold(folded)) &&
         (folded.empty() || dyn_cast<Value>(folded[0]) == op->getResult(0)))
    folded.clear();
  if (!folded.empty()) {
    auto value = dyn_cast<Value>(folded[0]);
    auto number = dyn_cast_if_present<TypedAttr>(dyn_cast<Attribute>(folded[0]));
    if (value || number) {
      op->erase();
      return value ? value : constant(number);
    }
  }
  auto [twin, isNew] = seen.insert(op);
  if (isNew)
    return op->getResult(0);
  if (!isInScope((*twin)->getResult(0))) {
    *twin = op;
    return op->getResult(0);
  }
  op->erase();
  return (*twin)->getResult(0);
}

Value Builder::constant(TypedAttr value) {
  Value &known = constants[value];
  if (!known) {
    auto top = OpBuilder::atBlockBegin(&entry);
    known = arith::ConstantOp::create(top, getLoc(), value);
  }
  return known;
}

Value Builder::number(Type type, double value) {
  if (isa<FloatType>(type))
    return constant(getFloatAttr(type, value));
  return constant(getIntegerAttr(type, static_cast<int64_t>(value)));
}

Index Builder::index(Value value) {
  if (std::optional<int64_t> known = getConstantIntValue(value))
    return index(*known);
  return {this, value, 0};
}

Index Builder::bounded(Value value, int64_t limit) {
  if (limit == 1)
    return index(0);
  int64_t &known = largest.try_emplace(value, limit - 1).first->second;
  known = std::min(known, limit - 1);
  return index(value);
}

int64_t Builder::multipleOf(Index index) {
  return std::gcd(index.base ? multiples.of(index.base) : 0, index.offset);
}

std::optional<int64_t> Builder::largestOf(Index index) const {
  if (index.isConstant())
    return index.offset;
  auto found = largest.find(index.base);
  return found == largest.end() ? std::nullopt : std::optional(found->second + index.offset);
}

void Builder::when(Value condition, function_ref<void()> body, function_ref<void()> otherwise) {
  if (std::optional<int64_t> known = getConstantIntValue(condition)) {
    if (function_ref<void()> taken = *known ? body : otherwise)
      taken();
    return;
  }
  auto branch = emit<scf::IfOp>(condition, static_cast<bool>(otherwise));
  InsertionGuard guard(*this);
  setInsertionPoint(branch.thenYield());
  body();
  if (otherwise) {
    setInsertionPoint(branch.elseYield());
    otherwise();
  }
}

Builder::Values Builder::replaceIf(Value condition, ValueRange usual, function_ref<Values()> rare) {
  if (std::optional<int64_t> known = getConstantIntValue(condition))
    return *known ? rare() : Values(usual);
  auto branch = emit<scf::IfOp>(usual.getTypes(), condition, true);
  InsertionGuard guard(*this);
  setInsertionPointToEnd(branch.thenBlock());
  emit<scf::YieldOp>(rare());
  setInsertionPointToEnd(branch.elseBlock());
  emit<scf::YieldOp>(usual);
  // A constant that both sides agree on stays one.
  Values results(branch.getResults());
  for (auto [result, x, y] : llvm::zip(results, usual, branch.thenYield().getResults()))
    result = x == y ? x : result;
  return results;
}

Builder::Values Builder::loop(Index from, Index to, Index step, ValueRange carried,
                              function_ref<Values(Index, ValueRange)> body) {
  Value first = from, limit = to, stride = step;
  auto op = emit<scf::ForOp>(first, limit, stride, carried,
                             [](OpBuilder &, Location, Value, ValueRange) {});
  InsertionGuard guard(*this);
  setInsertionPointToEnd(op.getBody());
  emit<scf::YieldOp>(body(index(op.getInductionVar()), op.getRegionIterArgs()));
  return op.getResults();
}

void Builder::loop(Index from, Index to, Index step, function_ref<void(Index)> body) {
  loop(from, to, step, {}, [&](Index at, ValueRange) {
    body(at);
    return Values();
  });
}

Value Builder::allocateShared(Type element, int64_t count, int64_t alignment) {
  auto start = static_cast<int64_t>(llvm::alignTo(shared, alignment));
  shared = start + count * element.getIntOrFloatBitWidth() / 8;
  mostShared = std::max(mostShared, shared);
  return emit<simt::SharedOp>(getType<simt::PointerType>(element), start);
}

Value Builder::load(Value pointer, Index offset, Value live) {
  return emit<simt::LoadOp>(cast<simt::PointerType>(pointer.getType()).getElementType(), pointer,
                            offset, live);
}

Value Builder::loadInvariant(Value pointer, Index offset, Value live) {
  return intern(load(pointer, offset, live).getDefiningOp());
}

void Builder::store(Value value, Value pointer, Index offset, Value live) {
  if (!matchPattern(live, m_Zero()))
    emit<simt::StoreOp>(value, pointer, offset, live);
}

} // namespace kgen
