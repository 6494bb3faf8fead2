// Distributes reduce nests.
//
// Each sweep goes through the same steps. Threads accumulate their own points (Sweeper.h). A *team*
// of lanes then gathers the states of one kept point: in `rows` these are the threads that swept
// it, and in `columns` the block regroups through shared memory. Blocks of a cluster exchange their
// teams' states. At last the team saves its partial, or makes the result known to the later sweeps.
#include "Sweeper.h"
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

class ReduceLowering : Sweeper {
public:
  ReduceLowering(Kernel &kernel, Problem &problem, Index block) : Sweeper(kernel, problem, block) {}

  void run() {
    if (cluster > 1)
      setUpCluster();
    start();
    for (const Sweep &sweep : sweeps)
      sweep.stores() ? store(sweep) : reduce(sweep);
    awaitCluster();
  }

private:
  Index lane() const { return kernel.thread % kernel.lanes; }

  /// Which of `ops` has the state that gives the result of `op`. A mean shares its variance's.
  static size_t stateIndexOf(Operation *op, const Sweep &sweep, ArrayRef<Operation *> ops) {
    Operation *variance = varianceBeside(op, sweep.ops);
    return llvm::find(ops, variance ? variance : op) - ops.begin();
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
    if (sweepsAlone(sweep))
      return keep(sweep, ops, accumulate(sweep, ops));
    SmallVector<Team> teams = sweep.merges() ? merge(ops)
                              : columns      ? gatherColumns(sweep, accumulate(sweep, ops))
                                             : gatherRows(accumulate(sweep, ops).front());
    if (cluster > 1 && dimOf(sweep).blocks > 1)
      exchange(sweep, teams);

    bool published = false;
    for (Operation *op : sweep.ops) {
      size_t index = stateIndexOf(op, sweep, ops);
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

  /// Whether each thread has all the terms of its own results, so that nothing is gathered.
  bool sweepsAlone(const Sweep &sweep) const {
    return columns && height == 1 && reduced == 1 && cluster == 1 &&
           kernel.schedule[Field::SP] == 1 && !sweep.merges();
  }

  void keep(const Sweep &sweep, ArrayRef<Operation *> ops, const Runs &runs) {
    for (Operation *op : sweep.ops) {
      size_t index = stateIndexOf(op, sweep, ops);
      auto own = llvm::map_to_vector(runs, [&](ArrayRef<State> states) {
        return reducers[index].result(states[index], cast<kg::ReduceOp>(op).getKind());
      });
      evaluator.provide(op->getResult(0), [this, own](const Point &point) {
        return own[point[1].at.offset - origins[0][1].at.offset];
      });
    }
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
      team.states.push_back(reducers[i].acrossLanes(own, lane(), team.size, kernel.lanes));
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
      state = reducer.acrossLanes(state, lane(), std::min(width, kernel.lanes), kernel.lanes);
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

  bool clusterIsRunning = false;
  Value arrivals;
  /// For the current sweep: the block's results for each reduction, and slab positions per result.
  int64_t results = height, inner = 1;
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
  else if (holdsMany(kernel, problem))
    kernel.lowered->setAttr(
        simt::MinBlocksKey,
        kernel.b.getI64IntegerAttr(std::max<int64_t>(
            kernel.settings.target.registersPerMultiprocessor / (kernel.threads * PackedRegisters),
            1)));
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
