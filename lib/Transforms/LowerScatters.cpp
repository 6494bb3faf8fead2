// Turns scatters into gathers.
#include "Scatter.h"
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

NestBuilder Scatter::here() const {
  NestBuilder nest(cast<kg::NestOp>(store->getParentOp()));
  nest.builder.setInsertionPoint(store);
  nest.loc = store.getLoc();
  return nest;
}

NestBuilder Scatter::next() {
  OpBuilder builder(last->getNextNode());
  return NestBuilder(last = kg::NestOp::create(builder, store.getLoc()));
}

Value Scatter::allocate(StringRef suffix, Type element, ArrayRef<kg::SizeAttr> shape) const {
  auto target = store.getTensor().getDefiningOp<kg::AllocOp>();
  OpBuilder builder(target);
  return kg::AllocOp::create(builder, store.getLoc(), kg::TensorType::getDense(element, shape),
                             (target.getName() + "." + suffix).str());
}

Value Scatter::saveTerms(ArrayRef<Value> axes) const {
  Value terms = allocate("terms", storageTypeOf(store.getValue()),
                         llvm::map_to_vector(axes, [](Value axis) { return extentOf(axis); }));
  here().store(store.getValue(), terms, axes);
  return terms;
}

namespace {

/// A subscript that is `(step * axis + rest) // divisor`, where no other depends on `axis`.
struct Window {
  Value axis, numerator;
  int64_t step, divisor;
};

/// The front end leaves arithmetic on constants as it was written.
void foldSubscripts(kg::StoreOp store) {
  SmallVector<Operation *> roots;
  for (Value subscript : store.getSubscripts())
    if (subscript.getParentBlock() == store->getBlock())
      roots.push_back(subscript.getDefiningOp());
  for (Operation *op : sliceOf(roots)) {
    OpBuilder builder(op);
    if (SmallVector<Value> folded; isa<arith::ArithDialect>(op->getDialect()) &&
                                   succeeded(builder.tryFold(op, folded)) && !folded.empty())
      op->replaceAllUsesWith(folded);
  }
}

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

Value isAt(NestBuilder &nest, Value row, Value subscript) {
  unsigned bits = subscript.getType().isInteger(64) || countOf(row) > INT32_MAX ? 64 : 32;
  Value position = nest.toInteger(row, bits);
  return nest.equal(position, nest.toInteger(subscript, bits));
}

void compareAll(Scatter &scatter) {
  NestBuilder nest = scatter.here();
  Value value = scatter.store.getValue();
  SmallVector<Value> subscripts(scatter.store.getSubscripts());
  for (size_t place : scatter.computed) {
    Value row = nest.axis("row", scatter.store.getTensor().getType().getShape()[place]);
    value = nest.onlyIf(isAt(nest, row, std::exchange(subscripts[place], row)), value);
  }
  nest.store(nest.sum(value, scatter.summed), scatter.store.getTensor(), subscripts);
}

/// `windows` has an entry for each computed subscript. Those that are none are compared.
void invert(Scatter &scatter, ArrayRef<std::optional<Window>> windows) {
  // The terms are laid out as the target is, with the axes that stay summed outermost.
  Axes order;
  for (auto [place, subscript] : llvm::enumerate(scatter.store.getSubscripts())) {
    size_t index = llvm::find(scatter.computed, place) - scatter.computed.begin();
    if (const std::optional<Window> &window =
            index < windows.size() ? windows[index] : std::nullopt)
      order.push_back(window->axis);
    else if (llvm::is_contained(scatter.kept, subscript))
      order.push_back(subscript);
  }
  order = unite(subtract(scatter.domain, order), order);
  Value terms = scatter.saveTerms(order);

  NestBuilder nest = scatter.next();
  IRMapping copies;
  Axes summed = scatter.summed;
  for (const std::optional<Window> &window : windows)
    if (window) {
      copies.map(window->axis, nest.index(0));
      summed = subtract(summed, window->axis);
    }
  auto copyOf = [&](Value value) {
    if (value.getParentBlock() == scatter.store->getBlock())
      for (Operation *op : sliceOf(value.getDefiningOp()))
        if (!copies.contains(op->getResult(0)))
          nest.builder.clone(*op, copies);
    return copies.lookupOrDefault(value);
  };
  SmallVector<Value> from = llvm::map_to_vector(order, copyOf), conditions;
  SmallVector<Value> to = llvm::map_to_vector(scatter.store.getSubscripts(), copyOf);
  summed = Axes(llvm::map_range(summed, copyOf));
  for (auto [place, window] : llvm::zip(scatter.computed, windows)) {
    Value row = nest.axis("row", scatter.store.getTensor().getType().getShape()[place]);
    Value subscript = std::exchange(to[place], row);
    if (!window) {
      conditions.push_back(isAt(nest, row, subscript));
      continue;
    }
    unsigned bits = subscript.getType().getIntOrFloatBitWidth();
    auto number = [&](int64_t value) { return nest.make<arith::ConstantIntOp>(value, bits); };
    Value wanted = nest.toInteger(row, bits);
    if (window->divisor > 1) {
      summed.push_back(nest.axis("part", kg::SizeAttr::get(row.getContext(), window->divisor)));
      wanted = nest.make<arith::AddIOp>(nest.make<arith::MulIOp>(wanted, number(window->divisor)),
                                        nest.toInteger(summed.back(), bits));
    }
    Value rest = copyOf(window->numerator);
    Value distance = window->step > 0 ? nest.make<arith::SubIOp>(wanted, rest)
                                      : nest.make<arith::SubIOp>(rest, wanted);
    Value step = number(std::abs(window->step));
    Value position = nest.make<arith::FloorDivSIOp>(distance, step);
    // Between two steps there is no term, and -1 reads 0.
    from[llvm::find(order, window->axis) - order.begin()] = nest.make<arith::SelectOp>(
        nest.equal(nest.make<arith::MulIOp>(position, step), distance), position, number(-1));
  }
  Value value = nest.loadPadded(terms, from);
  for (Value condition : conditions)
    value = nest.onlyIf(condition, value);
  nest.store(nest.sum(value, summed), scatter.store.getTensor(), to);
}

void lower(kg::StoreOp store) {
  // Comparing fewer terms than this takes less time than the sort's launches.
  constexpr double ManyTerms = 0x1p25;
  constexpr int64_t FewRows = 32;
  Scatter scatter(store);
  foldSubscripts(store);
  FreeAxes free;
  SmallVector<std::optional<Window>> windows;
  Axes compared;
  double rows = 1;
  for (size_t place : scatter.computed) {
    if (windows.emplace_back(windowAt(scatter, place, free)))
      continue;
    compared = unite(compared, free.of(store.getSubscripts()[place]));
    rows *= static_cast<double>(
        kg::Symbols(store).valueOf(store.getTensor().getType().getShape()[place]));
  }
  // In sorted order, the grouping of a row's terms depends on the other rows.
  auto module = store->getParentOfType<ModuleOp>();
  bool sorts = !module->hasAttr(kg::BatchInvariantKey) && !module->hasAttr(kg::LiteralPlanKey) &&
               rows > FewRows && countOf(intersect(scatter.summed, compared)) > FewRows &&
               rows * static_cast<double>(countOf(scatter.domain)) >= ManyTerms &&
               isSortable(scatter);
  if (sorts)
    sumInSortedOrder(scatter);
  else if (llvm::any_of(windows, [](const auto &window) { return window.has_value(); }) &&
           !extentOf(store.getContext(), scatter.domain).is(0))
    invert(scatter, windows);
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
