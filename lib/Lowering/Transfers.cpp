#include "Transfers.h"

#include "kgen/Lowering/Scalars.h"
#include "kgen/Schedule/Box.h"

#include <limits>
#include <numeric>

using namespace mlir;

namespace kgen {
namespace {

using enum TileLayout::Source;
using enum TileLayout::Dimension;

GemmDim rowsOf(tile::Side side) { return dimOf(tile::rolesOf(side)[Rows]); }
GemmDim columnsOf(tile::Side side) { return dimOf(tile::rolesOf(side)[Columns]); }

/// `at < end`, with the constant alone on one side. All of a thread's masks then need one register.
Value isBefore(Index at, Index end) {
  Builder &b = *at.builder;
  Index base = at + -at.offset;
  int64_t unit = std::max<int64_t>(std::gcd(b.multipleOf(base), b.multipleOf(end)), 1);
  return b.pure<arith::CmpIOp>(arith::CmpIPredicate::sgt, Value(end - base),
                               Value(b.index(at.offset - at.offset % unit)));
}

} // namespace

// Keys outside every row's range read as 0, since they may hold anything.
Coordinate Transfers::inChain(GemmDim dim, Index within, Index step) {
  Coordinate coordinate = tile.along(kernel, dim, within);
  coordinate.mayBeEmpty = true;
  if (dim != KDim)
    return coordinate;
  coordinate.at = tile.firstTermOf(step) + within;
  Index end = b.index(b.select(step < tile.steps, tile.keys.below, b.index(0)));
  coordinate.live = coordinate.at < end;
  if (tile.keys.hasStart)
    coordinate.live = b.both(coordinate.live, tile.keys.from < coordinate.at + 1);
  return coordinate;
}

Point Transfers::pointOf(tile::Side side, const TileLayout &spread, int64_t reg, Index step,
                         bool isWhole) {
  Place own = spread.positionOf(Thread, thread());
  Shift fixed = spread.positionOf(Register, reg);
  if (tile.isChain()) {
    Point point = {tile.along(kernel, BatchDim, b.index(0)),
                   inChain(rowsOf(side), own[Rows] + fixed[Rows], step),
                   inChain(columnsOf(side), own[Columns] + fixed[Columns], step)};
    point[1].live = b.both(point[1].live, takesPart(spread));
    return point;
  }
  Coordinate row = tile.along(kernel, rowsOf(side), own[Rows] + fixed[Rows]);
  bool isRagged = !matchPattern(row.live, m_One());
  if (kernel.settings.target.hasPredicatedLoads) {
    row.live =
        b.both(isRagged ? isBefore(row.at, kernel.extent(row.axes)) : row.live, takesPart(spread));
  } else if (isRagged) {
    // The sums of rows past the end are never stored, so those may repeat the first rows.
    Index extent = kernel.extent(row.axes);
    int64_t rest = fixed[Rows] % std::gcd(b.multipleOf(extent), spread.runAlong(Rows));
    Index first = row.at + -rest;
    row = {row.axes, b.index(b.select(first < extent, first, b.index(0))) + rest, b.boolean(true)};
  }

  const Dim &along = tile.layout[KDim];
  Index first = tile.firstTermOf(step), term = first + own[Columns] + fixed[Columns],
        end = tile.isRanged ? tile.keys.below : kernel.extent(along.axes);
  Value live = isWhole ? b.boolean(true)
               : tile.isRanged
                   ? term < end
                   : isBefore(b.multipleOf(end) % along.tile() == 0 ? first : term, end);
  return {tile.along(kernel, BatchDim, b.index(0)), row, {along.axes, term, live, true}};
}

void Transfers::findEntry(tile::TmaOp op) {
  for (Value load : evaluator.loadsOf(op.getValue().getDefiningOp<kg::LoadOp>().getSubscripts()))
    if (subtract(free.of(load), tile.layout[BatchDim].axes).empty())
      evaluator.at(load, {tile.along(kernel, BatchDim, b.index(0))});
}

void Transfers::findRows(tile::CopyOp op) {
  const TileLayout &spread = op.getLayout().getValue();
  int64_t run = spread.runAlong(Columns);
  for (int64_t reg = 0; reg < spread.sizeOf(Register); reg += run)
    for (Value subscript : op.getValue().getDefiningOp<kg::LoadOp>().getSubscripts())
      if (!subscript.getType().isIndex())
        evaluator.at(subscript, pointOf(op.getSide(), spread, reg, b.index(0), true));
}

void Transfers::copy(tile::CopyOp op, Index step, Index stage) {
  const TileLayout &spread = op.getLayout().getValue();
  SharedTile to(b, op.getBuffer());
  auto load = op.getValue().getDefiningOp<kg::LoadOp>();
  int64_t run = 16 / to.bytes, runs = spread.sizeOf(Register) / run;
  auto firstOf = [&](uint64_t piece) {
    return static_cast<int64_t>(piece * runs / op.getPieces()) * run;
  };
  auto negate = [&](Value condition) { return b.pure<arith::XOrIOp>(condition, b.boolean(true)); };
  // A float that is gathered from out of range is NaN, and cp.async can fill only with zeros.
  bool readsNan =
      isa<FloatType>(to.element) && !load.getPadded() && Access::of(op.getValue())->isIrregular();
  SmallVector<std::pair<SharedTile::Address, Value>> strays;
  Value anyStray = b.boolean(false);
  for (int64_t reg = firstOf(op.getPiece()); reg < firstOf(op.getPiece() + 1); reg += run) {
    Point point = pointOf(op.getSide(), spread, reg, step, false);
    Evaluator::Place from = evaluator.locate(load.getTensor(), load.getSubscripts(), point);
    SharedTile::Address address =
        to.at(stage, spread.positionOf(Thread, thread()),
              spread.positionOf(Register, reg) + Shift{static_cast<int64_t>(op.getRow()), 0});
    Value place = address, copies = takesPart(spread);
    // In two moves, so that the constant becomes the instruction's immediate offset.
    Value source = b.advance(b.advance(from.pointer, from.offset + -from.offset.offset),
                             b.index(from.offset.offset));
    if (readsNan) {
      Value isStray =
          b.both(b.both(copies, b.both(point[1].live, point[2].live)), negate(from.found));
      strays.emplace_back(address, isStray);
      anyStray = b.pure<arith::OrIOp>(anyStray, isStray);
      copies = b.both(copies, negate(isStray));
    }
    b.when(copies, [&] { b.emit<simt::CopyAsyncOp>(place, source, from.live); });
  }
  b.when(anyStray, [&] {
    Value nan =
        narrow(b, b.number(b.getF32Type(), std::numeric_limits<double>::quiet_NaN()), to.element);
    for (auto [address, isStray] : strays)
      for (int64_t element = 0; element < run; ++element)
        b.store(nan, address.base, address.offset + element, isStray);
  });
}

SmallVector<Value> Transfers::fetch(tile::FetchOp op, Index step) {
  const TileLayout &spread = tile::layoutOf(op.getResult());
  std::optional<Access> load = Access::of(op.getValue());
  SmallVector<Value> elements;
  for (int64_t reg = 0; reg < spread.sizeOf(Register); ++reg) {
    Point point = pointOf(op.getSide(), spread, reg, step, op.getWhole());
    Value value = evaluator.at(op.getValue(), point);
    // Past the end of the sum, a plain load is zero already.
    if (!load || load->isIrregular())
      value = b.select(b.both(point.back().live, tile.isChain() ? point[1].live : b.boolean(true)),
                       value, b.number(value.getType(), 0));
    elements.push_back(narrow(b, value, op.getType().getElementType()));
  }
  return elements;
}

void Transfers::put(tile::PutOp op, Index step, ArrayRef<Value> elements) {
  const TileLayout &spread = tile::layoutOf(op.getTile());
  SharedTile to(b, op.getBuffer());
  Place own = spread.positionOf(Thread, kernel.thread);
  for (int64_t reg = 0; reg < std::ssize(elements); ++reg) {
    auto [base, offset] = to.at(
        step, own, spread.positionOf(Register, reg) + Shift{static_cast<int64_t>(op.getRow()), 0});
    b.store(elements[reg], base, offset, takesPart(spread));
  }
}

SmallVector<Value> Transfers::boxCoordinatesOf(kg::LoadOp load, GemmDim rows,
                                               const std::array<Index, 5> &origin) {
  SmallVector<Value> at = coordinatesOf(kernel, load.getMap(), origin);
  ArrayRef<kg::SideAttr> sides = load.getMap().getType().getSides();
  Point first = {tile.along(kernel, BatchDim, b.index(0)),
                 {tile.layout[rows].axes, origin[rows], b.boolean(true)}};
  for (auto [subscript, extent] :
       llvm::zip(load.getSubscripts(), load.getTensor().getType().getShape())) {
    if (subscript.getType().isIndex())
      continue;
    // Any position that is out of range will do, but it must fit 32 bits.
    Value position = narrow(b, evaluator.at(subscript, first), b.getI64Type());
    Value end = b.pure<arith::IndexCastOp>(b.getI64Type(), kernel.size(extent));
    if (!intersect(free.of(subscript), tile.layout[rows].axes).empty()) {
      position = b.pure<arith::MaxSIOp>(
          b.pure<arith::MinSIOp>(position, end),
          b.number(b.getI64Type(), -static_cast<double>(tile.layout[rows].tile())));
      const auto *side =
          llvm::find_if(sides, [&](kg::SideAttr each) { return each.getRole() == roleOf(rows); });
      at[side - sides.begin()] = b.pure<arith::IndexCastOp>(b.getIndexType(), position);
      continue;
    }
    Value isInside = b.pure<arith::CmpIOp>(arith::CmpIPredicate::ult, position, end);
    at.push_back(b.pure<arith::IndexCastOp>(b.getIndexType(), b.select(isInside, position, end)));
  }
  return at;
}

SmallVector<Value> Transfers::windowCoordinatesOf(kg::LoadOp load, std::array<Index, 5> origin) {
  ArrayRef<kg::SideAttr> sides = load.getMap().getType().getSides();
  GemmDim columns = dimOf(sides[0].getRole()), rows = dimOf(sides[1].getRole());
  // Past the last tap there would be real data, so such a box starts past the channels instead.
  Value isInside = origin[columns] < kernel.extent(tile.layout[columns].axes);
  origin[columns] = b.index(b.select(isInside, origin[columns], b.index(0)));
  SmallVector<Value> at = coordinatesOf(kernel, load.getMap(), origin);
  at[0] = b.select(isInside, at[0], kernel.size(sides[0].getExtent()));
  Point first = {{tile.layout[rows].axes, b.index(0), b.boolean(true)},
                 {tile.layout[columns].axes, origin[columns], b.boolean(true)}};
  for (auto [index, side] : llvm::enumerate(sides))
    if (side.isWindow()) {
      at[index] = b.index(at[index]) * side.getStep() + side.getLower();
      Value position = evaluator.at(load.getSubscripts()[side.getPlace()], first);
      if (!position.getType().isIndex())
        position = b.pure<arith::IndexCastOp>(b.getIndexType(), position);
      at.push_back(b.index(position) + -side.getLower());
    }
  return at;
}

void Transfers::startTma(tile::TmaOp op, Index step, Index stage, Value barrier) {
  SharedTile to(b, op.getBuffer());
  Value map = op.getValue().getDefiningOp<kg::LoadOp>().getMap();
  std::array<GemmDim, 2> dims = {rowsOf(op.getSide()), columnsOf(op.getSide())};
  auto lengthAlong = [&](size_t dimension) {
    return cast<kg::TensorMapType>(map.getType()).lengthAlong(roleOf(dims[dimension]));
  };
  // Boxes lie side by side along the contiguous dimension. The blocks of a cluster each take a
  // piece of the other one, and multicast it.
  size_t inner = to.contiguous, outer = 1 - inner;
  int64_t pieces = tile.layout[dims[outer]].tile() / lengthAlong(outer);
  Place own = {b.index(0), b.index(0)};
  own[outer] = b.index(b.pure<simt::BlockIdOp>()) % pieces * lengthAlong(outer);
  for (Shift fixed = {}; fixed[inner] < tile.layout[dims[inner]].tile();
       fixed[inner] += lengthAlong(inner)) {
    std::array<Index, 5> origin = tile.origin;
    Index first = origin[KDim] = tile.firstTermOf(step);
    if (int64_t depth = tile.layout[KDim].tile(); tile.isRanged)
      origin[KDim] = minimum(tile.keys.below - first, b.index(depth)) - b.index(depth);
    for (size_t dimension : {Rows, Columns})
      origin[dims[dimension]] = origin[dims[dimension]] + own[dimension] + fixed[dimension];
    Value start =
        sharedAt(to.byteOf(stage, own, fixed + Shift{static_cast<int64_t>(op.getRow()), 0}));
    Index ranks = b.index((1 << pieces) - 1);
    if (cast<kg::TensorMapType>(map.getType()).isIm2col()) {
      SmallVector<Value> at =
          windowCoordinatesOf(op.getValue().getDefiningOp<kg::LoadOp>(), origin);
      if (pieces == 1)
        b.emit<simt::TmaIm2colOp>(start, kernel.argument(map), barrier, at);
      else
        b.emit<simt::TmaIm2colMulticastOp>(start, kernel.argument(map), barrier, ranks, at);
      continue;
    }
    SmallVector<Value> at =
        boxCoordinatesOf(op.getValue().getDefiningOp<kg::LoadOp>(), dims[outer], origin);
    at.append(tile.isRanged, first);
    if (pieces == 1)
      b.emit<simt::TmaLoadOp>(start, kernel.argument(map), barrier, at);
    else
      b.emit<simt::TmaMulticastOp>(start, kernel.argument(map), barrier, ranks, at);
  }
}

void Transfers::clear(tile::ClearOp op, Index step, Index stage) {
  SharedTile buffer(b, op.getBuffer());
  tile::SharedType type = op.getBuffer().getType();
  int64_t run = 16 / buffer.bytes, width = buffer.layout.digits.front().radix,
          count = type.getColumns();
  Index first = tile.firstTermOf(step), zero = b.index(0);
  auto isHidden = [&](Index from, Index to) {
    return b.pure<arith::OrIOp>(from < tile.keys.from, tile.keys.below < to);
  };
  b.when(isHidden(first, first + count), [&] {
    SharedTile::Address start = buffer.at(stage, {zero, zero}, {});
    b.loop(kernel.thread % kernel.lanes, b.index(type.getRows() * count / run),
           b.index(kernel.lanes), [&](Index piece) {
             Index key = first + piece / (width / run) % count;
             Value hidden = isHidden(key, key + 1);
             for (int64_t i = 0; i < run; ++i)
               b.store(narrow(b, b.number(b.getF32Type(), 0), buffer.element), start.base,
                       start.offset + piece * run + i, hidden);
           });
    b.emit<simt::AsyncFenceOp>();
    b.emit<simt::WarpBarrierOp>();
  });
}

Index Transfers::bytesOf(tile::TmaOp op) {
  Index rows = b.index(tile.layout[rowsOf(op.getSide())].tile());
  if (kg::SideAttr side =
          shrinkingSideOf(op.getValue().getDefiningOp<kg::LoadOp>().getMap().getType()))
    rows = minimum(rows, kernel.size(side.getExtent()));
  return rows * (tile.layout[columnsOf(op.getSide())].tile() * SharedTile(b, op.getBuffer()).bytes);
}

} // namespace kgen
