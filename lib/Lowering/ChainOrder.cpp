// Which rows of a chain a block computes, and which keys it visits.
#include "TileOrder.h"

using namespace mlir;

namespace kgen {
namespace {

tile::KeysOp keysOf(Problem &problem) { return *problem.nest.getOps<tile::KeysOp>().begin(); }

bool variesWithRow(Value value, Problem &problem, const Layout &layout) {
  return !intersect(problem.free.of(value), layout[MDim].axes).empty();
}

/// The lowest or the highest that a bound is in the tile's rows, within the keys. The lanes of each
/// warp share the work.
Index extremeOf(Kernel &kernel, Problem &problem, const GemmTile &tile, Value bound,
                bool isLowest) {
  Builder &b = kernel.b;
  Evaluator evaluator(kernel, problem.free);
  Index extent = kernel.extent(tile.layout[KDim].axes);
  Point batch = {tile.along(kernel, BatchDim, b.index(0))};
  if (!variesWithRow(bound, problem, tile.layout))
    return evaluator.clampedBound(bound, tile.layout[KDim].axes, batch);

  auto join = [&](Value x, Value y) {
    return isLowest ? b.pure<arith::MinSIOp>(x, y) : b.pure<arith::MaxSIOp>(x, y);
  };
  int64_t height = tile.layout[MDim].tile(), lanes = std::min(kernel.lanes, height);
  Value none = isLowest ? extent : b.index(0), found = none;
  for (int64_t first = 0; first < height; first += lanes) {
    Coordinate row = tile.along(kernel, MDim, kernel.thread % lanes + first);
    Index own = evaluator.clampedBound(bound, tile.layout[KDim].axes, extend(batch, row));
    found = join(found, b.select(row.live, own, none));
  }
  for (int64_t mask = 1; mask < lanes; mask *= 2)
    found = join(found, b.emit<simt::ShuffleXorOp>(found, mask));
  // The shuffle tells the compiler that the whole warp agrees.
  return b.index(b.emit<simt::ShuffleOp>(found, b.index(0)));
}

} // namespace

Work workOfTiles(Problem &problem) {
  Layout layout = layoutOf(problem.nest);
  tile::KeysOp keys = keysOf(problem);
  bool starts = variesWithRow(keys.getFrom(), problem, layout),
       ends = variesWithRow(keys.getBelow(), problem, layout);
  return starts != ends ? Work::Sloped : starts ? Work::Irregular : Work::Equal;
}

GemmTile locateChainTile(Kernel &kernel, Problem &problem, Index number) {
  Builder &b = kernel.b;
  GemmTile tile{.layout = layoutOf(problem.nest)};
  const Layout &layout = tile.layout;
  int64_t band = kernel.schedule[Field::GM], splits = layout[KDim].blocks,
          depth = layout[KDim].tile();
  Index rows = kernel.blocksAlong(layout[MDim]), zero = b.index(0);
  Index within = takeDigit(number, rows * band), entry = number * band;
  if (band > 1)
    entry = entry + takeDigit(within, minimum(kernel.extent(layout[BatchDim].axes) * splits - entry,
                                              b.index(band)));
  tile::KeysOp op = keysOf(problem);
  if (variesWithRow(op.getBelow(), problem, layout))
    within = rows - (within + 1);
  tile.split = takeDigit(entry, b.index(splits));
  tile.origin = {entry, within * layout[MDim].tile(), zero, zero, zero};

  GemmTile::Keys &keys = tile.keys;
  keys.from = extremeOf(kernel, problem, tile, op.getFrom(), true);
  keys.below = extremeOf(kernel, problem, tile, op.getBelow(), false);
  keys.wholeFrom = extremeOf(kernel, problem, tile, op.getWholeFrom(), false);
  keys.wholeBelow = extremeOf(kernel, problem, tile, op.getWholeBelow(), true);
  Index extent = kernel.extent(layout[KDim].axes);
  keys.mayPassEnd =
      !extent.isConstant() || extent.offset % depth != 0 || extent.offset == 0 || splits > 1;
  keys.areAllWhole = !keys.mayPassEnd && op.getHolds().empty() && op.getFails().empty() &&
                     !problem.structure.chain.isBounded();
  keys.hasStart = problem.structure.chain.start() != nullptr;

  Index end = divideCeil(keys.below, depth), steps = end - minimum(keys.from / depth, end);
  Index count = divideCeil(steps - minimum(tile.split, steps), splits);
  // A tile with nothing to do takes one step, in which all is masked.
  Value isIdle = b.isZero(count);
  tile.steps = b.index(b.select(isIdle, b.index(1), count));
  tile.origin[KDim] = b.index(b.select(isIdle, splits > 1 ? divideCeil(extent, depth) : zero,
                                       end - (tile.split + 1))) *
                      depth;
  return tile;
}

} // namespace kgen
