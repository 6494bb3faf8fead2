// Turns scatters into gathers.
#include "Scatter.h"
#include "Statements.h"
#include "kgen/Analysis/Structure.h"
#include "kgen/Analysis/Subscripts.h"
#include "kgen/Transforms/Passes.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_LOWERSCATTERS
#include "kgen/Passes.h.inc"

using gradient::NestBuilder;

Scatter::Scatter(kg::StoreOp store)
    : store(store), last(cast<kg::NestOp>(store->getParentOp())),
      domain(FreeAxes().of(store.getSubscripts())) {
  for (auto [place, subscript] : llvm::enumerate(store.getSubscripts()))
    if (!subscript.getType().isIndex())
      computed.push_back(place);
    else
      kept.push_back(subscript);
  summed = subtract(domain, kept);
}

NestBuilder Scatter::next() {
  OpBuilder builder(last->getNextNode());
  return NestBuilder(last = kg::NestOp::create(builder, store.getLoc()));
}

Value Scatter::allocate(StringRef suffix, Type element, ArrayRef<kg::SizeAttr> shape) const {
  auto target = store.getTensor().getDefiningOp<kg::AllocOp>();
  return temporaryBefore(target, store.getLoc(), element, shape,
                         (target.getName() + "." + suffix).str(),
                         "a scatter needs it to find each element's terms");
}

Value Scatter::save(Value value, ArrayRef<Value> axes) const {
  Value saved = allocate("terms", storageTypeOf(value), shapeOf(axes));
  before(store).store(value, saved, axes);
  return saved;
}

Value isAt(NestBuilder &nest, Value row, Value subscript) {
  unsigned bits = subscript.getType().isInteger(64) || countOf(row) > INT32_MAX ? 64 : 32;
  Value position = nest.toInteger(row, bits);
  return nest.equal(position, nest.toInteger(subscript, bits));
}

namespace {

std::optional<Window> windowAt(const Scatter &scatter, size_t place, FreeAxes &free) {
  SmallVector<Value> others(scatter.store.getSubscripts());
  Value numerator = others[place];
  others.erase(others.begin() + place);
  int64_t divisor = 1;
  if (auto quotient = numerator.getDefiningOp<arith::FloorDivSIOp>()) {
    divisor = getConstantIntValue(quotient.getRhs()).value_or(0);
    numerator = quotient.getLhs();
  }
  kg::SizeAttr extent = scatter.store.getTensor().getType().getShape()[place];
  auto fits = [](int64_t a, int64_t b) { return a > 0 && b <= INT32_MAX / a; };
  if (!fits(divisor, kg::Symbols(scatter.store).valueOf(extent)))
    return std::nullopt;
  // The longest axis leaves the fewest terms to try.
  std::optional<Window> best;
  for (Value axis : subtract(free.of(numerator), free.of(others)))
    if (int64_t step = stepAlong(numerator, axis, free).value_or(0);
        fits(std::abs(step), countOf(axis)) && (!best || countOf(axis) > countOf(best->axis)))
      best = {axis, numerator, step, divisor};
  return best;
}

void compareAll(Scatter &scatter) {
  NestBuilder nest = before(scatter.store);
  Value value = scatter.store.getValue();
  SmallVector<Value> subscripts(scatter.store.getSubscripts());
  for (size_t place : scatter.computed) {
    Value row = nest.axis("row", scatter.store.getTensor().getType().getShape()[place]);
    value = nest.onlyIf(isAt(nest, row, std::exchange(subscripts[place], row)), value);
  }
  nest.store(nest.sum(value, scatter.summed), scatter.store.getTensor(), subscripts);
}

void lower(kg::StoreOp store) {
  // Below this much work, the sort's launches take longer. A record takes about as long as trying
  // 128 terms, which matters less if many terms share it.
  constexpr double MuchWork = 0x1p25, TriesPerRecord = 128, TriesPerSharedRecord = 32;
  Scatter scatter(store);
  foldOperandsOf(store);
  FreeAxes free;
  SmallVector<std::optional<Window>> windows;
  auto count = [](ArrayRef<Value> axes) { return static_cast<double>(countOf(axes)); };
  double elements = count(scatter.kept), parts = 1;
  Axes tried = scatter.summed, payload = scatter.kept;
  for (size_t place : scatter.computed) {
    elements *= static_cast<double>(
        kg::Symbols(store).valueOf(store.getTensor().getType().getShape()[place]));
    payload = subtract(payload, free.of(store.getSubscripts()[place]));
    if (const std::optional<Window> &window =
            windows.emplace_back(windowAt(scatter, place, free))) {
      tried = subtract(tried, window->axis);
      parts *= static_cast<double>(window->divisor);
    }
  }
  double work = elements * count(tried) * parts;
  // In sorted order, the grouping of a row's terms depends on the other rows.
  auto module = store->getParentOfType<ModuleOp>();
  bool sorts = !module->hasAttr(kg::BatchInvariantKey) && !module->hasAttr(kg::LiteralPlanKey) &&
               (outerProductOf(scatter)
                    ? countOf(scatter.summed) > 1
                    : work >= MuchWork &&
                          work > std::max(elements, count(scatter.domain)) *
                                     (payload.empty() ? TriesPerRecord : TriesPerSharedRecord)) &&
               isSortable(scatter);
  if (sorts)
    sumInSortedOrder(scatter);
  else if (llvm::any_of(windows, [](const auto &window) { return window.has_value(); }) &&
           !extentOf(store.getContext(), scatter.domain).is(0))
    invertWindows(scatter, windows);
  else
    compareAll(scatter);
  store.erase();
}

struct LowerScatters : impl::LowerScattersBase<LowerScatters> {
  void runOnOperation() override {
    SmallVector<kg::StoreOp> scatters;
    getOperation().walk([&](kg::StoreOp store) {
      if (store.getSums())
        scatters.push_back(store);
    });
    for (kg::StoreOp store : scatters)
      lower(store);
  }
};

} // namespace
} // namespace kgen
