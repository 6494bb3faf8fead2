// Distributes reduce nests.
//
// Each sweep goes through the same steps. Threads accumulate their own points. A *team* of lanes
// then gathers the states of one kept point: in `rows` these are the threads that swept it, and in
// `columns` the block regroups through shared memory. Blocks of a cluster exchange their teams'
// states. At last the team saves its partial, or makes the result known to the later sweeps.
#include "kgen/Schedule/Reduce.h"
#include "kgen/Lowering/Evaluator.h"
#include "kgen/Schedule/Split.h"

#include <numeric>

using namespace mlir;

namespace kgen {
namespace {

/// This thread's part in finishing one kept point.
struct Team {
  /// Which of the block's kept points; it exists if `live`.
  Index result;
  Value live;
  Point point;
  int64_t size;
  /// One for each reduction of the sweep.
  SmallVector<State, 1> states;
};

/// Shared memory for one state per entry.
struct Table {
  SmallVector<Value> fields;
};

class ReduceLowering {
public:
  ReduceLowering(Kernel &kernel, Problem &problem, Index block)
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
      origins = {
          {{kept.axes, row, whole ? active : b.both(active, row < kernel.extent(kept.axes))}}};
      results = height;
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

  void run() {
    if (cluster > 1)
      setUpCluster();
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
    bool isCrowded = columns && ReduceShape(problem).isCrowded;
    for (const Sweep &sweep : sweeps) {
      sweep.stores() ? store(sweep) : reduce(sweep);
      if (isCrowded && !sweep.stores() && takesOneStep(sweep))
        evaluator.forgetAlong(problem.nest, dimOf(sweep).axes);
    }
    awaitCluster();
  }

private:
  const Dim &dimOf(const Sweep &sweep) const { return layout[1 + (&sweep - sweeps.begin())]; }
  Index sweeper() const { return columns ? y : x; }
  Index lane() const { return kernel.thread % kernel.lanes; }

  bool takesOneStep(const Sweep &sweep) const {
    const Dim &dim = dimOf(sweep);
    kg::SizeAttr extent = extentOf(b.getContext(), dim.axes);
    return extent.isStatic() && extent.getFactor() <= dim.blocks * dim.tile();
  }

  Index startOf(const Sweep &sweep) {
    auto reduce = dyn_cast<kg::ReduceOp>(sweep.ops.front());
    return (dimOf(sweep).blocks > 1 ? split * dimOf(sweep).tile() : b.index(0)) +
           (reduce ? evaluator.beginningOf(reduce, dimOf(sweep).axes, origins.front())
                   : b.index(0));
  }

  Index limitOf(const Sweep &sweep) {
    auto reduce = dyn_cast<kg::ReduceOp>(sweep.ops.front());
    return reduce ? evaluator.limitOf(reduce, dimOf(sweep).axes, origins.front())
                  : kernel.extent(dimOf(sweep).axes);
  }

  /// The thread's points in the step that begins at `start`, with the slab's positions innermost.
  SmallVector<Point> pointsOf(const Sweep &sweep, Index start, Index limit) {
    const Dim &dim = dimOf(sweep);
    bool whole = !takesOneStep(sweep) && b.multipleOf(limit) % dim.tile() == 0 &&
                 llvm::none_of(dim.axes, [&](Value axis) { return sweep.startAlong(axis); });
    SmallVector<Point> points;
    for (int64_t u = 0; u < dim.unroll; ++u)
      for (int64_t v = 0; v < dim.vector; ++v)
        for (const Point &origin : origins) {
          Index at = start + sweeper() * dim.vector + (u * dim.threads * dim.vector + v);
          Point point = extend(
              origin, {dim.axes, at, b.both(active, whole ? b.boolean(true) : at < limit), true});
          if (auto reduce = dyn_cast<kg::ReduceOp>(sweep.ops.front()))
            evaluator.applyBounds(reduce, point, origin.size());
          points.push_back(std::move(point));
        }
    return points;
  }

  static SmallVector<Value> rootsOf(const Sweep &sweep) {
    if (sweep.stores())
      return operandsOf(sweep.ops);
    return llvm::map_to_vector(sweep.ops, [](Operation *op) { return op->getOperand(0); });
  }

  /// Whether a sweep's points are known at the start, since no bound decides them.
  static bool startsUnaided(const Sweep &sweep) {
    return !sweep.merges() &&
           llvm::all_of(sweep.axes, [&](Value axis) { return sweep.boundAlong(axis) == nullptr; });
  }

  void prefetchToL2() {
    for (const Sweep &sweep : llvm::make_filter_range(sweeps, startsUnaided)) {
      Index start = startOf(sweep), limit = limitOf(sweep);
      SmallVector<Point> points = pointsOf(sweep, start, limit);
      // Inside a loop, points are not masked against the loop's limit, so it is tested here.
      b.when(takesOneStep(sweep) ? b.boolean(true) : start < limit,
             [&] { evaluator.prefetchToL2(rootsOf(sweep), points); });
    }
  }

  /// Starts the loads of later sweeps, where the registers can be spared, so that they are in
  /// flight during the first one's barriers.
  void prefetch(bool independentOnly) {
    bool light = columns || sweeps.front().merges() || dimOf(sweeps.front()).unroll <= 2;
    for (const Sweep &sweep : sweeps) {
      if (!startsUnaided(sweep) || (!light && &sweep != sweeps.begin() && !sweep.axes.empty()))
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

  using Step = function_ref<Builder::Values(ArrayRef<Point>, Value first, ValueRange carried)>;

  Builder::Values forEachStep(const Sweep &sweep, ValueRange carried, Step step) {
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

  void store(const Sweep &sweep) {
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

  void reduce(const Sweep &sweep) {
    if (columns) {
      inner = sweep.isStacked ? 1 : reduced;
      results = layout.back().tile() / inner;
      together = std::gcd(inner, layout.back().vector);
    }
    SmallVector<Operation *> ops = llvm::filter_to_vector(
        sweep.ops, [&](Operation *op) { return !varianceBeside(op, sweep.ops); });
    reducers = llvm::map_to_vector(ops, [&](Operation *op) { return evaluator.reducerOf(op); });
    SmallVector<Team> teams = sweep.merges() ? merge(ops)
                              : columns      ? gatherColumns(sweep, accumulate(sweep, ops))
                                             : gatherRows(accumulate(sweep, ops).front());
    if (cluster > 1 && dimOf(sweep).blocks > 1)
      exchange(sweep, teams);

    bool published = false;
    for (Operation *op : sweep.ops) {
      Operation *variance = varianceBeside(op, sweep.ops);
      size_t index = llvm::find(ops, variance ? variance : op) - ops.begin();
      for (Operation *user : op->getUsers())
        if (auto partial = dyn_cast<kg::PartialOp>(user))
          savePartial(partial, teams, index);
      if (!llvm::all_of(op->getUsers(), llvm::IsaPred<kg::PartialOp>)) {
        publish(op, teams, index);
        published = true;
      }
    }
    if (published && columns)
      b.emit<simt::BarrierOp>();
  }

  /// Whether an accumulator that takes `count` points per iteration takes enough for an outlier to
  /// matter.
  bool isMany(const Sweep &sweep, size_t count) const {
    return count >= (takesOneStep(sweep) ? 48 : 3);
  }

  /// How many points an accumulator takes in all.
  Index shareOf(const Sweep &sweep) {
    const Dim &dim = dimOf(sweep);
    Index extent = kernel.extent(dim.axes);
    return extent.isConstant() ? extent * together / (dim.blocks * dim.threads) : extent;
  }

  /// The thread's own states: for each run of its slab positions that lies in one kept point, one
  /// for each reduction.
  SmallVector<SmallVector<State>> accumulate(const Sweep &sweep, ArrayRef<Operation *> ops) {
    size_t runs = origins.size() / together;
    SmallVector<SmallVector<State>> states(
        runs, llvm::map_to_vector(reducers, [](auto &r) { return r.emptyAccumulator(); }));
    auto flatten = [&] {
      Builder::Values values;
      for (auto &run : states)
        for (State &state : run)
          llvm::append_range(values, state);
      return values;
    };
    auto unflatten = [&](ValueRange values) {
      for (auto &run : states)
        for (State &state : run)
          for (Value &field : state)
            field = values.front(), values = values.drop_front();
    };
    unflatten(
        forEachStep(sweep, flatten(), [&](ArrayRef<Point> points, Value first, ValueRange carried) {
          unflatten(carried);
          evaluator.evaluate(evaluator.loadsOf(rootsOf(sweep)), points);
          SmallVector<Value> isFirst(runs, first);
          for (auto [index, point] : llvm::enumerate(points)) {
            size_t run = index % origins.size() / together;
            for (auto [op, reducer, state] : llvm::zip(ops, reducers, states[run])) {
              // The run's points, from its first on.
              auto fetch = [&](size_t i) {
                const Point &own = points[index + i / together * origins.size() + i % together];
                return std::pair(evaluator.elementOf(cast<kg::ReduceOp>(op), reducer, own),
                                 own.back().live);
              };
              bool starts = index == run * together;
              Value typical = starts && isMany(sweep, points.size() / runs)
                                  ? reducer.typicalOf(fetch)
                                  : Value();
              state =
                  reducer.absorb(state, fetch(0).first, point.back().live, isFirst[run], typical);
            }
            isFirst[run] = b.boolean(false);
          }
          for (auto &run : states)
            for (auto [reducer, state] : llvm::zip(reducers, run))
              if (!takesOneStep(sweep) && reducer.isLong(shareOf(sweep)))
                state = reducer.recenter(state);
          return flatten();
        }));
    for (auto &run : states)
      for (auto [reducer, state] : llvm::zip(reducers, run))
        state = reducer.seal(state);
    return states;
  }

  /// Teams for all the block's kept points, each with enough lanes for `states` of them.
  SmallVector<Team> formTeams(int64_t states) {
    auto most = static_cast<int64_t>(llvm::PowerOf2Ceil(states));
    if (!columns)
      return {{y, active, origins.front(), std::min({most, width, kernel.lanes})}};
    auto spare = static_cast<int64_t>(
        llvm::bit_floor<uint64_t>(std::max<int64_t>(kernel.threads / results, 1)));
    int64_t size = std::min({most, spare, kernel.lanes});
    SmallVector<Team> teams;
    for (int64_t from = 0; from < results; from += kernel.threads / size) {
      Index result = kernel.thread / size + from, at = firstResult + result;
      Value live = result < results;
      teams.push_back({result,
                       live,
                       {origins[0][0], {slabKept, at, b.both(live, at < kernel.extent(slabKept))}},
                       size});
    }
    return teams;
  }

  Index memberOf(const Team &team) const { return kernel.thread % team.size; }
  /// In `rows`, several teams may repeat the work on one point.
  Value leads(const Team &team) {
    return b.both(team.live, b.isZero(columns ? memberOf(team) : x));
  }

  void gather(Team &team, int64_t count, function_ref<State(size_t, Index, Value)> fetch) {
    team.states.clear();
    for (size_t i = 0; i < reducers.size(); ++i) {
      State own = evaluator.fold(
          reducers[i], b.index(count), memberOf(team), team.size,
          [&](Index entry, Value &live) { return fetch(i, entry, b.both(live, team.live)); });
      team.states.push_back(reducers[i].acrossLanes(own, lane(), team.size));
    }
  }

  SmallVector<Table> allocateTables(ArrayRef<State> like, int64_t entries) {
    return llvm::map_to_vector(like, [&](const State &state) {
      return Table{llvm::map_to_vector(state, [&](Value field) {
        // A count that is the same constant everywhere need not be passed.
        return matchPattern(field, m_Constant()) ? field
                                                 : b.allocateShared(field.getType(), entries);
      })};
    });
  }

  static bool isStored(Value field) { return isa<simt::PointerType>(field.getType()); }

  void write(ArrayRef<Table> tables, ArrayRef<State> states, Index entry, Value live) {
    for (auto [table, state] : llvm::zip(tables, states))
      for (auto [field, value] : llvm::zip(table.fields, state))
        if (isStored(field))
          b.store(value, field, entry, live);
  }

  State read(const Table &table, Index entry, Value live) {
    return llvm::map_to_vector<4>(table.fields, [&](Value field) {
      return isStored(field) ? b.load(field, entry, live) : field;
    });
  }

  SmallVector<Team> gatherRows(SmallVector<State> states) {
    int64_t warps = llvm::divideCeilSigned(width, kernel.lanes);
    for (auto [reducer, state] : llvm::zip(reducers, states))
      state = reducer.acrossLanes(state, lane(), std::min(width, kernel.lanes));
    SmallVector<Team> teams = formTeams(warps > 1 ? warps : width);
    teams[0].states.assign(states.begin(), states.end());
    if (warps == 1)
      return teams;
    SmallVector<Table> tables = allocateTables(states, warps * height);
    write(tables, states, kernel.thread / kernel.lanes, b.isZero(lane()));
    b.emit<simt::BarrierOp>();
    gather(teams[0], warps, [&](size_t i, Index warp, Value live) {
      return read(tables[i], y * warps + warp, live);
    });
    return teams;
  }

  SmallVector<Team> gatherColumns(const Sweep &sweep, ArrayRef<SmallVector<State>> runs) {
    int64_t perResult = inner / together, perRow = width * std::ssize(runs);
    // Rows of threads beyond a short sweep have nothing to give.
    Index extent = kernel.extent(dimOf(sweep).axes);
    int64_t rows = extent.isConstant() ? std::clamp<int64_t>(extent.offset, 1, height) : height;
    SmallVector<Table> tables = allocateTables(runs.front(), rows * perRow);
    for (auto [index, states] : llvm::enumerate(runs))
      write(tables, states, kernel.thread * std::ssize(runs) + static_cast<int64_t>(index),
            y < rows);
    b.emit<simt::BarrierOp>();
    SmallVector<Team> teams = formTeams(rows * perResult);
    for (Team &team : teams)
      gather(team, rows * perResult, [&](size_t i, Index entry, Value live) {
        return read(tables[i],
                    entry / perResult * perRow + team.result * perResult + entry % perResult, live);
      });
    return teams;
  }

  SmallVector<Team> merge(ArrayRef<Operation *> ops) {
    int64_t partials = Access::of(ops.front())->type().getShape().back().getFactor();
    SmallVector<Team> teams = formTeams(partials);
    for (Team &team : teams)
      gather(team, partials, [&](size_t i, Index entry, Value live) {
        auto op = cast<kg::MergeOp>(ops[i]);
        live = b.both(live, entry < Access::of(ops[i])->type().getShape().back().getFactor());
        return llvm::map_to_vector<4>(op.getFields(), [&](Value field) {
          Evaluator::Place place =
              evaluator.locatePartial(field, op.getSubscripts(), team.point, entry);
          return b.load(place.pointer, place.offset, b.both(live, place.live));
        });
      });
    return teams;
  }

  /// Each sweep has a barrier that counts the bytes that its exchange brings in.
  void setUpCluster() {
    arrivals = b.allocateShared(b.getI64Type(), std::ssize(sweeps));
    b.when(b.isZero(kernel.thread), [&] {
      for (int64_t sweep = 0; sweep < std::ssize(sweeps); ++sweep)
        if (!sweeps[sweep].stores())
          b.emit<simt::MbarrierInitOp>(b.advance(arrivals, b.index(sweep)), b.index(1));
      b.emit<simt::MbarrierInitFenceOp>();
    });
    b.emit<simt::ClusterArriveOp>();
  }

  /// Finishes the barrier that shows that every block of the cluster is running.
  void awaitCluster() {
    if (cluster > 1 && !std::exchange(clusterIsRunning, true))
      b.emit<simt::ClusterWaitOp>();
  }

  void exchange(const Sweep &sweep, MutableArrayRef<Team> teams) {
    // If all that is left is a few stores, the first block makes them, and only it needs the
    // results.
    bool toAll = llvm::any_of(ArrayRef(&sweep + 1, sweeps.end()), [&](const Sweep &later) {
      return dimOf(later).blocks > 1 || !later.stores();
    });
    Value receives = toAll ? b.boolean(true) : b.isZero(split);
    Value barrier = b.advance(arrivals, b.index(&sweep - sweeps.begin()));
    SmallVector<Table> tables = allocateTables(teams.front().states, results * cluster);
    int64_t bytes = 0;
    for (const Table &table : tables)
      for (Value field : table.fields)
        if (isStored(field))
          bytes +=
              cast<simt::PointerType>(field.getType()).getElementType().getIntOrFloatBitWidth() / 8;
    b.when(b.both(receives, b.isZero(kernel.thread)),
           [&] { b.emit<simt::MbarrierExpectOp>(barrier, b.index(bytes * results * cluster)); });
    awaitCluster();
    for (const Team &team : teams) {
      Index sender = columns ? memberOf(team) : x;
      int64_t ranks = toAll ? cluster : 1;
      for (int64_t from = 0; from < ranks; from += columns ? team.size : width)
        b.when(b.both(team.live, sender + from < ranks), [&] {
          for (auto [table, state] : llvm::zip(tables, team.states))
            for (auto [field, value] : llvm::zip(table.fields, state))
              if (isStored(field))
                b.emit<simt::PeerStoreOp>(b.advance(field, team.result * cluster + split), value,
                                          barrier, sender + from);
        });
    }
    b.when(receives, [&] { b.emit<simt::MbarrierWaitOp>(barrier, b.index(0)); });
    for (Team &team : teams) {
      int64_t size = std::exchange(
          team.size, std::min(team.size, static_cast<int64_t>(llvm::PowerOf2Ceil(cluster))));
      gather(team, cluster, [&](size_t i, Index rank, Value live) {
        return read(tables[i], team.result * cluster + rank, b.both(receives, live));
      });
      team.size = size;
    }
  }

  void savePartial(kg::PartialOp partial, ArrayRef<Team> teams, size_t index) {
    for (const Team &team : teams)
      for (auto [field, value] : llvm::zip(partial.getFields(), team.states[index])) {
        Evaluator::Place place =
            evaluator.locatePartial(field, partial.getSubscripts(), team.point, split);
        b.store(value, place.pointer, place.offset, b.both(leads(team), team.point.back().live));
      }
  }

  void publish(Operation *op, ArrayRef<Team> teams, size_t index) {
    Value value = op->getResult(0);
    kg::Reduction kind =
        isa<kg::MergeOp>(op) ? cast<kg::MergeOp>(op).getKind() : cast<kg::ReduceOp>(op).getKind();
    auto resultOf = [&](const Team &team) {
      return reducers[index].result(team.states[index], kind);
    };
    if (!columns)
      return evaluator.provide(
          value, [result = resultOf(teams.front())](const Point &) { return result; });
    Value table = b.allocateShared(value.getType(), results);
    for (const Team &team : teams)
      b.store(resultOf(team), table, team.result, leads(team));
    evaluator.provide(value, [this, table, inner = inner](const Point &point) {
      Index position = x * layout.back().vector + (point[1].at.offset - origins[0][1].at.offset);
      return b.loadInvariant(table, position / inner, b.boolean(true));
    });
  }

  Kernel &kernel;
  Builder &b;
  Problem &problem;
  Evaluator evaluator;
  Layout layout;
  SmallVector<Sweep> sweeps;
  bool columns, clusterIsRunning = false;
  int64_t cluster, width, height;
  Index x, y;
  /// False for the threads that only fill the last warp.
  Value active;
  /// Which of the blocks that spread a sweep this is.
  Index split;
  Value arrivals;
  /// The thread's points before any sweep: one, or one for each of its positions in the slab.
  SmallVector<Point> origins;
  /// The block's results for each reduction of the current sweep.
  int64_t results = 0;
  Index firstResult;
  Axes slabKept;
  /// The points of the slab's reduced axes.
  int64_t reduced = 1;
  /// For the current sweep: slab positions per result, and how many of a thread's positions are
  /// sure to belong to the same result.
  int64_t inner = 1, together = 1;
  /// Those of the current sweep.
  SmallVector<Reducer> reducers;
};

/// A persistent loop: does the work of the blocks from `first` on, a grid apart, that have a needed
/// point.
void takeTurns(Kernel &kernel, Problem &problem, const Need &need, Index first) {
  Builder &b = kernel.b;
  Dim kept = layoutOf(problem.nest).front();
  Index limit = Evaluator(kernel, problem.free).clampedBound(need.bound, need.axis, {});
  Index points = kept.axes.front() == need.axis
                     ? limit * kernel.extent(ArrayRef(kept.axes).drop_front())
                     : kernel.extent(kept.axes);
  b.loop(first, divideCeil(points, kept.tile()) * kernel.schedule[Field::SP],
         b.index(b.pure<simt::BlockCountOp>()), [&](Index block) {
           ReduceLowering(kernel, problem, block).run();
           if (b.sharedBytes() > 0)
             b.emit<simt::BarrierOp>();
         });
}

} // namespace

Section lowerReduce(Kernel &kernel, Problem &problem) {
  // Unless told that one block per multiprocessor will do, ptxas uses each load before it issues
  // the next, to stay near 32 registers. Where few blocks fit anyway, it spills to fit one more.
  if ((kernel.schedule.kind == Kind::Rows && !ReduceShape(problem).hasLongStores()) ||
      kernel.settings.target.threadsPerMultiprocessor <= 1024)
    kernel.lowered->setAttr(simt::MinBlocksKey, kernel.b.getI64IntegerAttr(1));
  Layout layout = layoutOf(problem.nest);
  Index blocks = kernel.blocksAlong(layout.front()) *
                 (kernel.schedule[Field::SP] * kernel.schedule[Field::CL]);
  if (layout.back().role == kg::Role::Slab)
    blocks = blocks * kernel.blocksAlong(layout.back());
  return {blocks, [&kernel, &problem](Index block) {
            std::optional<Need> need = skippedBy(problem, kernel.schedule);
            // The kernel before may be writing the bound.
            if (need)
              kernel.waitForPredecessor();
            if (takesTurns(problem, kernel.schedule))
              return takeTurns(kernel, problem, *need, block);
            ReduceLowering(kernel, problem, block).run();
          }};
}

} // namespace kgen
