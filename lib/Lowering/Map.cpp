// Distributes map nests, and plain ones.
#include "kgen/Lowering/Evaluator.h"

#include <numeric>

using namespace mlir;

namespace kgen {
namespace {

/// The points of thread `id` of the grid.
SmallVector<Point> pointsOf(Kernel &kernel, const Layout &layout, Index id) {
  Builder &b = kernel.b;
  SmallVector<Index> starts(layout.size());
  for (auto [dim, start] : llvm::reverse(llvm::zip(layout, starts)))
    start = takeDigit(id, b.index(dim.threads)) * dim.vector;
  // The outermost dimension with more than one tile takes what is left of the number.
  const Dim *outermost = llvm::find_if(layout, [&](const Dim &dim) {
    Index tiles = kernel.blocksAlong(dim);
    return !tiles.isConstant() || tiles.offset != 1;
  });
  for (auto [dim, start] : llvm::reverse(llvm::zip(layout, starts)))
    start = start + (&dim == outermost ? id : takeDigit(id, kernel.blocksAlong(dim))) * dim.tile();

  SmallVector<Point> points(1);
  for (auto [dim, start] : llvm::zip(layout, starts)) {
    Index extent = kernel.extent(dim.axes);
    // A thread that has a tile at all has its first position, unless threads share the tile.
    int64_t certain = b.multipleOf(extent) % dim.tile() == 0 ? dim.tile()
                      : dim.threads == 1 ? std::gcd(b.multipleOf(extent), dim.tile())
                                         : 0;
    SmallVector<Point> more;
    for (const Point &point : points)
      for (int64_t u = 0; u < dim.unroll; ++u)
        for (int64_t v = 0; v < dim.vector; ++v) {
          int64_t step = u * dim.threads * dim.vector + v;
          more.push_back(extend(point, {dim.axes, start + step,
                                        step < certain ? b.boolean(true) : start + step < extent}));
        }
    points = std::move(more);
  }
  return points;
}

void storeAt(Kernel &kernel, Problem &problem, ArrayRef<Operation *> stores,
             ArrayRef<Point> points) {
  Evaluator evaluator(kernel, problem.free);
  evaluator.evaluate(evaluator.loadsOf(operandsOf(stores), true), points);
  kernel.waitForPredecessor([&] { evaluator.prefetchToL2(operandsOf(stores), points); });
  evaluator.store(stores, points, kernel.b.boolean(true));
}

} // namespace

Section lowerMap(Kernel &kernel, Problem &problem) {
  // A merge holds many partials in registers. Unless told that one block per multiprocessor will
  // do, ptxas spills them to keep the occupancy high.
  if (!problem.nest.getOps<kg::MergeOp>().empty())
    kernel.lowered->setAttr(simt::MinBlocksKey, kernel.b.getI64IntegerAttr(1));
  Layout layout = layoutOf(problem.nest);
  Index count = kernel.b.index(1);
  for (const Dim &dim : layout)
    count = count * kernel.blocksAlong(dim) * dim.threads;
  return {divideCeil(count, kernel.threads), [&kernel, &problem, layout, count](Index block) {
            Index id = block * kernel.threads + kernel.thread;
            kernel.b.when(id < count, [&] {
              storeAt(kernel, problem, problem.structure.stores, pointsOf(kernel, layout, id));
            });
          }};
}

Section lowerPlain(Kernel &kernel, Problem &problem) {
  Layout layout = layoutOf(problem.nest);
  Index count = kernel.b.index(0);
  for (const Dim &dim : layout)
    count = count + kernel.extent(dim.axes);
  return {divideCeil(count, kernel.threads), [&kernel, &problem, layout](Index block) {
            Index id = block * kernel.threads + kernel.thread;
            for (const Dim &dim : layout) {
              auto stores = llvm::filter_to_vector(problem.structure.stores, [&](Operation *store) {
                return sameSet(problem.free.domainOf(store), dim.axes);
              });
              kernel.b.when(id < kernel.extent(dim.axes), [&] {
                storeAt(kernel, problem, stores, Point{{dim.axes, id, kernel.b.boolean(true)}});
              });
              id = id - kernel.extent(dim.axes);
            }
          }};
}

} // namespace kgen
