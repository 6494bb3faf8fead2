#include "kgen/Lowering/Gemm.h"

#include "kgen/Lowering/Scalars.h"

using namespace mlir;

namespace kgen {
namespace {

Index rowsOfTiles(Kernel &kernel, const Layout &layout) {
  return divideCeil(kernel.extent(layout[MDim].axes),
                    layout[MDim].tile() * kernel.schedule[Field::CL]);
}

} // namespace

Index tileCount(Kernel &kernel, const Layout &layout) {
  return rowsOfTiles(kernel, layout) * kernel.blocksAlong(layout[NDim]) *
         kernel.extent(layout[BatchDim].axes) * layout[KDim].blocks;
}

GemmTile locateTile(Kernel &kernel, const Layout &layout, Index number, Index rank) {
  Builder &b = kernel.b;
  int64_t cluster = kernel.schedule[Field::CL], splits = layout[KDim].blocks;
  int64_t band = std::max<int64_t>(kernel.schedule[Field::GM] / cluster, 1);
  Index rows = rowsOfTiles(kernel, layout), columns = kernel.blocksAlong(layout[NDim]);

  Index rest = b.index(0);
  if (splits > 1 || !layout[BatchDim].axes.empty()) {
    rest = number;
    number = takeDigit(rest, rows * columns);
  }
  Index within = takeDigit(number, columns * band), top = number * band;
  Index row = top + takeDigit(within, minimum(rows - top, b.index(band)));

  GemmTile tile;
  tile.split = takeDigit(rest, b.index(splits));
  Index steps = divideCeil(kernel.extent(layout[KDim].axes), layout[KDim].tile());
  // A split with nothing to do takes one step past the end, where the operands read as zero.
  Index count = divideCeil(steps - minimum(tile.split, steps), splits);
  tile.steps = b.index(b.select(b.isZero(count), b.index(1), count));
  tile.origin = {rest, (row * cluster + rank) * layout[MDim].tile(), within * layout[NDim].tile(),
                 tile.split * layout[KDim].tile()};
  return tile;
}

Index placeOf(ArrayRef<Digit> digits, Index lane, int64_t reg) {
  Index place = lane.builder->index(0);
  for (Digit digit : digits)
    place = place + (digit.ofLane ? lane : lane.builder->index(reg)) / digit.divisor %
                        digit.extent * digit.stride;
  return place;
}

Epilogue::Epilogue(Kernel &kernel, Problem &problem, const Layout &layout, const GemmTile &tile,
                   Value accumulators, int64_t stride)
    : kernel(kernel), layout(layout), tile(tile), free(problem.free),
      evaluator(kernel, problem.free),
      loads(evaluator.loadsOf(operandsOf(problem.structure.stores))) {
  for (auto [index, sum] : llvm::enumerate(problem.structure.gemm.sums))
    evaluator.provide(
        sum,
        [this, accumulators, type = sum.getType(),
         shift = static_cast<int64_t>(index) * stride](const Point &point) -> Value {
          int64_t position = positions.at({point[MDim].at.offset, point[NDim].at.offset});
          return this->kernel.b.emit<simt::GetOp>(type, accumulators, position + shift);
        });
}

Point Epilogue::pointOf(const Element &element) {
  Index m = tile.origin[MDim] + element.row, n = tile.origin[NDim] + element.column;
  positions[{m.offset, n.offset}] = element.position;
  auto along = [&](GemmDim dim, Index at) {
    Index extent = kernel.extent(layout[dim].axes);
    int64_t span = layout[dim].tile() * (dim == MDim ? kernel.schedule[Field::CL] : 1);
    return Coordinate{layout[dim].axes, at,
                      kernel.b.multipleOf(extent) % span == 0 ? kernel.b.boolean(true)
                                                              : at < extent};
  };
  return {along(BatchDim, tile.origin[BatchDim]), along(MDim, m), along(NDim, n)};
}

void Epilogue::prefetch(ArrayRef<Element> elements) {
  for (const Element &element : elements)
    evaluator.evaluate(loads, pointOf(element));
}

int64_t Epilogue::prefetchRegisters(ArrayRef<Element> elements) {
  int64_t bytes = 0;
  for (Value load : loads) {
    Access access = *Access::of(load);
    Axes moving = access.isIrregular() ? Axes(free.of(load)) : access.memoryOrder();
    bool rows = !intersect(moving, layout[MDim].axes).empty(),
         columns = !intersect(moving, layout[NDim].axes).empty();
    DenseSet<std::pair<int64_t, int64_t>> distinct;
    for (const Element &element : elements)
      distinct.insert({rows ? element.row.offset : 0, columns ? element.column.offset : 0});
    bool packed = vectorWidth(access, layout[NDim].axes) > 1;
    bytes += static_cast<int64_t>(distinct.size()) * (packed ? access.type().getElementBytes() : 4);
  }
  return bytes / 4;
}

Value Epilogue::valueOf(Operation *store, const Element &element) {
  return narrow(kernel.b, evaluator.at(store->getOperand(0), pointOf(element)),
                Access::of(store)->type().getElementType());
}

void Epilogue::store(ArrayRef<Operation *> stores, ArrayRef<Element> elements, Value allowed) {
  Builder &b = kernel.b;
  SmallVector<Point> points =
      llvm::map_to_vector(elements, [&](const Element &e) { return pointOf(e); });
  if (stores.empty() || isa<kg::StoreOp>(stores.front()))
    return evaluator.store(stores, points, allowed);
  for (Operation *op : stores)
    for (const Point &point : points) {
      auto partial = cast<kg::PartialOp>(op);
      Evaluator::Place place = evaluator.locatePartial(partial.getFields()[0],
                                                       partial.getSubscripts(), point, tile.split);
      b.store(evaluator.at(partial.getValue(), point), place.pointer, place.offset,
              b.both(allowed, b.both(point[MDim].live, point[NDim].live)));
    }
}

} // namespace kgen
