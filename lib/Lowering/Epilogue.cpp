#include "Epilogue.h"

#include "Pool.h"
#include "kgen/Lowering/Scalars.h"

using namespace mlir;

namespace kgen {
namespace {

using enum TileLayout::Source;
using enum TileLayout::Dimension;

constexpr int64_t ChunkRows = 16;

int64_t widthOf(Value map) {
  return cast<kg::TensorMapType>(map.getType()).getSides().front().getLength();
}

} // namespace

Epilogue::Epilogue(Kernel &kernel, Problem &problem, const GemmTile &tile, tile::StoreOp op,
                   Value registers, Index warp)
    : kernel(kernel), b(kernel.b), tile(tile), free(problem.free), evaluator(kernel, problem.free),
      layout(tile::layoutOf(op.getAccumulator())), warp(warp), lane(kernel.thread % kernel.lanes),
      corner(layout.positionOf(Warp, warp)), own(layout.positionOf(Lane, lane)),
      direct(problem.structure.stores) {
  if (tile.isChain()) {
    ArrayRef<Value> domain = free.of(op.getSums().front());
    llvm::erase_if(direct,
                   [&](Operation *store) { return !sameSet(free.domainOf(store), domain); });
    across = subtract(tile.layout[NDim].axes, domain).empty() ? NDim : DDim;
  }
  loads = evaluator.loadsOf(operandsOf(direct));
  llvm::erase_if(direct, [&](Operation *store) {
    bool isPooled = store->getOperand(0).getDefiningOp<kg::PoolOp>() != nullptr;
    pooled.append(isPooled, store);
    return isPooled;
  });
  int64_t columns = tile.layout[across].tile(), width = op.getPrefetch() ? 32 : columns;
  for (auto [map, buffer] : llvm::zip(tile::storeMapsOf(problem.nest), op.getBuffers())) {
    width = staged.empty() ? widthOf(map) : std::max(width, widthOf(map));
    auto isMember = [&](Operation *store) { return llvm::is_contained(store->getOperands(), map); };
    staged.push_back(
        {map, buffer,
         SmallVector<Access, 2>(accessesOf(llvm::filter_to_vector(direct, isMember)))});
    llvm::stable_sort(staged.back().stores, [](const Access &x, const Access &y) {
      return x.constantOffset() < y.constantOffset();
    });
    llvm::erase_if(direct, isMember);
  }

  widens = op.getPrefetch() && !direct.empty() && columns % 32 == 0 && width % 32 == 0 &&
           llvm::all_of(direct, [&](Operation *store) {
             std::optional<Access> access = Access::of(store);
             return isa<kg::StoreOp>(store) && isa<FloatType>(access->type().getElementType()) &&
                    access->type().getElementBytes() == 2 &&
                    vectorWidth(*access, tile.layout[NDim].axes) == 8 &&
                    llvm::all_of(access->subscripts, [&](Value subscript) {
                      return subscript.getType().isIndex() ||
                             intersect(free.of(subscript), tile.layout[NDim].axes).empty();
                    });
           });

  std::map<Shift, Chunk> byCorner;
  for (int64_t reg = 0; reg < layout.sizeOf(Register); ++reg) {
    auto [row, column] = shiftOf(reg);
    if (column < columns)
      byCorner[{row / ChunkRows, column / width}].push_back(reg);
    if (row != 0 || column % columns != 0)
      continue;
    Value sum = op.getSums()[column / columns];
    evaluator.provide(
        sum, [this, registers, type = sum.getType(), reg](const Point &point) -> Value {
          return b.emit<simt::GetOp>(
              type, registers, positions.at({point[MDim].at.offset, point[NDim].at.offset}) + reg);
        });
  }
  llvm::append_range(chunks, llvm::make_second_range(byCorner));
}

Point Epilogue::pointOf(int64_t reg) {
  Point point = {
      tile.along(kernel, BatchDim, b.index(0)),
      tile.along(kernel, MDim, corner[Rows] + own[Rows] + shiftOf(reg)[Rows]),
      tile.along(kernel, across, corner[Columns] + own[Columns] + shiftOf(reg)[Columns])};
  positions[{point[MDim].at.offset, point[NDim].at.offset}] = reg;
  return point;
}

void Epilogue::startLoads(const Chunk &chunk) {
  for (int64_t reg : chunk)
    evaluator.evaluate(loads, pointOf(reg));
}

int64_t Epilogue::registersToLoad(const Chunk &chunk) {
  int64_t bytes = 0;
  for (Value load : loads) {
    Access access = *Access::of(load);
    Axes moving = access.isIrregular() ? Axes(free.of(load)) : access.memoryOrder();
    bool rows = !intersect(moving, tile.layout[MDim].axes).empty(),
         columns = !intersect(moving, tile.layout[across].axes).empty();
    DenseSet<std::pair<int64_t, int64_t>> distinct;
    for (int64_t reg : chunk)
      distinct.insert({rows ? shiftOf(reg)[Rows] : 0, columns ? shiftOf(reg)[Columns] : 0});
    bool packed = vectorWidth(access, tile.layout[across].axes) > 1;
    bytes += static_cast<int64_t>(distinct.size()) * (packed ? access.type().getElementBytes() : 4);
  }
  return bytes / 4;
}

void Epilogue::prefetch(int64_t accumulators) {
  constexpr int64_t Room = 200;
  // Loads for one chunk are then in flight while the one before is stored.
  looksAhead = accumulators + 2 * registersToLoad(chunks[0]) <= Room;
  if (looksAhead)
    startLoads(chunks[0]);
}

void Epilogue::run() {
  for (auto [index, chunk] : llvm::enumerate(chunks)) {
    startLoads(chunks[std::min(index + looksAhead, chunks.size() - 1)]);
    for (const Staged &box : staged)
      for (ArrayRef<int64_t> rest = chunk; !rest.empty();) {
        int64_t end = shiftOf(rest[0])[Columns] + widthOf(box.map);
        ArrayRef<int64_t> part =
            rest.take_while([&](int64_t reg) { return shiftOf(reg)[Columns] < end; });
        storeBox(box, part);
        rest = rest.drop_front(part.size());
      }
    if (widens)
      storeWidely(chunk);
    else
      storeDirectly(chunk);
    for (int64_t reg : chunk)
      storePools(reg);
  }
}

// Where the tile is small, further warps have repeated the first ones' work.
Value Epilogue::mayStore() {
  return kernel.schedule.kind == Kind::Wgmma ? b.boolean(true) : warp < layout.sizeOf(Warp);
}

void Epilogue::storePools(int64_t reg) {
  for (Operation *store : pooled) {
    auto op = store->getOperand(0).getDefiningOp<kg::PoolOp>();
    Pool pool(b, op, layout, lane);
    if (!pool.startsIn(reg))
      continue;
    Value result = pool.reduce(llvm::map_to_vector(pool.registersFrom(reg), [&](int64_t each) {
      return evaluator.at(op.getValue(), pointOf(each));
    }));
    evaluator.provide(op, [result](const Point &) { return result; });
    evaluator.store(store, pointOf(reg), b.both(mayStore(), pool.isFirstLane()));
  }
}

void Epilogue::storeDirectly(const Chunk &chunk) {
  Value allowed = mayStore();
  SmallVector<Point> points = llvm::map_to_vector(chunk, [&](int64_t reg) { return pointOf(reg); });
  if (direct.empty() || isa<kg::StoreOp>(direct.front()))
    return evaluator.store(direct, points, allowed);
  for (Operation *op : direct)
    for (const Point &point : points) {
      auto partial = cast<kg::PartialOp>(op);
      Evaluator::Place place = evaluator.locatePartial(partial.getFields()[0],
                                                       partial.getSubscripts(), point, tile.split);
      b.store(evaluator.at(partial.getValue(), point), place.pointer, place.offset,
              b.both(allowed, b.both(point[MDim].live, point[NDim].live)));
    }
}

// Four lanes have two columns each of every eight. They trade those for all of one eight each,
// since a store takes as long for a part of a sector as for the whole.
void Epilogue::storeWidely(const Chunk &chunk) {
  std::map<Shift, std::array<int64_t, 8>> runs;
  for (int64_t reg : chunk) {
    auto [row, column] = shiftOf(reg);
    runs[{row, column / 32 * 32}][column % 32 / 8 * 2 + column % 2] = reg;
  }
  SmallVector<std::pair<Value, Evaluator::Place>> writes;
  for (const auto &[first, registers] : runs)
    for (Operation *each : direct) {
      auto store = cast<kg::StoreOp>(each);
      Type element = store.getTensor().getType().getElementType();
      SmallVector<Value> elements, pairs;
      for (int64_t reg : registers)
        elements.push_back(narrow(b, evaluator.at(store.getValue(), pointOf(reg)), element));
      for (size_t i = 0; i < 8; i += 2)
        pairs.push_back(
            b.pure<simt::PackOp>(VectorType::get(2, element), ArrayRef(elements).slice(i, 2)));
      for (int64_t mask : {1, 2})
        for (int64_t low : {int64_t{0}, 3 - mask}) {
          Value isLow = b.isZero(lane / mask % 2), &x = pairs[low], &y = pairs[low + mask];
          Value other = b.emit<simt::ShuffleXorOp>(b.select(isLow, y, x), mask);
          x = b.select(isLow, x, other), y = b.select(isLow, other, y);
        }
      for (int64_t i = 0; i < 8; ++i)
        elements[i] = b.pure<simt::ExtractOp>(element, pairs[i / 2], i % 2);
      Point point = pointOf(registers[0]);
      point[NDim] = tile.along(kernel, NDim, corner[Columns] + lane % 4 * 8 + first[Columns]);
      Evaluator::Place place = evaluator.locate(store.getTensor(), store.getSubscripts(), point);
      place.live = b.both(b.both(point[MDim].live, point[NDim].live), place.found);
      writes.emplace_back(b.pure<simt::PackOp>(VectorType::get(8, element), elements), place);
    }
  for (auto &[vector, place] : writes)
    b.store(vector, place.pointer, place.offset, place.live);
}

// Each warp alternates between two stages of its own, so it waits for no other warp.
void Epilogue::storeBox(const Staged &box, ArrayRef<int64_t> registers) {
  SharedTile through(b, box.buffer);
  int64_t members = std::ssize(box.stores);
  Index stage = warp * 2 + boxesStored % 2;
  Shift first = shiftOf(registers.front());

  SmallVector<std::pair<Value, SharedTile::Address>> writes;
  for (int64_t reg : registers)
    for (int64_t member = 0; member < members; ++member) {
      Shift fixed = {shiftOf(reg)[Rows] - first[Rows],
                     (shiftOf(reg)[Columns] - first[Columns]) * members + member};
      writes.emplace_back(narrow(b,
                                 evaluator.at(box.stores[member].op->getOperand(0), pointOf(reg)),
                                 through.element),
                          through.at(stage, {own[Rows], own[Columns] * members}, fixed));
    }

  // A tile's first box cannot know which stage the tile before used last.
  b.when(b.isZero(lane), [&] { b.emit<simt::TmaWaitOp>(boxesStored == 0 ? 0 : 1); });
  b.emit<simt::WarpBarrierOp>();
  for (auto &[value, address] : writes)
    b.store(value, address.base, address.offset, b.boolean(true));
  b.emit<simt::AsyncFenceOp>();
  b.emit<simt::WarpBarrierOp>();
  b.when(b.isZero(lane), [&] {
    std::array<Index, 5> origin = tile.origin;
    origin[MDim] = origin[MDim] + corner[Rows] + first[Rows];
    origin[NDim] = origin[NDim] + corner[Columns] + first[Columns];
    b.emit<simt::TmaStoreOp>(sharedAt(through.byteOf(stage, {b.index(0), b.index(0)}, {})),
                             kernel.argument(box.map),
                             coordinatesOf(kernel, box.map, origin, members));
    b.emit<simt::TmaCommitOp>();
  });
  ++boxesStored;
}

} // namespace kgen
