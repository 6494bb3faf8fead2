#include "TileOrder.h"

using namespace mlir;

namespace kgen {
namespace {

Index rowsOfTiles(Kernel &kernel, const Layout &layout) {
  return divideCeil(kernel.extent(layout[MDim].axes),
                    layout[MDim].tile() * kernel.schedule[Field::CL]);
}

Index batchCount(Kernel &kernel, Problem &problem, const Layout &layout) {
  Value bound = batchBoundOf(problem);
  return bound ? Evaluator(kernel, problem.free).clampedBound(bound, layout[BatchDim].axes, {})
               : kernel.extent(layout[BatchDim].axes);
}

bool gathersByBatch(Problem &problem) {
  const Gemm &gemm = problem.structure.gemm;
  for (Value operand : {gemm.a, gemm.b[0]})
    for (const Access &load : loadsBehind(operand))
      for (Value subscript : load.subscripts)
        if (!loadsBehind(subscript).empty() && sameSet(problem.free.of(subscript), gemm.batch))
          return !gemm.batch.empty();
  return false;
}

} // namespace

Index tileCount(Kernel &kernel, Problem &problem) {
  Layout layout = layoutOf(problem.nest);
  return rowsOfTiles(kernel, layout) * kernel.blocksAlong(layout[NDim]) *
         batchCount(kernel, problem, layout) * layout[KDim].blocks;
}

Index tileCount(Kernel &kernel, const Layout &layout) {
  return rowsOfTiles(kernel, layout) * kernel.blocksAlong(layout[NDim]) *
         kernel.extent(layout[BatchDim].axes) * layout[KDim].blocks;
}

GemmTile locateTile(Kernel &kernel, Problem &problem, Index number, Index rank) {
  Builder &b = kernel.b;
  Layout layout = layoutOf(problem.nest);
  int64_t cluster = kernel.schedule[Field::CL], splits = layout[KDim].blocks;
  int64_t band = std::max<int64_t>(kernel.schedule[Field::GM] / cluster, 1);
  Index rows = rowsOfTiles(kernel, layout), columns = kernel.blocksAlong(layout[NDim]);

  Index rest = b.index(0), entry = b.index(0);
  if (gathersByBatch(problem)) {
    // The tiles of a batch entry count as its columns, and the entries as rows.
    Index entries = batchCount(kernel, problem, layout), each = rows * columns;
    Index place = takeDigit(number, entries * each);
    Index within = takeDigit(place, each * band), top = place * band;
    entry = top + takeDigit(within, minimum(entries - top, b.index(band)));
    number = number * each + within;
  }
  if (splits > 1 || !layout[BatchDim].axes.empty()) {
    rest = number;
    number = takeDigit(rest, rows * columns);
  }
  Index within = takeDigit(number, columns * band), top = number * band;
  Index row = top + takeDigit(within, minimum(rows - top, b.index(band)));

  GemmTile tile{.layout = layout};
  tile.split = takeDigit(rest, b.index(splits));
  rest = rest + entry;
  Index from = b.index(0), below = kernel.extent(layout[KDim].axes);
  if (tile.isRanged = problem.structure.gemm.isRanged(); tile.isRanged) {
    Evaluator evaluator(kernel, problem.free);
    Point point = {{layout[BatchDim].axes, rest, b.boolean(true)}};
    kg::ReduceOp sum = problem.structure.gemm.sums[0];
    tile.keys.from = from = evaluator.beginningOf(sum, layout[KDim].axes, point);
    tile.keys.below = below = evaluator.limitOf(sum, layout[KDim].axes, point);
  }
  Index steps = divideCeil(below - from, layout[KDim].tile());
  // A split with nothing to do takes one step past the end, where the operands read as zero.
  Index count = divideCeil(steps - minimum(tile.split, steps), splits);
  tile.steps = b.index(b.select(b.isZero(count), b.index(1), count));
  tile.origin = {rest, (row * cluster + rank) * layout[MDim].tile(), within * layout[NDim].tile(),
                 from + tile.split * layout[KDim].tile()};
  return tile;
}

Index gatherOnDies(Kernel &kernel, Index block, Index count) {
  constexpr int64_t Run = 16;
  int64_t dies = kernel.settings.target.dies, round = dies * Run;
  if (dies == 1)
    return block;
  Index moved = block / round * round + block % dies * Run + block / dies % Run;
  return kernel.b.index(kernel.b.select(block < count / round * round, moved, block));
}

Index GemmTile::firstTermOf(Index step) const {
  Index distance = step * (layout[KDim].tile() * layout[KDim].blocks);
  return isChain() ? origin[KDim] - distance : origin[KDim] + distance;
}

Coordinate GemmTile::along(Kernel &kernel, GemmDim dim, Index within) const {
  Index at = origin[dim] + within, extent = kernel.extent(layout[dim].axes);
  int64_t span = layout[dim].tile() * (dim == MDim ? kernel.schedule[Field::CL] : 1);
  return {layout[dim].axes, at,
          kernel.b.multipleOf(extent) % span == 0 ? kernel.b.boolean(true) : at < extent};
}

} // namespace kgen
