#include "Scores.h"

#include "kgen/Lowering/Scalars.h"

#include <cmath>

using namespace mlir;

namespace kgen {
namespace {

using enum TileLayout::Source;
using enum TileLayout::Dimension;

} // namespace

Scores::Scores(Kernel &kernel, Problem &problem, const GemmTile &tile, const TileLayout &layout,
               Index warp)
    : kernel(kernel), b(kernel.b), problem(problem), chain(problem.structure.chain), tile(tile),
      layout(layout),
      own(layout.positionOf(Warp, warp) + layout.positionOf(Lane, kernel.thread % kernel.lanes)) {
  for (int64_t reg = 0; reg < layout.sizeOf(Register); ++reg)
    if (Shift shift = layout.positionOf(Register, reg); shift[Columns] == 0)
      rows.push_back(shift[Rows]);
  auto type = b.getType<simt::RegistersType>(std::ssize(rows), b.getF32Type());
  for (kg::ReduceOp reduce : chain.ofRows) {
    states[reduce] = b.emit<simt::RegistersOp>(type);
    for (size_t row = 0; row < rows.size(); ++row)
      set(identityOf(reduce.getKind()), states[reduce], row);
  }
  if (chain.weight)
    repair = b.emit<simt::RegistersOp>(type);

  // What is the same for all keys is loaded once.
  Evaluator evaluator(kernel, problem.free);
  SmallVector<Value> terms =
      llvm::map_to_vector(chain.ofRows, [](kg::ReduceOp op) -> Value { return op.getValue(); });
  for (const Chain::Link &link : chain.seconds)
    terms.push_back(link.a);
  for (Value value : evaluator.invariantsOf(terms, chain.k))
    for (size_t row = 0; row < rows.size() && value != chain.top(); ++row)
      evaluator.at(value, pointOf(row));
}

Point Scores::pointOf(size_t row) {
  return {tile.along(kernel, BatchDim, b.index(0)),
          tile.along(kernel, MDim, own[Rows] + rows[row])};
}

size_t Scores::rowOf(const TileLayout &spread, int64_t reg) const {
  return llvm::find(rows, spread.positionOf(Register, reg)[Rows]) - rows.begin();
}

Value Scores::get(Value registers, size_t position) {
  return b.emit<simt::GetOp>(b.getF32Type(), registers, position);
}

void Scores::set(Value value, Value registers, size_t position) {
  b.emit<simt::SetOp>(value, registers, position);
}

Value Scores::identityOf(kg::Reduction kind) {
  return b.number(b.getF32Type(), kind == kg::Reduction::Sum   ? 0
                                  : kind == kg::Reduction::Max ? -INFINITY
                                                               : INFINITY);
}

Value Scores::join(kg::Reduction kind, Value x, Value y) {
  return kind == kg::Reduction::Sum   ? b.pure<arith::AddFOp>(x, y)
         : kind == kg::Reduction::Max ? b.pure<arith::MaximumFOp>(x, y)
                                      : b.pure<arith::MinimumFOp>(x, y);
}

Value Scores::acrossLanes(kg::Reduction kind, Value value) {
  for (int64_t mask = 1; mask < kernel.lanes; mask *= 2)
    if (layout.positionOf(Lane, mask)[Columns] != 0)
      value = join(kind, value, b.emit<simt::ShuffleXorOp>(value, mask));
  return value;
}

void Scores::map(tile::MapOp op, ValueRange accumulators, Index step) {
  Index first = tile.firstTermOf(step);
  Value isWhole = tile.keys.areAllWhole ? b.boolean(true)
                  : op.getMasked()
                      ? b.boolean(false)
                      : b.both(tile.keys.wholeFrom < first + 1,
                               first + (tile.layout[KDim].tile() - 1) < tile.keys.wholeBelow);
  b.when(
      isWhole, [&] { mapOnce(op, accumulators, first, true); },
      [&] { mapOnce(op, accumulators, first, false); });
}

void Scores::mapOnce(tile::MapOp op, ValueRange accumulators, Index first, bool isWhole) {
  Evaluator evaluator(kernel, problem.free);
  tile::KeysOp keys = *problem.nest.getOps<tile::KeysOp>().begin();
  for (bool holds : {true, false})
    for (Value condition : holds ? keys.getHolds() : keys.getFails())
      if (isWhole)
        evaluator.provide(condition, [this, holds](const Point &) { return b.boolean(holds); });

  const Axes &axes = tile.layout[KDim].axes;
  SmallVector<Point> points;
  SmallVector<Value> live;
  DenseMap<std::pair<int64_t, int64_t>, size_t> registers;
  for (int64_t reg = 0; reg < layout.sizeOf(Register); ++reg) {
    Index key = first + own[Columns] + layout.positionOf(Register, reg)[Columns];
    live.push_back(isWhole || !tile.keys.mayPassEnd ? b.boolean(true) : key < kernel.extent(axes));
    const Point &point =
        points.emplace_back(extend(pointOf(rowOf(layout, reg)), {axes, key, live.back(), true}));
    registers[{point[MDim].at.offset, key.offset}] = reg;
    if (Value end = chain.end(); end && !isWhole)
      live.back() = key < evaluator.clampedBound(end, axes[0], point);
    if (Value start = chain.start(); start && !isWhole)
      live.back() = b.both(live.back(), evaluator.clampedBound(start, axes[0], point) < key + 1);
  }
  for (auto [scores, from] : llvm::zip(op.getScores(), accumulators))
    evaluator.provide(scores, [&, from](const Point &point) {
      return get(from, registers.at({point[MDim].at.offset, point.back().at.offset}));
    });

  if (chain.weight)
    moveTop(evaluator, points, live);
  auto termAt = [&](Value term, size_t reg, kg::Reduction kind) {
    Value value = evaluator.at(term, points[reg]);
    return term.getDefiningOp() == chain.weight ? value
                                                : b.select(live[reg], value, identityOf(kind));
  };
  for (kg::ReduceOp reduce : llvm::drop_begin(chain.ofRows, chain.weight != nullptr)) {
    SmallVector<Value> totals;
    for (size_t row = 0; row < rows.size(); ++row) {
      totals.push_back(get(states[reduce], row));
      if (chain.isWeighted(reduce))
        totals.back() = b.pure<arith::MulFOp>(totals.back(), get(repair, row));
    }
    for (size_t reg = 0; reg < points.size(); ++reg) {
      Value &total = totals[rowOf(layout, static_cast<int64_t>(reg))];
      total = join(reduce.getKind(), total, termAt(reduce.getValue(), reg, reduce.getKind()));
    }
    for (auto [row, total] : llvm::enumerate(totals))
      set(total, states[reduce], row);
  }
  for (size_t reg = 0; reg < points.size(); ++reg) {
    auto weights = llvm::map_to_vector(
        op.getWeights(), [&](Value weight) { return termAt(weight, reg, kg::Reduction::Sum); });
    for (auto [weight, into] : llvm::zip(weights, accumulators))
      set(weight, into, reg);
  }
}

void Scores::moveTop(Evaluator &evaluator, ArrayRef<Point> points, ArrayRef<Value> live) {
  constexpr auto Max = kg::Reduction::Max;
  kg::WeightOp weight = chain.weight;
  double rate = weight.getRate().convertToDouble();
  Value state = states[chain.top()];
  SmallVector<Value> before;
  for (size_t row = 0; row < rows.size(); ++row)
    before.push_back(get(state, row));
  SmallVector<Value> tops = before;
  DenseMap<std::pair<int64_t, int64_t>, std::pair<Value, size_t>> terms;
  for (auto [reg, point] : llvm::enumerate(points)) {
    size_t row = rowOf(layout, static_cast<int64_t>(reg));
    Value term = b.select(live[reg], evaluator.at(weight.getValue(), point), identityOf(Max));
    terms[{point[MDim].at.offset, point.back().at.offset}] = {term, row};
    tops[row] = join(Max, tops[row], term);
  }
  for (size_t row = 0; row < rows.size(); ++row) {
    tops[row] = acrossLanes(Max, tops[row]);
    set(tops[row], state, row);
    set(weigh(b, before[row], tops[row], rate), repair, row);
  }
  evaluator.provide(weight, [this, terms, tops, rate](const Point &point) {
    auto [term, row] = terms.at({point[MDim].at.offset, point.back().at.offset});
    return weigh(b, term, tops[row], rate);
  });
}

void Scores::rescale(Value accumulators, const TileLayout &spread) {
  for (int64_t reg = 0; reg < spread.sizeOf(Register); ++reg)
    set(b.pure<arith::MulFOp>(get(accumulators, reg), get(repair, rowOf(spread, reg))),
        accumulators, reg);
}

SmallVector<Value> Scores::convert(tile::ConvertOp op, Value accumulators) {
  std::map<Shift, int64_t> registers;
  for (int64_t reg = 0; reg < layout.sizeOf(Register); ++reg)
    registers[layout.positionOf(Register, reg)] = reg;
  const TileLayout &spread = tile::layoutOf(op.getResult());
  SmallVector<Value> elements;
  for (int64_t reg = 0; reg < spread.sizeOf(Register); ++reg) {
    Shift shift = spread.positionOf(Register, reg) + Shift{0, static_cast<int64_t>(op.getColumn())};
    elements.push_back(
        narrow(b, get(accumulators, registers.at(shift)), op.getType().getElementType()));
  }
  return elements;
}

// Each warp clears all of it, and so waits for no other. The swizzle stays within a key's bytes.
void Scores::clear(tile::ClearOp op, Index step, Index stage) {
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

void Scores::finish() {
  for (kg::ReduceOp reduce : llvm::drop_begin(chain.ofRows, chain.weight != nullptr))
    for (size_t row = 0; row < rows.size(); ++row)
      set(acrossLanes(reduce.getKind(), get(states[reduce], row)), states[reduce], row);
  Evaluator evaluator(kernel, problem.free);
  provideRows(evaluator);
  auto stores = llvm::filter_to_vector(problem.structure.stores, [&](Operation *store) {
    return sameSet(problem.free.domainOf(store), chain.rows);
  });
  auto points =
      llvm::map_to_vector(llvm::seq(rows.size()), [&](size_t row) { return pointOf(row); });
  tile.store(evaluator, stores, points, b.isZero(own[Columns]));
}

void Scores::provideRows(Evaluator &evaluator) {
  for (kg::ReduceOp reduce : chain.ofRows)
    evaluator.provide(reduce, [this, state = states[reduce]](const Point &point) {
      int64_t shift = point[MDim].at.offset - (tile.origin[MDim].offset + own[Rows].offset);
      return get(state, llvm::find(rows, shift) - rows.begin());
    });
}

} // namespace kgen
