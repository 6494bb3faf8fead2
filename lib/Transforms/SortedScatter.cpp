// Sums a scatter's terms in the order of the elements that they go to.
#include "Scatter.h"
#include "Sort.h"
#include "kgen/Analysis/Range.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Analysis/Subscripts.h"

using namespace mlir;

namespace kgen {
namespace {

using gradient::NestBuilder;

/// A chunk is 2^5 neighbours in sorted order. Chunks form chunks in turn, until few are left.
constexpr int64_t ChunkBits = 5, FewChunks = 256;

kg::SizeAttr productOf(ArrayRef<kg::SizeAttr> shape) {
  kg::SizeAttr product = shape.front();
  for (kg::SizeAttr extent : shape.drop_front())
    product = product * extent;
  return product;
}

/// Whether `value` counts the thresholds that `axis` has reached, and so never falls along it.
bool isRisingCount(Value value, Value axis) {
  Operation *op = value.getDefiningOp();
  if (auto load = dyn_cast_if_present<kg::LoadOp>(op)) {
    auto stores = llvm::filter_to_vector(load.getTensor().getUsers(),
                                         [](Operation *user) { return !isa<kg::LoadOp>(user); });
    auto store = stores.size() == 1 ? dyn_cast<kg::StoreOp>(stores[0]) : nullptr;
    return store && load.getTensor().getDefiningOp<kg::AllocOp>() &&
           load.getTensor().getType().getElementBytes() >= 4 &&
           llvm::equal(load.getSubscripts(), ArrayRef(axis)) &&
           store.getSubscripts()[0].getDefiningOp<kg::AxisOp>() &&
           isRisingCount(store.getValue(), store.getSubscripts()[0]);
  }
  auto sum = dyn_cast_if_present<kg::ReduceOp>(op);
  if (isa_and_present<arith::ExtUIOp, arith::ExtSIOp>(op) ||
      (sum && sum.getKind() == kg::Reduction::Sum && sum.getBounds().empty()))
    return isRisingCount(op->getOperand(0), axis);
  auto test = dyn_cast_if_present<arith::CmpIOp>(op);
  using enum arith::CmpIPredicate;
  if (!test || !llvm::is_contained({sge, sgt, sle, slt}, test.getPredicate()))
    return false;
  unsigned side = llvm::is_contained({sle, slt}, test.getPredicate());
  FreeAxes free;
  return intervalOf(op->getOperand(side)) && stepAlong(op->getOperand(side), axis, free) > 0 &&
         !llvm::is_contained(free.of(op->getOperand(1 - side)), axis);
}

/// Whether `condition` holds up to some place along `axis`, and not after it.
bool endsOnce(Value condition, Value axis) {
  auto test = condition.getDefiningOp<arith::CmpIOp>();
  return test && test.getPredicate() == arith::CmpIPredicate::slt &&
         isRisingCount(test.getLhs(), axis) && FreeAxes().of(test.getRhs()).empty();
}

class Sorter {
public:
  explicit Sorter(const Scatter &scatter) : scatter(scatter), store(scatter.store), symbols(store) {
    FreeAxes free;
    for (size_t place : scatter.computed)
      listed = unite(listed, free.of(store.getSubscripts()[place]));
    listed = unite(listed, scatter.summed);
    payload = subtract(scatter.kept, listed);
    for (auto [place, subscript] : llvm::enumerate(store.getSubscripts()))
      if (!llvm::is_contained(payload, subscript)) {
        keyPlaces.push_back(place);
        keyShape.push_back(store.getTensor().getType().getShape()[place]);
      }
    length = productOf(shapeOf(listed));
  }

  bool fits() const {
    return countOf(listed) < Sort::Nowhere && symbols.valueOf(productOf(keyShape)) < Sort::Nowhere;
  }

  void run() {
    term = store.getValue();
    Operation *product = outerProductOf(scatter);
    if (!product && !isCheap(term)) {
      Axes axes = unite(listed, payload);
      Value saved = scatter.save(term, axes);
      term = before(store).load(saved, axes);
    }
    SmallVector<Value> guards;
    for (Value value = term; product && value.getDefiningOp() != product;
         value = value.getDefiningOp()->getOperand(1))
      guards.push_back(value.getDefiningOp()->getOperand(0));
    auto allocate = [&](StringRef name, Type element, ArrayRef<kg::SizeAttr> shape) {
      return scatter.allocate(name, element, shape);
    };
    NestBuilder nest = before(store);
    order.emplace(elementOf(nest, guards), listed, allocate);
    bool isInOrder = product && listed.size() == 1 && keyPlaces.size() == 1 &&
                     isRisingCount(store.getSubscripts()[keyPlaces[0]], listed[0]) &&
                     llvm::all_of(guards, [&](Value guard) { return endsOnce(guard, listed[0]); });
    if (!isInOrder)
      order->run([&] { return scatter.next(); }, allocate);
    Value ends = findEnds();
    if (product)
      return multiplyRanges(ends, product, isInOrder);
    do
      sumChunks();
    while (symbols.valueOf(lengthAt(chunks.size())) > FewChunks);
    sumRanges(ends);
    // The store is about to go, and the load of saved terms was only there to be copied.
    if (term != store.getValue())
      term.getDefiningOp()->erase();
  }

private:
  kg::SizeAttr powerOfTwo(int64_t bits) const {
    return kg::SizeAttr::get(length.getContext(), int64_t{1} << bits);
  }

  SmallVector<Value> keyOf(ValueRange subscripts) const {
    return llvm::map_to_vector(keyPlaces, [&](size_t place) { return subscripts[place]; });
  }

  /// The number of a term's element. It goes nowhere unless all its `guards` hold.
  Number elementOf(NestBuilder &nest, ArrayRef<Value> guards) {
    SmallVector<Value> subscripts = keyOf(store.getSubscripts());
    Number key = flatten(nest, subscripts, keyShape), nowhere = key.constant(Sort::Nowhere);
    for (auto [subscript, extent] : llvm::zip(subscripts, keyShape)) {
      Number at = numberOf(nest, subscript);
      for (Value inside :
           {at.constant(-1) < at, at < numberOf(nest, nest.make<kg::ExtentOp>(extent))})
        key.value = nest.make<arith::SelectOp>(inside, key.value, nowhere.value);
    }
    for (Value guard : guards)
      key.value = nest.make<arith::SelectOp>(guard, key.value, nowhere.value);
    return key;
  }

  /// For each element, where its records end.
  Value findEnds() {
    NestBuilder nest = scatter.next();
    Type narrow = nest.builder.getI32Type();
    Value ends = scatter.allocate("ends", narrow, productOf(keyShape)), key = nest.axesOf(ends)[0];
    Number end = order->countUpTo(numberOf(nest, key));
    nest.store(nest.make<kg::RoundOp>(end.value, narrow), ends, key);
    return ends;
  }

  /// Level 0 has the terms in sorted order, and each later one the sums of the last one's chunks.
  kg::SizeAttr lengthAt(size_t level) const {
    return level == 0 ? length : cast<kg::TensorType>(chunks[level - 1].getType()).getShape()[0];
  }

  Value elementAt(size_t level, Number place, ArrayRef<Value> others) const {
    NestBuilder &nest = *place.nest;
    if (level > 0)
      return nest.loadPadded(chunks[level - 1], unite(place.value, others));
    IRMapping copies;
    copies.map(payload, others);
    return sortedAt(term, place, copies);
  }

  /// `value` for the record at `place`. `copies` maps the payload's axes.
  Value sortedAt(Value value, Number place, IRMapping &copies) const {
    order->mapTo(place, listed, copies);
    return copyAt(*place.nest, value, copies);
  }

  /// Sums outer products as GEMMs, one for each element's range of records.
  void multiplyRanges(Value ends, Operation *product, bool isInOrder) {
    SmallVector<std::pair<Value, Axes>> factors;
    // Loads of the factors that cost too much to compute again. They are only there to be copied.
    SmallVector<Value> saved;
    for (Value factor : product->getOperands()) {
      Axes own = intersect(payload, FreeAxes().of(factor));
      if (llvm::any_of(sliceOf(factor.getDefiningOp()), llvm::IsaPred<kg::ReduceOp>)) {
        Axes axes = unite(intersect(listed, FreeAxes().of(factor)), own);
        saved.push_back(factor = before(store).load(scatter.save(factor, axes), axes));
      }
      if (isInOrder) {
        factors.emplace_back(factor, own);
        continue;
      }
      SmallVector<kg::SizeAttr> shape = shapeOf(own);
      shape.insert(shape.begin(), length);
      Value sorted = scatter.allocate("factors", storageTypeOf(factor), shape);
      NestBuilder nest = scatter.next();
      SmallVector<Value> axes = nest.axesOf(sorted);
      IRMapping copies;
      copies.map(own, ArrayRef(axes).drop_front());
      nest.store(sortedAt(factor, numberOf(nest, axes[0]), copies), sorted, axes);
      factors.emplace_back(sorted, own);
    }
    NestBuilder nest = scatter.next();
    SmallVector<Value> axes = nest.axesOf(store.getTensor()), keys = keyOf(axes);
    Value place = nest.axis("place", length);
    IRMapping copies;
    copies.map(payload, subtract(axes, keys));
    copies.map(listed[0], place);
    auto operands = llvm::map_to_vector(factors, [&](const std::pair<Value, Axes> &factor) {
      auto own = llvm::map_to_vector(factor.second, [&](Value v) { return copies.lookup(v); });
      return isInOrder ? copyInto(nest, factor.first, copies)
                       : nest.load(factor.first, unite(place, own));
    });
    Number key = flatten(nest, keys, keyShape);
    nest.store(sumOver(place, nest.multiply(operands[0], operands[1]), key.in(ends),
                       (key + -1).in(ends).value),
               store.getTensor(), axes);
    for (Value load : saved)
      load.getDefiningOp()->erase();
  }

  /// Whether computing a term again moves no more bytes than reading a stored one would.
  bool isCheap(Value value) const {
    FreeAxes free;
    return value.getDefiningOp() &&
           llvm::none_of(sliceOf(value.getDefiningOp()), llvm::IsaPred<kg::ReduceOp>) &&
           llvm::count_if(loadsBehind(value), [&](const Access &load) {
             return subtract(unite(listed, payload), free.of(load.subscripts)).empty();
           }) <= 2;
  }

  static Value sumOver(Value axis, Value element, Number bound, ValueRange start = {}) {
    return bound.nest->make<kg::ReduceOp>(kg::Reduction::Sum, element, ValueRange(axis),
                                          ValueRange(bound.value), start);
  }

  /// Adds a level. Only the chunks whose terms all go to one element are summed.
  void sumChunks() {
    size_t level = chunks.size();
    SmallVector<kg::SizeAttr> shape = shapeOf(payload);
    shape.insert(shape.begin(), quotientOf(store, lengthAt(level), 1 << ChunkBits));
    symbols = kg::Symbols(store);
    Value sums = scatter.allocate("chunks", store.getValue().getType(), shape);
    NestBuilder nest = scatter.next();
    SmallVector<Value> axes = nest.axesOf(sums);
    Value member = nest.axis("member", powerOfTwo(ChunkBits));
    Number chunk = numberOf(nest, axes[0]);
    int64_t bits = ChunkBits * static_cast<int64_t>(level + 1);
    Value isUniform =
        nest.equal(order->rankAt(chunk << bits), order->rankAt(((chunk + 1) << bits) + -1));
    Value element = elementAt(level, (chunk << ChunkBits) + numberOf(nest, member),
                              ArrayRef(axes).drop_front());
    nest.store(sumOver(member, element, chunk.constant(1 << ChunkBits).onlyIf(isUniform)), sums,
               axes);
    chunks.push_back(sums);
  }

  /// A range at one level is a range of the next, and less than one chunk on either side.
  void sumRanges(Value ends) {
    NestBuilder nest = scatter.next();
    SmallVector<Value> axes = nest.axesOf(store.getTensor()), keys = keyOf(axes);
    Axes others = subtract(axes, keys);
    Number key = flatten(nest, keys, keyShape), begin = (key + -1).in(ends), end = key.in(ends);
    Value total;
    for (size_t level = 0; level <= chunks.size(); ++level) {
      Number first = (begin + ((1 << ChunkBits) - 1)) >> ChunkBits;
      Number last = level < chunks.size() ? (end >> ChunkBits).with<arith::MaxSIOp>(first) : first;
      Number skipped = (last - first) << ChunkBits;
      Value loose = nest.axis("loose", lengthAt(level));
      Number place = numberOf(nest, loose);
      place = place + skipped.onlyIf((first << ChunkBits) < place + 1);
      Number stop = end - skipped;
      // This changes no value, but tells the scheduler that the range is short.
      if (level < chunks.size())
        stop = stop.with<arith::MinSIOp>(begin + (2 << ChunkBits));
      Value sum = sumOver(loose, elementAt(level, place, others), stop, begin.value);
      total = !total                  ? sum
              : sum.getType().isF32() ? nest.add(sum, total)
                                      : nest.make<arith::AddIOp>(sum, total);
      begin = first, end = last;
    }
    nest.store(total, store.getTensor(), axes);
  }

  Scatter scatter;
  kg::StoreOp store;
  kg::Symbols symbols;
  /// The axes along which there are records, and those along which one record has many terms.
  Axes listed, payload;
  /// The subscripts that make up an element's number, and their extents.
  SmallVector<size_t> keyPlaces;
  SmallVector<kg::SizeAttr> keyShape;
  kg::SizeAttr length;
  Value term;
  std::optional<Sort> order;
  SmallVector<Value> chunks;
};

} // namespace

Operation *outerProductOf(const Scatter &scatter) {
  constexpr int64_t LeastSide = 16;
  FreeAxes free;
  Axes listed = scatter.summed;
  for (size_t place : scatter.computed) {
    Value subscript = scatter.store.getSubscripts()[place];
    if (loadsBehind(subscript).empty())
      return nullptr;
    listed = unite(listed, free.of(subscript));
  }
  Value value = scatter.store.getValue();
  for (arith::SelectOp guard; (guard = value.getDefiningOp<arith::SelectOp>()) &&
                              foldedValueOf(guard.getFalseValue()) == 0 &&
                              subtract(free.of(guard.getCondition()), listed).empty();)
    value = guard.getTrueValue();
  auto product = value.getDefiningOp<arith::MulFOp>();
  if (!product)
    return nullptr;
  ArrayRef<Value> a = free.of(product.getLhs()), b = free.of(product.getRhs());
  return Gemm::fits(a, b, listed) && countOf(subtract(a, unite(b, listed))) >= LeastSide &&
                 countOf(subtract(b, unite(a, listed))) >= LeastSide
             ? product.getOperation()
             : nullptr;
}

bool isSortable(const Scatter &scatter) { return Sorter(scatter).fits(); }
void sumInSortedOrder(const Scatter &scatter) { Sorter(scatter).run(); }

} // namespace kgen
