// Enumerates and ranks the schedules of the reduce family.
#include "kgen/Schedule/Reduce.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using llvm::divideCeilSigned;

namespace kgen {
namespace {

/// What the cost of a reduce nest depends on, whatever the schedule.
struct Work {
  Work(Problem &problem, const ReduceShape &shape) {
    kept = std::max<int64_t>(countOf(problem.structure.kept), 1);
    length = std::max<int64_t>(shape.longest, 1);
    elementBytes = shape.dominant.type().getElementBytes();
    for (const Access &access : accessesOf(problem.nest))
      if (access.bytes() * 16 >= shape.dominant.bytes() && !isa<kg::MergeOp>(access.op))
        (access.writes() ? written : read) += static_cast<double>(access.bytes()),
            loads += !access.writes();
    for (const Sweep &sweep : shape.sweeps) {
      if (shape.isLong(sweep))
        ++(sweep.stores() ? storeSweeps : reduceSweeps);
      for (Operation *op : sweep.ops) {
        if (auto reduce = dyn_cast<kg::ReduceOp>(op))
          stateBytes += 8 * std::ssize(stateOf(reduce.getKind(), op->getResult(0).getType())) /
                        (reduce.getValue().getType().isInteger(64) ? 1 : 2);
        if (auto merge = dyn_cast<kg::MergeOp>(op))
          shares = Access::of(op)->type().getShape().back().getFactor();
      }
    }
  }

  int64_t kept, length, elementBytes, loads = 0, stateBytes = 0, shares = 0;
  int reduceSweeps = 0, storeSweeps = 0;
  double read = 0, written = 0;
};

class ReduceSearch {
public:
  ReduceSearch(Problem &problem, const Settings &settings, const Schedule &given, Contest &contest)
      : shape(problem), work(problem, shape), target(settings.target), given(given),
        contest(contest) {
    // The order of a sum must then depend on its own length alone.
    if (settings.batchInvariant)
      work.read = work.read / static_cast<double>(work.kept) * 64,
      work.written = work.written / static_cast<double>(work.kept) * 64, work.kept = 64;
  }

  void run() {
    // Rows that are contiguous and long enough need no slab.
    Axes order = shape.dominant.memoryOrder();
    bool strided = !shape.slabKept.empty() &&
                   (shape.slabReduced.empty() || work.length > countOf(shape.slabReduced));
    if (given.kind == Kind::Columns && shape.slabKept.empty())
      return contest.refuse("columns needs data that is contiguous along a kept axis");
    if (given.kind ? given.kind == Kind::Columns : strided)
      offerColumns();
    if (given.kind ? given.kind == Kind::Rows : !contest.best)
      offerRows();
  }

private:
  void offerRows() {
    int64_t width = 1;
    for (auto [sweep, leader] : llvm::zip(shape.sweeps, shape.leaders))
      if (leader && shape.isLong(sweep))
        width = std::max(width, vectorWidth(*leader, shape.sweptAxes(sweep, Kind::Rows)));
    width = given.lookup(Field::V).value_or(std::min<int64_t>(width, 8));
    int64_t vectors = divideCeilSigned(std::max(work.length, work.shares), width);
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
    int64_t width =
        given.lookup(Field::V).value_or(std::min<int64_t>(vectorWidth(shape.dominant, slab), 8));
    int64_t inner = countOf(shape.slabReduced), unit = std::lcm(inner, width) / width;
    int64_t vectors = std::max<int64_t>(divideCeilSigned(countOf(slab), width), 1);
    int64_t rows = std::max<int64_t>(work.length / inner, 1);
    SmallVector<int64_t> widths;
    for (int64_t tx = unit; tx <= 1024 && (tx < 2 * vectors || widths.empty()); tx *= 2)
      widths.push_back(tx);
    if (vectors <= 512 && vectors % unit == 0 && !llvm::is_contained(widths, vectors))
      widths.push_back(vectors);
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
      int64_t outer =
          std::max<int64_t>(work.kept / std::max<int64_t>(countOf(shape.slabKept), 1), 1);
      for (int64_t ty : given.choices(Field::TY, heights))
        offerSpreads(Kind::Columns, width, tx, ty, outer * divideCeilSigned(vectors, tx),
                     divideCeilSigned(rows, ty));
    }
  }

  /// `units` blocks have independent work, and each of their threads has `depth` vectors of it.
  void offerSpreads(Kind kind, int64_t width, int64_t tx, int64_t ty, int64_t units,
                    int64_t depth) {
    SmallVector<int64_t> splits = {1}, clusters = {1};
    for (int64_t sp = 2; sp <= depth && (sp <= 1024 || work.reduceSweeps == 0); sp *= 2)
      splits.push_back(sp);
    if (work.reduceSweeps == 0)
      splits.append({divideCeilSigned(depth, 4), divideCeilSigned(depth, 8)});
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
            contest.offer(schedule, microseconds(schedule, units * sp * cl, own));
        }
      }
  }

  /// At most what the tables that threads exchange their states through can take.
  int64_t sharedBytes(const Schedule &s) const {
    int64_t threads = s[Field::TX] * s[Field::TY], results = s[Field::TY], states = threads / 32;
    if (s.kind == Kind::Columns) {
      int64_t inner = countOf(shape.slabReduced);
      results = s[Field::TX] * s[Field::V] / inner;
      states = threads * s[Field::V] / std::gcd(inner, s[Field::V]);
    }
    int64_t count = 0;
    for (const Sweep &sweep : shape.sweeps)
      count += sweep.stores() ? 0 : std::ssize(sweep.ops);
    return (states + results * s[Field::CL] + 8) * work.stateBytes + (results + 3) * count * 8 + 32;
  }

  Refusal check(const Schedule &s) const {
    if (!llvm::isPowerOf2_64(s[Field::V]))
      return llvm::formatv("V must be a power of two, not {0}", s[Field::V]);
    if (int64_t threads = s[Field::TX] * s[Field::TY]; threads > 1024)
      return llvm::formatv("a block would have {0} threads; the limit is 1024", threads);
    if (s[Field::CL] > target.clusterLimit)
      return llvm::formatv("CL is {0}, but {1} has no clusters", s[Field::CL], target.name);
    if (s[Field::CL] > 1 && s[Field::SP] > 1)
      return "only one of SP and CL can be more than 1";
    if (sharedBytes(s) > target.sharedBytesPerBlock)
      return llvm::formatv("it needs {0} bytes of shared memory; {1} has {2}", sharedBytes(s),
                           target.name, target.sharedBytesPerBlock);
    return {};
  }

  double microseconds(const Schedule &s, int64_t blocks, int64_t depth) const {
    auto real = [](int64_t value) { return static_cast<double>(value); };
    constexpr double Bandwidth = 3e6 / 132, Latency = 0.7;
    int64_t threads = llvm::alignTo(s[Field::TX] * s[Field::TY], target.lanes);
    int64_t steps = divideCeilSigned(depth, s[Field::U]);
    bool splits = s[Field::SP] > 1 && work.reduceSweeps > 0;
    int sweeps = work.reduceSweeps + work.storeSweeps;
    bool resident = steps == 1 && !splits && sweeps > 1;
    int64_t held = s[Field::U] * s[Field::V] * std::max<int64_t>(work.loads, 1);
    int64_t registers = 32 + (resident ? std::min(held, s[Field::U] * s[Field::V] * 2)
                                       : held * work.elementBytes / 4);
    double spills = registers * threads > target.registersPerMultiprocessor ? 3 : 1;
    int64_t occupancy =
        std::clamp<int64_t>(std::min({target.threadsPerMultiprocessor / threads,
                                      target.registersPerMultiprocessor / (registers * threads),
                                      target.sharedBytesPerBlock / sharedBytes(s)}),
                            1, 32);
    double perUnit = real(blocks) / target.multiprocessors;
    double waves = std::max(1.0, perUnit / real(occupancy));

    // A second read comes from L2 if little enough else has passed through since the first.
    double between = splits ? work.read : work.read / waves;
    double miss = std::clamp(between / real(target.l2Bytes) * 2 - 0.5, 0.3, 1.0);
    double traffic = work.read + work.written + (resident ? 0 : (sweeps - 1) * work.read * miss);
    double run = real(s[Field::TX] * s[Field::V] * work.elementBytes);
    double waste =
        s.kind == Kind::Columns &&
                s[Field::TX] * s[Field::V] < countOf(shape.slabKept) * countOf(shape.slabReduced)
            ? 1 + 24 / run
        : run < 64 ? 1.2
                   : 1;
    double memory = traffic * waste / (Bandwidth * target.multiprocessors);
    memory *= std::max(1.0, std::ceil(perUnit) / perUnit / 1.6);

    double chain = Latency * real(resident ? 1 : steps * std::max(sweeps, 1)) +
                   0.03 * real(depth * sweeps) +
                   0.15 * std::log2(real(threads)) / 3 * std::max(work.reduceSweeps, 1) +
                   (s[Field::CL] > 1 ? 0.6 * work.reduceSweeps : 0) +
                   0.02 * real(work.shares) / (s.kind == Kind::Rows ? real(s[Field::TX]) : 4);
    double latency = chain * waves;
    return spills * std::hypot(memory, latency) +
           (splits ? 1.2 * work.reduceSweeps + 0.003 * real(s[Field::SP]) : 0);
  }

  ReduceShape shape;
  Work work;
  const Target &target;
  const Schedule &given;
  Contest &contest;
};

} // namespace

void offerReduce(Problem &problem, const Settings &settings, const Schedule &given,
                 Contest &contest) {
  ReduceSearch(problem, settings, given, contest).run();
}

} // namespace kgen
