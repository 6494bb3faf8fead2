#include "Sweeper.h"

using namespace mlir;

namespace kgen {
namespace {

Builder::Values flatten(const Runs &runs) {
  Builder::Values values;
  for (const auto &run : runs)
    for (const State &state : run)
      llvm::append_range(values, state);
  return values;
}

void unflatten(Runs &runs, ValueRange values) {
  for (auto &run : runs)
    for (State &state : run)
      for (Value &field : state)
        field = values.front(), values = values.drop_front();
}

} // namespace

bool holdsMany(Kernel &kernel, Problem &problem) {
  const Schedule &s = kernel.schedule;
  if (s.kind != Kind::Columns || s[Field::SP] > 1 || !kernel.settings.target.hasDependentLaunch)
    return false;
  ReduceShape shape(problem);
  Layout layout = layoutOf(problem.nest);
  const Dim &swept = layout[1];
  return !shape.isCrowded && shape.hasLongStores() && shape.sweeps.size() == 2 &&
         !shape.sweeps[0].merges() && shape.dominant.type().getElementBytes() == 2 &&
         swept.unroll * layout.back().vector == 64 &&
         countOf(swept.axes) <= swept.blocks * swept.tile() &&
         extentOf(kernel.b.getContext(), swept.axes).isStatic() &&
         accessesOf(problem.nest).size() <= 4;
}

Sweeper::Sweeper(Kernel &kernel, Problem &problem, Index block)
    : kernel(kernel), b(kernel.b), problem(problem), evaluator(kernel, problem.free),
      layout(layoutOf(problem.nest)), sweeps(problem.structure.sweeps(problem.free)),
      columns(layout.back().role == kg::Role::Slab), cluster(kernel.schedule[Field::CL]),
      width(kernel.schedule[Field::TX]), height(kernel.schedule[Field::TY]),
      x(kernel.thread % width), y(kernel.thread / width), active(y < height) {
  // The blocks of a cluster are neighbours. Otherwise, neighbours take the slabs of the same
  // rows.
  split = takeDigit(block, b.index(cluster));
  Index slab = columns ? takeDigit(block, kernel.blocksAlong(layout.back())) : b.index(0);
  split = split + takeDigit(block, b.index(kernel.schedule[Field::SP]));

  const Dim &kept = layout.front();
  if (!columns) {
    Index row = block * height + y;
    bool whole = b.multipleOf(kernel.extent(kept.axes)) % height == 0;
    origins = {{{kept.axes, row, whole ? active : b.both(active, row < kernel.extent(kept.axes))}}};
    return;
  }
  const Dim &dim = layout.back();
  slabKept = intersect(dim.axes, problem.structure.kept);
  reduced = extentOf(b.getContext(), subtract(dim.axes, slabKept)).getFactor();
  firstResult = slab * (dim.tile() / reduced);
  Index extent = kernel.extent(dim.axes), start = slab * dim.tile() + x * dim.vector;
  for (int64_t v = 0; v < dim.vector; ++v) {
    Value live =
        b.multipleOf(extent) % dim.tile() == 0 ? active : b.both(active, start + v < extent);
    origins.push_back({{kept.axes, block, b.boolean(true)}, {dim.axes, start + v, live}});
  }
}

void Sweeper::start() {
  if (std::optional<Need> need = skippedBy(problem, kernel.schedule)) {
    // `lowerReduce` has already waited for the previous kernel.
    Value &live = origins[0][0].live;
    live = b.both(live, evaluator.isBelow(need->bound, need->axis, origins[0]));
  } else {
    prefetch(true);
    // For `rows` and for splits, the prefetch costs more on data in L2 than it gains otherwise.
    if (columns && kernel.schedule[Field::SP] == 1)
      kernel.waitForPredecessor([&] { prefetchToL2(); });
    else
      kernel.waitForPredecessor();
  }
  prefetch(false);
}

bool Sweeper::takesOneStep(const Sweep &sweep) const {
  const Dim &dim = dimOf(sweep);
  kg::SizeAttr extent = extentOf(b.getContext(), dim.axes);
  return extent.isStatic() && extent.getFactor() <= dim.blocks * dim.tile();
}

Index Sweeper::startOf(const Sweep &sweep) {
  auto reduce = dyn_cast<kg::ReduceOp>(sweep.ops.front());
  return (dimOf(sweep).blocks > 1 ? split * dimOf(sweep).tile() : b.index(0)) +
         (reduce ? evaluator.beginningOf(reduce, dimOf(sweep).axes, origins.front()) : b.index(0));
}

Index Sweeper::limitOf(const Sweep &sweep) {
  auto reduce = dyn_cast<kg::ReduceOp>(sweep.ops.front());
  return reduce ? evaluator.limitOf(reduce, dimOf(sweep).axes, origins.front())
                : kernel.extent(dimOf(sweep).axes);
}

SmallVector<Point> Sweeper::pointsOf(const Sweep &sweep, Index start, Index limit, bool rolled) {
  const Dim &dim = dimOf(sweep);
  bool whole = !takesOneStep(sweep) && b.multipleOf(limit) % dim.tile() == 0 &&
               llvm::none_of(dim.axes, [&](Value axis) { return sweep.startAlong(axis); });
  SmallVector<Point> points;
  for (int64_t u = 0; u < (rolled ? 1 : dim.unroll); ++u)
    for (int64_t v = 0; v < dim.vector; ++v)
      for (const Point &origin : origins) {
        Index at = start + (columns ? y : x) * dim.vector + (u * dim.threads * dim.vector + v);
        Point point = extend(
            origin, {dim.axes, at, b.both(active, whole ? b.boolean(true) : at < limit), true});
        if (auto reduce = dyn_cast<kg::ReduceOp>(sweep.ops.front()))
          evaluator.applyBounds(reduce, point, origin.size());
        points.push_back(std::move(point));
      }
  return points;
}

SmallVector<Value> Sweeper::rootsOf(const Sweep &sweep) {
  if (sweep.stores())
    return operandsOf(sweep.ops);
  return llvm::map_to_vector(sweep.ops, [](Operation *op) { return op->getOperand(0); });
}

bool Sweeper::startsUnaided(const Sweep &sweep) {
  return !sweep.merges() &&
         llvm::all_of(sweep.axes, [&](Value axis) { return sweep.boundAlong(axis) == nullptr; });
}

bool Sweeper::canLocate(const Sweep &sweep, bool independentOnly) {
  if (startsUnaided(sweep) || sweep.merges() || !takesOneStep(sweep))
    return startsUnaided(sweep);
  auto reduce = cast<kg::ReduceOp>(sweep.ops.front());
  SmallVector<Operation *> bounds;
  for (Value bound : llvm::concat<Value>(reduce.getBounds(), reduce.getStarts()))
    if (bound.getDefiningOp())
      bounds.push_back(bound.getDefiningOp());
  return llvm::none_of(bounds, [&](Operation *bound) {
    return llvm::any_of(sliceOf(bound), [&](Operation *op) {
      auto load = dyn_cast<kg::LoadOp>(op);
      return isa<kg::ReduceOp, kg::MergeOp>(op) ||
             (load && independentOnly && !kernel.isIndependent(load.getTensor()));
    });
  });
}

void Sweeper::prefetchToL2() {
  for (const Sweep &sweep : llvm::make_filter_range(sweeps, startsUnaided)) {
    Index start = startOf(sweep), limit = limitOf(sweep);
    SmallVector<Point> points = pointsOf(sweep, start, limit);
    // Inside a loop, points are not masked against the loop's limit, so it is tested here.
    b.when(takesOneStep(sweep) ? b.boolean(true) : start < limit,
           [&] { evaluator.prefetchToL2(rootsOf(sweep), points); });
  }
}

void Sweeper::prefetch(bool independentOnly) {
  bool light = columns || sweeps.front().merges() || dimOf(sweeps.front()).unroll <= 2;
  for (const Sweep &sweep : sweeps) {
    if (!canLocate(sweep, independentOnly) ||
        (!light && &sweep != sweeps.begin() && !sweep.axes.empty()))
      continue;
    SmallVector<Value> loads = evaluator.loadsOf(rootsOf(sweep), independentOnly);
    if (takesOneStep(sweep)) {
      evaluator.evaluate(loads, pointsOf(sweep, startOf(sweep), limitOf(sweep)));
      continue;
    }
    llvm::erase_if(loads, [&](Value load) {
      return !intersect(problem.free.of(load), dimOf(sweep).axes).empty();
    });
    evaluator.evaluate(loads, origins);
  }
}

Builder::Values Sweeper::forEachStep(const Sweep &sweep, ValueRange carried, Step step) {
  const Dim &dim = dimOf(sweep);
  Index start = startOf(sweep), limit = limitOf(sweep);
  if (takesOneStep(sweep))
    return step(pointsOf(sweep, start, limit), b.boolean(true), carried);
  evaluator.evaluate(evaluator.invariantsOf(rootsOf(sweep), dim.axes), origins);
  return b.loop(start, limit, b.index(dim.blocks * dim.tile()), carried,
                [&](Index at, ValueRange values) -> Builder::Values {
                  return step(pointsOf(sweep, at, limit), b.equal(at, start), values);
                });
}

Builder::Values Sweeper::forEachVector(const Sweep &sweep, ValueRange carried, Step step) {
  const Dim &dim = dimOf(sweep);
  Index start = startOf(sweep), limit = limitOf(sweep);
  return b.loop(
      start, limit, b.index(dim.blocks * dim.tile()), carried, [&](Index from, ValueRange outer) {
        return b.loop(from, from + dim.tile(), b.index(dim.threads * dim.vector), outer,
                      [&](Index at, ValueRange values) {
                        return step(pointsOf(sweep, at, limit, true), b.equal(at, start), values);
                      });
      });
}

void Sweeper::store(const Sweep &sweep) {
  bool repeated = dimOf(sweep).blocks < cluster * kernel.schedule[Field::SP];
  bool coversSlab = !columns || subtract(layout.back().axes, unite(slabKept, sweep.axes)).empty();
  forEachStep(sweep, {}, [&](ArrayRef<Point> points, Value, ValueRange) {
    SmallVector<Point> own(points);
    if (!coversSlab)
      for (Point &point : own)
        point.back().live = b.both(point.back().live, b.isZero(point[1].at % reduced));
    evaluator.store(sweep.ops, own, repeated ? b.isZero(split) : b.boolean(true));
    return Builder::Values();
  });
}

bool Sweeper::isMany(const Sweep &sweep, size_t count) const {
  return count >= (takesOneStep(sweep) ? 48 : 3);
}

Index Sweeper::shareOf(const Sweep &sweep) {
  const Dim &dim = dimOf(sweep);
  Index extent = kernel.extent(dim.axes);
  return extent.isConstant() ? extent * together / (dim.blocks * dim.threads) : extent;
}

Runs Sweeper::accumulate(const Sweep &sweep, ArrayRef<Operation *> ops) {
  if (!online.empty())
    return finishOnlineSums(sweep);
  findOnlineSums(sweep, ops);
  Runs states = accumulate(sweep, ops, false);
  if (!online.empty()) {
    pending = states;
    for (auto &run : states)
      run.truncate(ops.size());
  }
  if (staysPacked && takesOneStep(sweep))
    evaluator.forgetAlong(problem.nest, dimOf(sweep).axes);
  Value overflowed = b.boolean(false);
  for (auto &run : states)
    for (auto [reducer, state] : llvm::zip(reducers, run))
      overflowed = b.pure<arith::OrIOp>(overflowed, reducer.overflowed(state));
  auto repair = [&] {
    Runs again = accumulate(sweep, ops, true);
    for (auto [run, other] : llvm::zip(states, again))
      for (auto [reducer, state, scaled] : llvm::zip(reducers, run, other))
        scaled = reducer.repair(state, scaled);
    return flatten(again);
  };
  unflatten(states, b.replaceIf(overflowed, flatten(states), repair));
  return states;
}

void Sweeper::findOnlineSums(const Sweep &sweep, ArrayRef<Operation *> ops) {
  if (&sweep == &sweeps.back() || takesOneStep(sweep) || !problem.structure.stacked.empty() ||
      llvm::any_of(ops, [](Operation *op) {
        return cast<kg::ReduceOp>(op).getKind() == kg::Reduction::Var;
      }))
    return;
  const Sweep &next = *(&sweep + 1);
  for (Operation *op : next.ops)
    if (std::optional<OnlineSum> sum = OnlineSum::match(op, ops, problem.free))
      online.push_back(*sum);
  if (online.size() < next.ops.size() || dimOf(next).blocks != dimOf(sweep).blocks)
    online.clear();
}

Runs Sweeper::finishOnlineSums(const Sweep &sweep) {
  const Axes &axes = dimOf(sweep).axes;
  Runs states;
  for (auto [run, own] : llvm::enumerate(pending)) {
    Point point = extend(origins[run * together], {axes, b.index(0), b.boolean(false)});
    states.emplace_back();
    for (auto [sum, total] : llvm::zip(online, ArrayRef(own).take_back(online.size())))
      states.back().push_back(
          {b.select(b.isZero(kernel.extent(axes)), b.number(b.getF32Type(), 0),
                    sum.finish(evaluator, b, total[0], own[sum.maximum][0], point))});
  }
  online.clear();
  return states;
}

Runs Sweeper::accumulate(const Sweep &sweep, ArrayRef<Operation *> ops, bool isRepair) {
  auto own = llvm::map_to_vector(
      reducers, [&](const Reducer &each) { return isRepair ? each.scaledDown() : each; });
  size_t runs = origins.size() / together;
  Runs states(runs, llvm::map_to_vector(own, std::mem_fn(&Reducer::emptyAccumulator)));
  for (auto &run : states)
    run.append(online.size(), {b.number(b.getF32Type(), 0)});
  auto step = [&](ArrayRef<Point> points, Value first, ValueRange carried) {
    unflatten(states, carried);
    Runs before = states;
    evaluator.evaluate(evaluator.loadsOf(rootsOf(sweep)), points);
    SmallVector<Value> isFirst(runs, first);
    for (auto [index, point] : llvm::enumerate(points)) {
      size_t run = index % origins.size() / together;
      for (auto [op, reducer, state] : llvm::zip(ops, own, states[run])) {
        // The run's points, from its first on.
        auto fetch = [&](size_t i) {
          const Point &at = points[index + i / together * origins.size() + i % together];
          return std::pair(evaluator.elementOf(cast<kg::ReduceOp>(op), reducer, at),
                           at.back().live);
        };
        bool starts = index == run * together;
        Value typical =
            starts && isMany(sweep, points.size() / runs) ? reducer.typicalOf(fetch) : Value();
        state = reducer.absorb(state, fetch(0).first, point.back().live, isFirst[run], typical);
      }
      isFirst[run] = b.boolean(false);
    }
    for (auto &run : states)
      for (auto [reducer, state] : llvm::zip(own, run))
        if ((isRepair || !takesOneStep(sweep)) && reducer.isLong(shareOf(sweep)))
          state = reducer.recenter(state);
    for (size_t run = 0; run < runs && !online.empty(); ++run) {
      SmallVector<Point> mine;
      for (auto [index, point] : llvm::enumerate(points))
        if (index % origins.size() / together == run)
          mine.push_back(point);
      for (auto [sum, total] : llvm::zip(online, llvm::drop_begin(states[run], ops.size())))
        total[0] = sum.absorb(evaluator, b, total[0], before[run][sum.maximum][0],
                              states[run][sum.maximum][0], mine);
    }
    return flatten(states);
  };
  unflatten(states, isRepair ? forEachVector(sweep, flatten(states), step)
                             : forEachStep(sweep, flatten(states), step));
  for (auto &run : states)
    for (auto [reducer, state] : llvm::zip(own, run))
      state = reducer.seal(state);
  return states;
}

} // namespace kgen
