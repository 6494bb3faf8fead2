// Distributes scan nests.
//
// A step scans one tile of a row. Each thread scans its own vectors, the lanes of a warp scan the
// vectors' totals by shuffles, and the warps pass theirs through shared memory. The tile's total is
// carried to the next step. Nothing is ever subtracted.
#include "kgen/Lowering/Evaluator.h"

using namespace mlir;

namespace kgen {
namespace {

class ScanLowering {
public:
  ScanLowering(Kernel &kernel, Problem &problem)
      : kernel(kernel), b(kernel.b), evaluator(kernel, problem.free),
        stores(problem.structure.stores), scan(problem.structure.scan),
        rows(layoutOf(problem.nest)[0]), swept(layoutOf(problem.nest)[1]),
        reducer(b, scan.getKind(), scan.getType(), {}), nothing(reducer.emptyAccumulator()[0]),
        x(kernel.thread % swept.threads), warps(swept.threads / kernel.lanes) {}

  static Index segmentsOf(Kernel &kernel, kg::ScanOp scan) {
    auto segment = static_cast<int64_t>(scan.getSegment());
    return segment ? divideCeil(kernel.extent(scan.getAxis()), segment) : kernel.b.index(1);
  }

  void run(Index block) {
    auto segment = static_cast<int64_t>(scan.getSegment());
    Index first = takeDigit(block, kernel.blocksAlong(rows)) * rows.tile() +
                  kernel.thread / swept.threads * rows.vector;
    Index from = block * segment, length = kernel.extent(swept.axes);
    limit = segment % swept.tile() == 0 ? length : minimum(length, from + segment);
    kernel.waitForPredecessor();

    SmallVector<Point> starts;
    Builder::Values carried;
    for (int64_t v = 0; v < rows.vector; ++v) {
      origins.push_back({{rows.axes, first + v, first + v < kernel.extent(rows.axes)}});
      starts.push_back(extend(origins.back(), {swept.axes, from, from < length, true}));
      carried.push_back(scan.getStart() ? evaluator.at(scan.getStart(), starts.back()) : nothing);
    }
    if (warps > 1)
      table = b.allocateShared(scan.getType(), swept.unroll * warps * rows.threads);
    Index steps = segment ? b.index(llvm::divideCeilSigned(segment, swept.tile()))
                          : divideCeil(length, swept.tile());
    if (steps.isConstant() && steps.offset == 1)
      carried = step(from, carried);
    else
      carried = b.loop(b.index(0), steps, b.index(1), carried, [&](Index at, ValueRange before) {
        Builder::Values after =
            step(from + (scan.getReverse() ? steps - (at + 1) : at) * swept.tile(), before);
        if (table)
          b.emit<simt::BarrierOp>();
        return after;
      });
    if (scan.getTotal())
      store(starts, carried, b.isZero(x));
  }

private:
  Value join(Value earlier, Value later, Value live = {}) {
    return reducer.absorb({earlier}, {later}, live ? live : b.boolean(true), b.boolean(false))[0];
  }

  /// The thread's points in the tile at `start`, with the rows innermost, in the scan's order.
  SmallVector<Point> pointsOf(Index start) {
    SmallVector<Point> points;
    auto turned = [&](int64_t place, int64_t count) {
      return scan.getReverse() ? count - 1 - place : place;
    };
    start = start + (scan.getReverse() && swept.threads > 1 ? x ^ b.index(swept.threads - 1) : x) *
                        swept.vector;
    for (int64_t u = 0; u < swept.unroll; ++u)
      for (int64_t v = 0; v < swept.vector; ++v)
        for (const Point &origin : origins) {
          Index at = start + (turned(u, swept.unroll) * swept.threads * swept.vector +
                              turned(v, swept.vector));
          points.push_back(extend(origin, {swept.axes, at, at < limit, true}));
        }
    return points;
  }

  /// For each vector of a thread, the reduction of the earlier threads' vectors and that of all.
  struct Neighbours {
    SmallVector<Value> earlier, all;
  };

  Neighbours acrossThreads(ArrayRef<Value> totals) {
    // Each thread adds up the totals of so many warps sooner than shuffles would.
    constexpr int64_t FewWarps = 8;
    int64_t team = std::min(swept.threads, kernel.lanes);
    Index lane = kernel.thread % kernel.lanes, member = x % team;
    Index entries = kernel.thread / swept.threads * (swept.unroll * warps), warp = x / team;
    auto fromBelow = [&](Value value, int64_t distance) {
      Value other =
          b.emit<simt::ShuffleOp>(value, (lane + (kernel.lanes - distance)) % kernel.lanes);
      return b.select(member < distance, nothing, other);
    };
    auto scanLanes = [&](Value running, int64_t count) {
      for (int64_t distance = 1; distance < count; distance *= 2)
        running = join(fromBelow(running, distance), running);
      return running;
    };
    Neighbours found;
    for (auto [u, total] : llvm::enumerate(totals)) {
      Value running = scanLanes(total, team);
      found.earlier.push_back(team > 1 && !scan.getTotal() ? fromBelow(running, 1) : nothing);
      if (table)
        b.store(running, table, entries + warp + static_cast<int64_t>(u) * warps,
                b.equal(member, b.index(team - 1)));
      else
        found.all.push_back(
            team > 1 ? b.emit<simt::ShuffleOp>(running, lane / team * team + (team - 1)) : running);
    }
    if (!table)
      return found;
    b.emit<simt::BarrierOp>();
    for (auto [u, earlier] : llvm::enumerate(found.earlier)) {
      Value all = nothing, before = nothing;
      auto totalOf = [&](Index other) {
        return b.load(table, entries + other + static_cast<int64_t>(u) * warps, b.boolean(true));
      };
      if (warps > FewWarps) {
        Value running = scanLanes(totalOf(lane % warps), warps);
        before = b.emit<simt::ShuffleOp>(fromBelow(running, 1), warp);
        all = b.emit<simt::ShuffleOp>(running, b.index(warps - 1));
      }
      for (int64_t other = 0; warps <= FewWarps && other < warps; ++other) {
        before = b.select(b.equal(warp, b.index(other)), all, before);
        all = join(all, totalOf(b.index(other)));
      }
      earlier = join(before, earlier);
      found.all.push_back(all);
    }
    return found;
  }

  Builder::Values step(Index start, ValueRange before) {
    SmallVector<Point> points = pointsOf(start);
    evaluator.evaluate(evaluator.loadsOf(scan.getValue()), points);
    if (!scan.getTotal())
      evaluator.evaluate(evaluator.loadsOf(operandsOf(stores)), points);
    SmallVector<Value> results(points.size());
    Builder::Values carried(before);
    for (int64_t row = 0; row < rows.vector; ++row) {
      auto place = [&](int64_t u, int64_t v) { return (u * swept.vector + v) * rows.vector + row; };
      SmallVector<Value> totals(swept.unroll);
      for (int64_t u = 0; u < swept.unroll; ++u)
        for (int64_t v = 0; v < swept.vector; ++v) {
          const Point &point = points[place(u, v)];
          Value earlier = v > 0 ? totals[u] : nothing;
          totals[u] = join(earlier, evaluator.at(scan.getValue(), point), point.back().live);
          results[place(u, v)] = scan.getExclusive() ? earlier : totals[u];
        }
      Neighbours others = acrossThreads(totals);
      for (int64_t u = 0; u < swept.unroll; ++u) {
        Value offset = join(carried[row], others.earlier[u]);
        for (int64_t v = 0; v < swept.vector; ++v)
          results[place(u, v)] = join(offset, results[place(u, v)]);
        carried[row] = join(carried[row], others.all[u]);
      }
    }
    if (!scan.getTotal())
      store(points, results, b.boolean(true));
    return carried;
  }

  void store(ArrayRef<Point> points, ArrayRef<Value> results, Value allowed) {
    DenseMap<std::pair<int64_t, int64_t>, Value> found;
    auto keyOf = [](const Point &point) {
      return std::pair(point[0].at.offset, point[1].at.offset);
    };
    for (auto [point, result] : llvm::zip(points, results))
      found[keyOf(point)] = result;
    evaluator.provide(scan, [found, keyOf](const Point &point) { return found.at(keyOf(point)); });
    // In the order of memory, so that neighbours join in vectors.
    SmallVector<Point> sorted(points);
    llvm::sort(sorted, [](const Point &a, const Point &c) {
      return std::pair(a[1].at.offset, a[0].at.offset) < std::pair(c[1].at.offset, c[0].at.offset);
    });
    evaluator.store(stores, sorted, allowed);
  }

  Kernel &kernel;
  Builder &b;
  Evaluator evaluator;
  ArrayRef<Operation *> stores;
  kg::ScanOp scan;
  Dim rows, swept;
  Reducer reducer;
  /// The reduction of no terms.
  Value nothing;
  /// The thread's place among those that scan a row, and the whole warps that they make.
  Index x;
  int64_t warps;
  Index limit;
  SmallVector<Point> origins;
  /// The warps' totals, if a row has several.
  Value table;
};

} // namespace

Section lowerScan(Kernel &kernel, Problem &problem) {
  // Or ptxas uses each load before it issues the next, to stay near 32 registers.
  kernel.lowered->setAttr(simt::MinBlocksKey, kernel.b.getI64IntegerAttr(1));
  return {kernel.blocksAlong(layoutOf(problem.nest)[0]) *
              ScanLowering::segmentsOf(kernel, problem.structure.scan),
          [&kernel, &problem](Index block) { ScanLowering(kernel, problem).run(block); }};
}

} // namespace kgen
