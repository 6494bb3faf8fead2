#include "kgen/Schedule/ReduceCost.h"

#include "kgen/Analysis/Range.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using llvm::divideCeilSigned;

namespace kgen {
namespace {

double real(int64_t value) { return static_cast<double>(value); }

/// The serial steps in which a team gathers states from shared memory, and partials from global
/// memory.
struct Gathering {
  Gathering(const ReduceWork &work, const Schedule &s, int64_t threads, int64_t lanes) {
    if (s.kind == Kind::Rows) {
      partials = real(divideCeilSigned(work.partials, std::min(s[Field::TX], lanes)));
      exchanged = real(s[Field::TY]);
      return;
    }
    auto steps = [&](int64_t inner, int64_t entries) {
      int64_t results = s[Field::TX] * s[Field::V] / inner;
      int64_t team = std::min<int64_t>(
          lanes, llvm::bit_floor<uint64_t>(std::max<int64_t>(threads / results, 1)));
      return real(divideCeilSigned(entries, team) * divideCeilSigned(results * team, threads));
    };
    exchanged = real(s[Field::TX] * s[Field::V]) / real(work.isStacked ? 1 : work.inner);
    int64_t runs = work.inner / std::gcd(work.inner, s[Field::V]);
    partials = steps(work.inner, work.partials);
    if (work.reduceSweeps > 0)
      states = work.isStacked ? steps(1, s[Field::TY]) : steps(work.inner, s[Field::TY] * runs);
    if (work.hasShortSweep)
      states += steps(work.inner, runs);
  }

  double states = 0, partials = 0;
  /// The states that a block of a cluster has for the others.
  double exchanged = 0;
};

} // namespace

ReduceWork::ReduceWork(Problem &problem, const ReduceShape &shape)
    : elementBytes(shape.dominant.type().getElementBytes()),
      inner(std::max<int64_t>(countOf(shape.slabReduced), 1)),
      isStacked(!problem.structure.stacked.empty()), isCrowded(shape.isCrowded) {
  const Axes &order = shape.order;
  isRagged = llvm::any_of(order,
                          [&](Value axis) {
                            return !extentOf(axis).isStatic() &&
                                   !llvm::is_contained(problem.structure.kept, axis);
                          }) ||
             !extentOf(problem.nest.getContext(), shape.slabKept).isStatic();
  kept = std::max<int64_t>(nominal(problem.structure.kept), 1);
  columns = std::max<int64_t>(nominal(shape.slabKept), 1);
  slab = nominal(shape.slabKept) * countOf(shape.slabReduced);
  length = 1;
  for (const Sweep &sweep : shape.sweeps) {
    int64_t own = nominal(sweep.axes, /*areKept=*/false);
    // Ranges are uneven, so they are planned for the next power of four.
    if (std::optional<int64_t> typical = typicalLengthOf(sweep.ops.front(), problem.free);
        typical && !shape.isInvariant) {
      int64_t power = 4;
      while (power < std::min(*typical, own))
        power *= 4;
      own = std::min(own, power);
    }
    length = std::max(length, own * (sweep.isStacked ? shape.stacked : 1));
  }

  for (const Access &access : accessesOf(problem.nest)) {
    Axes own = shape.orderOf(access), ownKept = intersect(own, problem.structure.kept);
    bool follows = !order.empty() && llvm::is_contained(own, order.back());
    double bytes =
        real(nominal(ownKept)) *
        real(nominal(subtract(own, ownKept), /*areKept=*/false) * access.type().getElementBytes());
    // A gather reads a row for each term.
    if (access.op == shape.dominant.op && access.isIrregular() && !access.writes())
      bytes = std::max(bytes, real(kept) * real(length * access.type().getElementBytes()));
    if (follows)
      widestBytes = std::max<int64_t>(widestBytes, access.type().getElementBytes());
    if (isa<kg::MergeOp>(access.op))
      partials = access.type().getShape().back().getFactor();
    else if (own.size() < order.size())
      sideLoads += !access.writes() && follows;
    else if (access.writes())
      written += bytes;
    else
      read += bytes, ++loads;
  }
  for (const Sweep &sweep : shape.sweeps) {
    for (Operation *op : sweep.ops)
      if (auto reduce = dyn_cast<kg::ReduceOp>(op)) {
        for (Type field : stateOf(reduce.getKind(), reduce.getValue().getType()))
          stateBytes += field.getIntOrFloatBitWidth() / 8;
        stateBytes += needsResidue(reduce) ? 4 : 0;
      }
    reductions += sweep.stores() ? 0 : std::ssize(sweep.ops);
    if (!shape.isLong(sweep)) {
      hasShortSweep |= !sweep.stores() && !sweep.merges();
      continue;
    }
    ++(sweep.stores() ? storeSweeps : reduceSweeps);
    auto isDone = [](Value value) {
      return value.getDefiningOp() && isMajor(value.getDefiningOp());
    };
    for (Operation *op : sliceOf(sweep.ops, isDone))
      if (!isa<kg::AxisOp>(op) && subtract(order, problem.free.of(op->getOperands())).empty()) {
        (sweep.stores() ? storeOps : reduceOps) += instructionsFor(op);
        hasCostly |= !sweep.stores() && !isMajor(op) && isCostly(op);
      }
  }
}

int64_t ReduceWork::nominal(ArrayRef<Value> axes, bool areKept) const {
  constexpr int64_t NominalRows = 64, ShortestSweep = 4, FewestKept = 16;
  auto isRows = [&](Value axis) { return areKept && axis.getDefiningOp()->hasAttr(kg::RowsKey); };
  if (llvm::any_of(axes, isRows))
    return NominalRows * countOf(llvm::filter_to_vector(axes, std::not_fn(isRows)));
  int64_t count = countOf(axes);
  if (!isRagged || llvm::all_of(axes, [](Value axis) { return extentOf(axis).isStatic(); }))
    return count;
  // The nearest power of four.
  int64_t power = areKept ? FewestKept : ShortestSweep;
  while (count > 2 * power)
    power *= 4;
  return power;
}

ReduceWork ReduceWork::firstHalf() const {
  ReduceWork half = *this;
  half.reduceSweeps = 1;
  half.reduceOps /= reduceSweeps;
  half.storeSweeps = half.storeOps = 0;
  half.written = 0;
  return half;
}

ReduceWork ReduceWork::secondHalf(int64_t count) const {
  ReduceWork half = *this;
  half.reduceSweeps = half.reduceOps = 0;
  half.read *= storeSweeps > 0;
  half.partials = count;
  return half;
}

int64_t sharedBytesOf(const ReduceWork &work, const Schedule &s) {
  int64_t threads = s[Field::TX] * s[Field::TY], results = s[Field::TY], states = threads / 32;
  if (s.kind == Kind::Columns) {
    int64_t inner = work.isStacked ? 1 : work.inner;
    results = s[Field::TX] * s[Field::V] / inner;
    states = threads * s[Field::V] / std::gcd(inner, s[Field::V]);
  }
  return (states + results * s[Field::CL] + 8) * work.stateBytes +
         (results + 3) * work.reductions * 8 + 32;
}

double reduceCost(const ReduceWork &work, const Schedule &s, int64_t blocks, int64_t depth,
                  const Settings &settings) {
  const Target &target = settings.target;
  const CostConstants &c = settings.costs;
  auto threads = static_cast<int64_t>(llvm::alignTo(s[Field::TX] * s[Field::TY], target.lanes));
  bool columns = s.kind == Kind::Columns, reduces = work.reduceSweeps > 0,
       stores = work.storeSweeps > 0;
  int64_t unroll = std::clamp<int64_t>(depth, 1, s[Field::U]);
  double steps = real(divideCeilSigned(depth, unroll)), held = real(unroll * s[Field::V]);
  double loads = real(std::max<int64_t>(work.loads, 1)), side = columns ? 0 : real(work.sideLoads);
  double levels = std::max(work.reduceSweeps, 1);
  double passes = steps == 1 ? 1 : std::max(work.reduceSweeps + work.storeSweeps, 1);

  // Data that is stored in the step that loads it tends to be held as f32, and not packed.
  double packed = real(std::max<int64_t>(work.elementBytes, 2)) / 4;
  double registers =
      (columns ? c.reduceRegsColumns + c.reduceRegsStore * stores + c.reduceRegsLoad * loads
               : c.reduceRegsRows) +
      held *
          (loads * (steps == 1 && stores ? c.reduceRegsKeptElement + c.reduceRegsKeptWord * packed
                                         : c.reduceRegsWord * packed) +
           c.reduceRegsSideWord * packed * side +
           c.reduceRegsStacked * (work.isStacked && steps == 1));
  // ptxas can do with fewer registers, unless the data is packed already.
  double slack = c.reduceRegsSlack;
  if (columns && work.isCrowded && steps == 1 && reduces && stores) {
    slack = work.hasCostly ? slack : std::min(slack, 1.0);
    registers = c.reduceRegsCrowded + c.reduceRegsLoad * loads +
                held * (c.reduceRegsCrowdedWord * loads * packed +
                        c.reduceRegsCrowdedCostly * work.hasCostly);
  }
  double most = std::min(255.0, real(target.registersPerMultiprocessor) / real(threads));
  double spills = std::max(1.0, registers / most / slack);
  registers = std::min(std::ceil(registers / 8), std::floor(most / 8)) * 8;
  double occupancy = std::clamp(
      std::floor(std::min({real(target.threadsPerMultiprocessor) / real(threads),
                           target.registersPerMultiprocessor / (registers * real(threads)),
                           real(target.sharedBytesPerBlock) / real(sharedBytesOf(work, s))})),
      1.0, 32.0);

  // Large clusters leave some multiprocessors out. A last, partial round costs most of a whole one.
  auto rounds = [&](double exact) {
    return std::max(1.0, exact + c.reduceWaveTailShare * (std::ceil(exact) - exact));
  };
  double each =
      real(blocks) / (target.multiprocessors * (s[Field::CL] > 2 ? c.reduceWaveClusterShare : 1));
  double waves = each / occupancy, filled = std::min(waves, 1.0);

  // Data that is read again comes from L2 if little else has passed through in between.
  double between = reduces ? (work.read + work.written) / std::max(waves, 1.0) : work.read;
  double again = c.reduceMemoryHitShare +
                 (1 - c.reduceMemoryHitShare) *
                     std::clamp((between / real(target.l2Bytes) - c.reduceMemoryL2Share) *
                                    c.reduceMemoryMissSlope,
                                0.0, 1.0);
  double traffic = work.written + work.read * (reduces ? 1 + (passes - 1) * again : again);
  double run = real(s[Field::TX] * s[Field::V] * work.elementBytes);
  bool whole = columns ? s[Field::TX] * s[Field::V] >= work.slab : run >= 128 || depth == 1;
  double memory = traffic * (whole ? 1 : 1 + c.reduceMemoryRunWaste / run) /
                  (c.reduceMemoryRate * target.bytesPerMicrosecond * target.multiprocessors);
  double port =
      rounds(each) * (work.written + work.read * passes) / real(blocks) / c.reduceMemoryPortRate;

  Gathering gathering(work, s, threads, target.lanes);
  double issue = rounds(each) * real(threads) / 128 *
                 (steps * held * (work.reduceOps + work.storeOps) + c.reduceIssueFixed +
                  c.reduceIssueLevel * levels +
                  c.reduceIssueGather * (gathering.states + gathering.partials)) /
                 c.reduceIssueRate;
  // Without a reduction to wait for, the loads overlap the previous kernel.
  double chain = (reduces ? c.reduceLatencyStep + c.reduceLatencyRepeat * (passes - 1)
                          : c.reduceLatencyStore) *
                     steps +
                 levels * (c.reduceLatencyState * gathering.states +
                           c.reduceLatencyCluster * (s[Field::CL] > 1)) +
                 c.reduceLatencyPartial * gathering.partials;
  if (double cluster = real(s[Field::CL]); cluster > 1)
    chain += c.reduceLatencyExchange * gathering.exchanged *
             std::pow(cluster, stores ? c.reduceLatencyAllPower : c.reduceLatencyOnePower);

  double overlapped = 0;
  for (double term : {memory, port, issue, rounds(waves) * chain})
    overlapped += std::pow(term, c.reduceTotalNorm);
  // Few and large blocks leave a multiprocessor idle at their barriers.
  double stalls = 1 + c.reduceStallThreads * real(threads) / 256 +
                  (reduces ? c.reduceStallAlone : c.reduceStallAloneStore) * filled / occupancy;
  if (s[Field::CL] > 1)
    stalls += c.reduceStallAloneCluster * filled / occupancy +
              c.reduceStallLargeCluster * (threads > 512) +
              c.reduceStallSideCluster * side * (steps == 1);
  // So do loops, and unrolling beyond what the registers hold well.
  stalls += c.reduceStallUnroll * (unroll > 4) * (columns + side * stores);
  if (steps > 1)
    stalls +=
        c.reduceStallStoreLoop * !reduces + c.reduceStallUnrollLoads * (unroll > 2 && loads > 1);
  return c.reduceTotalLaunch +
         std::pow(overlapped, 1 / c.reduceTotalNorm) * stalls * spills * spills;
}

} // namespace kgen
