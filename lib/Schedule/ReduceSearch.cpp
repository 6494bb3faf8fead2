// Enumerates the schedules of the reduce family.
#include "kgen/Schedule/ReduceCost.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using llvm::divideCeilSigned;

namespace kgen {
namespace {

/// Whether the reductions that a split takes first keep all the kept axes, which their partials
/// name.
bool canSplit(Problem &problem) {
  Schedule split;
  split.set(Field::SP, 2);
  SmallVector<kg::ReduceOp> reductions = splitReductionsOf(problem, split);
  Axes missing = problem.structure.kept;
  for (kg::ReduceOp reduce : reductions)
    missing = subtract(missing, problem.free.of(reduce.getResult()));
  return problem.structure.stacked.empty() && (reductions.empty() || missing.empty());
}

class ReduceSearch {
public:
  ReduceSearch(Problem &problem, const Settings &settings, const Schedule &given, Contest &contest)
      : shape(problem), work(problem, shape), settings(settings), target(settings.target),
        given(given), contest(contest), isSplittable(canSplit(problem)) {}

  void run() {
    // Rows that are contiguous and long enough need no slab.
    bool strided = !shape.slabKept.empty() && !shape.slabHasRows &&
                   (shape.slabReduced.empty() || work.length > countOf(shape.slabReduced));
    if (given.kind == Kind::Columns && shape.slabKept.empty())
      return contest.refuse("columns needs data that is contiguous along a kept axis");
    if (given.kind == Kind::Rows && work.isStacked)
      return contest.refuse("reductions that keep different axes need columns");
    if (given.kind ? given.kind == Kind::Columns : strided || work.isStacked)
      offerColumns();
    if (given.kind ? given.kind == Kind::Rows : !contest.best && !work.isStacked)
      offerRows();
  }

private:
  void offerRows() {
    int64_t width = 1;
    for (auto [sweep, leader] : llvm::zip(shape.sweeps, shape.leaders))
      if (Axes axes = shape.sweptAxes(sweep, Kind::Rows);
          leader && shape.isLong(sweep) && (axes.empty() || !sweep.boundAlong(axes.back())))
        width = std::max(width, shape.widthOf(*leader, axes, 8));
    // A wider operand would take two loads a vector, each of which uses half of every sector.
    if (work.storeSweeps == 0)
      width = std::min(width, 16 / work.widestBytes);
    width = given.lookup(Field::V).value_or(width);
    int64_t vectors = divideCeilSigned(std::max(work.length, work.partials), width);
    for (int64_t tx : given.choices(Field::TX, {128, 256, 512, 1024, 64, 32, 16, 8, 4, 2, 1})) {
      int64_t ty = given.lookup(Field::TY).value_or(std::max<int64_t>(128 / tx, 1));
      if (!llvm::isPowerOf2_64(tx) && tx % target.lanes != 0)
        contest.refuse(llvm::formatv(
            "TX must be a power of two or a multiple of {0} for rows, not {1}", target.lanes, tx));
      else if (tx < 2 * vectors || given.lookup(Field::TX))
        offerSpreads(Kind::Rows, width, tx, ty, divideCeilSigned(work.kept, ty),
                     divideCeilSigned(work.length, width * tx));
    }
  }

  void offerColumns() {
    Axes slab = unite(shape.slabKept, shape.slabReduced);
    int64_t width = given.lookup(Field::V).value_or(shape.widthOf(shape.dominant, slab, 8));
    int64_t inner = countOf(shape.slabReduced), unit = std::lcm(inner, width) / width;
    int64_t vectors = std::max<int64_t>(divideCeilSigned(work.slab, width), 1);
    int64_t rows = std::max<int64_t>(work.length / inner, 1);
    // A wider slab streams no better, and leaves each thread more results to gather.
    constexpr int64_t WidestSlab = 48;
    SmallVector<int64_t> widths;
    for (int64_t tx = unit;
         tx <= 1024 && (tx < std::min(2 * vectors, WidestSlab) || widths.empty()); tx *= 2)
      widths.push_back(tx);
    if (vectors < WidestSlab && vectors % unit == 0 && !llvm::is_contained(widths, vectors))
      widths.push_back(vectors);
    int64_t outer = std::max<int64_t>(work.kept / work.columns, 1);
    // But a thread that sweeps alone gathers nothing, and short sweeps then need wide blocks.
    constexpr int64_t LongestAlone = 16, WidestAlone = 256;
    bool isShort = inner == 1 && rows <= LongestAlone && work.partials == 0 &&
                   vectors >= WidestSlab &&
                   outer * vectors >= int64_t{1024} * target.multiprocessors;
    if (isShort && !given.lookup(Field::TY)) {
      int64_t blocks = divideCeilSigned(vectors, WidestAlone);
      widths = {
          static_cast<int64_t>(llvm::alignTo(divideCeilSigned(vectors, blocks), target.lanes))};
    }
    if (widths.empty())
      contest.refuse(llvm::formatv("a slab would need {0} threads; the limit is 1024", unit));

    for (int64_t tx : given.choices(Field::TX, widths)) {
      if (tx % unit != 0) {
        contest.refuse(llvm::formatv(
            "TX * V must be a multiple of the {0} reduced elements in a slab", inner));
        continue;
      }
      SmallVector<int64_t> heights;
      for (int64_t ty = 1; ty * tx <= 1024 && ty < 2 * rows; ty *= 2)
        if (ty * tx >= 96 || ty >= rows)
          heights.push_back(ty);
      if (isShort && tx >= WidestSlab)
        heights = {1};
      for (int64_t ty : given.choices(Field::TY, heights))
        offerSpreads(Kind::Columns, width, tx, ty, outer * divideCeilSigned(vectors, tx),
                     divideCeilSigned(rows, ty));
    }
  }

  /// `units` blocks have independent work, and each of their threads has `depth` vectors of it.
  void offerSpreads(Kind kind, int64_t width, int64_t tx, int64_t ty, int64_t units,
                    int64_t depth) {
    SmallVector<int64_t> splits = {1}, clusters = {1};
    for (int64_t sp = 2;
         sp <= std::min<int64_t>(depth, 1024) && work.reduceSweeps > 0 && isSplittable; sp *= 2)
      splits.push_back(sp);
    // With nothing to exchange, any number of blocks will do.
    for (int64_t each = 1;
         each <= 32 && each < depth && work.reduceSweeps == 0 && work.storeSweeps > 0; each *= 2)
      splits.push_back(std::min<int64_t>(divideCeilSigned(depth, each), 1 << 24));
    for (int64_t cl = 2;
         cl <= std::min<int64_t>(target.clusterLimit, depth) && work.reduceSweeps > 0; cl *= 2)
      clusters.push_back(cl);

    for (int64_t sp : given.choices(Field::SP, splits))
      for (int64_t cl : given.choices(Field::CL, sp > 1 ? ArrayRef<int64_t>(1) : clusters)) {
        int64_t own = divideCeilSigned(depth, sp * cl),
                most = width * work.elementBytes < 8 ? 16 : 8;
        SmallVector<int64_t> unrolls = {std::min<int64_t>(own, most / 2)};
        if (own > most / 2 && own <= most)
          unrolls.push_back(own);
        if (own > most && kind == Kind::Rows && work.storeSweeps == 0 &&
            work.widestBytes > work.elementBytes)
          unrolls.push_back(most);
        if (own > most / 2 && work.loads > 1)
          unrolls.push_back(most / 4);
        for (int64_t u : given.choices(Field::U, unrolls)) {
          Schedule schedule = given;
          schedule.kind = kind;
          for (auto [field, value] : {std::pair{Field::V, width},
                                      {Field::U, u},
                                      {Field::TX, tx},
                                      {Field::TY, ty},
                                      {Field::SP, sp},
                                      {Field::CL, cl}})
            schedule.set(field, value);
          if (Refusal refusal = check(schedule); !refusal.empty())
            contest.refuse(refusal);
          else
            contest.offer(schedule, costOf(schedule, units, depth));
        }
      }
  }

  Refusal check(const Schedule &s) const {
    if (!llvm::isPowerOf2_64(s[Field::V]))
      return llvm::formatv("V must be a power of two, not {0}", s[Field::V]);
    if (int64_t threads = s[Field::TX] * s[Field::TY]; threads > 1024)
      return llvm::formatv("a block would have {0} threads; the limit is 1024", threads);
    if (s[Field::CL] > target.clusterLimit && target.clusterLimit > 1)
      return llvm::formatv("CL is {0}, but this device has room for clusters of only {1}",
                           s[Field::CL], target.clusterLimit);
    if (s[Field::CL] > target.clusterLimit)
      return llvm::formatv("CL is {0}, but {1} has no clusters", s[Field::CL], target.name);
    if (s[Field::CL] > 1 && s[Field::SP] > 1)
      return "only one of SP and CL can be more than 1";
    if (s[Field::SP] > 1 && !isSplittable)
      return "SP must be 1 for reductions that keep different axes";
    if (sharedBytesOf(work, s) > target.sharedBytesPerBlock)
      return llvm::formatv("it needs {0} bytes of shared memory; {1} has {2}",
                           sharedBytesOf(work, s), target.name, target.sharedBytesPerBlock);
    return {};
  }

  /// A split is followed by a launch for each further sweep, whose schedule is yet to be chosen.
  double costOf(const Schedule &s, int64_t units, int64_t depth) const {
    int64_t spread = s[Field::SP] * s[Field::CL], own = divideCeilSigned(depth, spread);
    if (s[Field::SP] == 1 || work.reduceSweeps == 0)
      return reduceCost(work, s, units * spread, own, settings);
    double last = INFINITY;
    Schedule next = s;
    for (int64_t unroll : {2, 4}) {
      next.set(Field::U, unroll);
      int64_t blocks = units * (work.storeSweeps > 0 ? divideCeilSigned(depth, unroll) : 1);
      last = std::min(last, reduceCost(work.secondHalf(spread), next, blocks,
                                       work.storeSweeps > 0 ? unroll : 1, settings));
    }
    return work.reduceSweeps * reduceCost(work.firstHalf(), s, units * spread, own, settings) +
           last;
  }

  ReduceShape shape;
  ReduceWork work;
  const Settings &settings;
  const Target &target;
  const Schedule &given;
  Contest &contest;
  bool isSplittable;
};

} // namespace

void offerReduce(Problem &problem, const Settings &settings, const Schedule &given,
                 Contest &contest) {
  ReduceSearch(problem, settings, given, contest).run();
}

} // namespace kgen
