#include "Scores.h"

#include "kgen/Lowering/Scalars.h"

#include <cmath>
#include <numbers>

using namespace mlir;

namespace kgen {
namespace {

using enum TileLayout::Source;
using enum TileLayout::Dimension;

} // namespace

Scores::Scores(Kernel &kernel, Problem &problem, const GemmTile &tile, const TileLayout &layout,
               Index warp)
    : kernel(kernel), b(kernel.b), problem(problem), chain(problem.structure.chain), tile(tile),
      layout(layout), keys(tile.layout[tile.isChain() ? KDim : NDim]),
      corner(layout.positionOf(Warp, warp)),
      own(corner + layout.positionOf(Lane, kernel.thread % kernel.lanes)),
      shared(kernel, problem.free) {
  for (int64_t reg = 0; reg < layout.sizeOf(Register); ++reg)
    if (Shift shift = layout.positionOf(Register, reg); shift[Columns] == 0)
      rows.push_back(shift[Rows]);
  auto declare = [&](Type type) -> Value {
    return b.emit<simt::RegistersOp>(b.getType<simt::RegistersType>(std::ssize(rows), type));
  };
  for (kg::ReduceOp reduce : chain.ofRows) {
    State empty = shared.reducerOf(reduce).emptyAccumulator();
    for (Value field : empty)
      states[reduce].push_back(declare(field.getType()));
    for (size_t row = 0; row < rows.size(); ++row)
      setState(empty, reduce, row);
  }
  if (chain.weight)
    repair = declare(b.getF32Type());

  // What is the same for all keys is loaded once.
  SmallVector<Value> terms =
      llvm::map_to_vector(chain.ofRows, [](kg::ReduceOp op) -> Value { return op.getValue(); });
  for (const Chain::Link &link : chain.seconds)
    terms.push_back(link.a);
  for (Value value : shared.invariantsOf(terms, chain.k))
    for (size_t row = 0; row < rows.size() && value != chain.top(); ++row)
      shared.at(value, pointOf(row));
  for (Value load : shared.loadsOf(terms))
    if (ArrayRef<Value> axes = problem.free.of(load);
        intersect(axes, chain.m).empty() && !intersect(axes, chain.k).empty())
      keyLoads.push_back(load);
}

void Scores::startLoads(Index step) {
  Evaluator evaluator(kernel, problem.free);
  loaded.clear();
  for (int64_t first = 0; first < keys.tile() && !keyLoads.empty(); first += kernel.lanes) {
    Index key = tile.firstTermOf(step) + kernel.thread % kernel.lanes + first;
    Point point = {tile.along(kernel, BatchDim, b.index(0)),
                   {keys.axes, key, key < kernel.extent(keys.axes), true}};
    for (Value load : keyLoads)
      loaded[load].push_back(evaluator.at(load, point));
  }
}

Point Scores::pointOf(size_t row) {
  return {tile.along(kernel, BatchDim, b.index(0)),
          tile.along(kernel, MDim, own[Rows] + rows[row])};
}

size_t Scores::rowOf(const TileLayout &spread, int64_t reg) const {
  return llvm::find(rows, spread.positionOf(Register, reg)[Rows]) - rows.begin();
}

Value Scores::get(Value registers, size_t position) {
  return b.emit<simt::GetOp>(cast<simt::RegistersType>(registers.getType()).getElementType(),
                             registers, position);
}

void Scores::set(Value value, Value registers, size_t position) {
  b.emit<simt::SetOp>(value, registers, position);
}

State Scores::stateOf(Operation *reduce, size_t row) {
  return State(llvm::map_range(states[reduce], [&](Value field) { return get(field, row); }));
}

void Scores::setState(const State &state, Operation *reduce, size_t row) {
  for (auto [value, field] : llvm::zip(state, states[reduce]))
    set(value, field, row);
}

State Scores::acrossLanes(const Reducer &reducer, State state) {
  for (int64_t mask = 1; mask < kernel.lanes; mask *= 2)
    if (layout.positionOf(Lane, mask)[Columns] != 0) {
      State other;
      for (Value field : state)
        other.push_back(b.emit<simt::ShuffleXorOp>(field, mask));
      state = reducer.absorb(state, other, b.boolean(true), b.boolean(false));
    }
  return state;
}

void Scores::map(tile::MapOp op, ValueRange accumulators, Index step) {
  Index first = tile.firstTermOf(step);
  Value isWhole = tile.keys.areAllWhole ? b.boolean(true)
                  : op.getMasked()
                      ? b.boolean(false)
                      : b.both(tile.keys.wholeFrom < first + 1,
                               first + (tile.layout[KDim].tile() - 1) < tile.keys.wholeBelow);
  b.when(
      isWhole, [&] { mapOnce(accumulators, op.getWeights(), first, true); },
      [&] { mapOnce(accumulators, op.getWeights(), first, false); });
}

void Scores::reduceTile(Value accumulators) {
  int64_t width = keys.tile(), warps = 1;
  for (const TileLayout::Digit &digit : layout.digits)
    warps *= digit.source == Warp && digit.dimension == Columns ? digit.radix : 1;
  Index first = tile.origin[NDim];
  b.when(
      b.both(b.boolean(!chain.isBounded()), first + (width - 1) < kernel.extent(keys.axes)),
      [&] { mapOnce(accumulators, {}, first, true); },
      [&] { mapOnce(accumulators, {}, first, false); });
  // Further warps have repeated the first ones' work, and a ping-pong's have tiles of their own.
  storeRows((first + corner[Columns]) / (width / warps),
            kernel.schedule.kind == Kind::Wgmma
                ? b.boolean(true)
                : kernel.thread / kernel.lanes < layout.sizeOf(Warp));
}

void Scores::mapOnce(ValueRange accumulators, ValueRange weights, Index first, bool isWhole) {
  Evaluator evaluator(kernel, problem.free);
  for (auto op : problem.nest.getOps<tile::KeysOp>())
    for (bool holds : {true, false})
      for (Value condition : holds ? op.getHolds() : op.getFails())
        if (isWhole)
          evaluator.provide(condition, [this, holds](const Point &) { return b.boolean(holds); });

  const Axes &axes = keys.axes;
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
  for (auto [link, from] : llvm::zip(chain.firsts, accumulators))
    evaluator.provide(link.sum->getResult(0), [&, from](const Point &point) {
      return get(from, registers.at({point[MDim].at.offset, point.back().at.offset}));
    });

  for (const auto &[load, parts] : loaded)
    evaluator.provide(load, [&, &parts = parts](const Point &point) -> Value {
      int64_t column = point.back().at.offset - (first.offset + own[Columns].offset);
      return b.emit<simt::ShuffleOp>(parts[column / kernel.lanes],
                                     own[Columns] + column % kernel.lanes);
    });

  if (chain.weight)
    moveTop(evaluator, points, live);
  // A weight is 0 already where it is not live.
  auto maskOf = [&](Value term, size_t reg) {
    return chain.weight && term.getDefiningOp() == chain.weight ? b.boolean(true) : live[reg];
  };
  for (kg::ReduceOp reduce : llvm::drop_begin(chain.ofRows, chain.weight != nullptr)) {
    Reducer reducer = evaluator.reducerOf(reduce);
    SmallVector<State> totals;
    for (size_t row = 0; row < rows.size(); ++row) {
      State &total = totals.emplace_back(stateOf(reduce, row));
      if (chain.isWeighted(reduce))
        total[0] = b.pure<arith::MulFOp>(total[0], get(repair, row));
    }
    for (auto [reg, point] : llvm::enumerate(points)) {
      State &total = totals[rowOf(layout, static_cast<int64_t>(reg))];
      total = reducer.absorb(total, evaluator.elementOf(reduce, reducer, point),
                             maskOf(reduce.getValue(), reg), b.boolean(false));
    }
    for (auto [row, total] : llvm::enumerate(totals))
      setState(total, reduce, row);
  }
  for (size_t reg = 0; reg < points.size(); ++reg) {
    auto values = llvm::map_to_vector(weights, [&](Value weight) {
      return b.select(maskOf(weight, reg), evaluator.at(weight, points[reg]),
                      b.number(weight.getType(), 0));
    });
    for (auto [value, into] : llvm::zip(values, accumulators))
      set(value, into, reg);
  }
}

void Scores::moveTop(Evaluator &evaluator, ArrayRef<Point> points, ArrayRef<Value> live) {
  kg::WeightOp weight = chain.weight;
  double rate = weight.getRate().convertToDouble();
  Value state = states[chain.top()].front(), lowest = b.number(b.getF32Type(), -INFINITY);
  SmallVector<Value> before;
  for (size_t row = 0; row < rows.size(); ++row)
    before.push_back(get(state, row));
  SmallVector<Value> tops = before;
  SmallVector<Value> terms;
  for (auto [reg, point] : llvm::enumerate(points)) {
    size_t row = rowOf(layout, static_cast<int64_t>(reg));
    terms.push_back(b.select(live[reg], evaluator.at(weight.getValue(), point), lowest));
    tops[row] = b.pure<arith::MaximumFOp>(tops[row], terms.back());
  }
  for (size_t row = 0; row < rows.size(); ++row) {
    tops[row] = acrossLanes(evaluator.reducerOf(chain.top()), {tops[row]}).front();
    set(tops[row], state, row);
    set(weigh(b, before[row], tops[row], rate), repair, row);
  }
  bool isRounded = llvm::any_of(
      chain.seconds, [&](const Chain::Link &link) { return chain.isWeighted(link.sum); });
  if (isRounded)
    terms = weighFast(terms, tops, rate);
  else
    for (auto [reg, term] : llvm::enumerate(terms))
      term = weigh(b, term, tops[rowOf(layout, static_cast<int64_t>(reg))], rate);
  DenseMap<std::pair<int64_t, int64_t>, Value> weights;
  for (auto [point, term] : llvm::zip(points, terms))
    weights[{point[MDim].at.offset, point.back().at.offset}] = term;
  evaluator.provide(weight, [weights](const Point &point) {
    return weights.at({point[MDim].at.offset, point.back().at.offset});
  });
}

// One FMA gives each exponent, with the rounding error of the scaled top. That is under 2^-20 for a
// small top. A large one is subtracted first, in a branch that other threads skip.
SmallVector<Value> Scores::weighFast(ArrayRef<Value> terms, ArrayRef<Value> tops, double rate) {
  constexpr double Small = 32;
  using Test = arith::CmpFPredicate;
  auto number = [&](double value) { return b.number(b.getF32Type(), value); };
  double slope = rate * std::numbers::log2e;
  SmallVector<Value> shifts, offsets;
  Value anyIsLarge = b.boolean(false);
  for (Value top : tops) {
    top = b.select(b.pure<arith::CmpFOp>(Test::OEQ, top, number(-INFINITY)), number(0), top);
    Value offset = b.pure<arith::MulFOp>(top, number(-slope));
    Value isLarge = b.pure<arith::CmpFOp>(Test::UGE, b.pure<math::AbsFOp>(offset), number(Small));
    shifts.push_back(b.select(isLarge, top, number(0)));
    offsets.push_back(b.select(isLarge, number(0), offset));
    anyIsLarge = b.pure<arith::OrIOp>(anyIsLarge, isLarge);
  }
  auto rowAt = [&](size_t reg) { return rowOf(layout, static_cast<int64_t>(reg)); };
  Builder::Values weights = b.replaceIf(anyIsLarge, terms, [&] {
    Builder::Values shifted;
    for (auto [reg, term] : llvm::enumerate(terms))
      shifted.push_back(b.pure<arith::SubFOp>(term, shifts[rowAt(reg)]));
    return shifted;
  });
  for (auto [reg, each] : llvm::enumerate(weights))
    each = b.pure<simt::FastExp2Op>(b.pure<math::FmaOp>(each, number(slope), offsets[rowAt(reg)]));
  return weights;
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
void Scores::finish() { storeRows(tile.split, b.boolean(true)); }

void Scores::storeRows(Index partial, Value allowed) {
  for (kg::ReduceOp reduce : llvm::drop_begin(chain.ofRows, chain.weight != nullptr))
    for (size_t row = 0; row < rows.size(); ++row)
      setState(acrossLanes(shared.reducerOf(reduce), stateOf(reduce, row)), reduce, row);
  allowed = b.both(allowed, b.equal(own[Columns], corner[Columns]));
  auto stores = llvm::filter_to_vector(problem.structure.stores, [&](Operation *store) {
    return sameSet(problem.free.domainOf(store), chain.rows);
  });
  auto points =
      llvm::map_to_vector(llvm::seq(rows.size()), [&](size_t row) { return pointOf(row); });
  if (stores.empty() || isa<kg::StoreOp>(stores.front())) {
    provideRows(shared);
    return shared.store(stores, points, allowed);
  }
  for (auto op : llvm::map_range(stores, llvm::CastTo<kg::PartialOp>))
    for (auto [row, point] : llvm::enumerate(points))
      for (auto [value, field] :
           llvm::zip(stateOf(op.getValue().getDefiningOp(), row), op.getFields())) {
        Evaluator::Place place = shared.locatePartial(field, op.getSubscripts(), point, partial);
        b.store(value, place.pointer, place.offset, b.both(allowed, point[MDim].live));
      }
}

void Scores::provideRows(Evaluator &evaluator) {
  for (kg::ReduceOp reduce : chain.ofRows)
    evaluator.provide(reduce, [this, reduce](const Point &point) mutable {
      int64_t shift = point[MDim].at.offset - (tile.origin[MDim].offset + own[Rows].offset);
      return shared.reducerOf(reduce).result(
          stateOf(reduce, llvm::find(rows, shift) - rows.begin()), reduce.getKind());
    });
}

} // namespace kgen
