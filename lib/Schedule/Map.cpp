#include "kgen/Schedule/Map.h"

#include <cmath>

using namespace mlir;

namespace kgen {
namespace {

/// Leaves out the values that several points share.
int64_t opsPerPoint(Problem &problem) {
  int64_t count = 0;
  for (auto [op, copies] : unrolledCopiesIn(sliceOf(problem.structure.stores), problem.free))
    count +=
        subtract(problem.structure.kept, problem.free.of(op->getResults())).empty() ? copies : 0;
  return count;
}

/// How the accesses of a map lie in memory.
struct MapShape {
  explicit MapShape(Problem &problem) {
    Access output = largestOf(accessesOf(problem.structure.stores));
    order = sortLike(output, problem.structure.kept);
    Axes moving = intersect(output.memoryOrder(), order);
    if (moving.empty())
      return;

    SmallVector<Access> accesses = accessesOf(problem.nest);
    for (const Access &access : accesses) {
      Axes own = access.memoryOrder();
      if (!sameSet(own, moving))
        continue;
      width = std::max(width, vectorWidth(access, order));
      if (own.back() != moving.back() && across.empty() && isWide(own.back()) &&
          isWide(moving.back()))
        for (Value axis : llvm::reverse(own)) {
          if (axis == moving.back())
            break;
          across.insert(across.begin(), axis);
          acrossWidth = vectorWidth(access, across);
          if (runsOf(access, across).size() > 1)
            break;
        }
    }
    if (across.empty())
      findReuse(problem, moving);
  }

  static bool isWide(Value axis) {
    return !extentOf(axis).isStatic() || extentOf(axis).getFactor() >= 8;
  }

  /// Looks for values that cost as much as the main data, yet are the same along some axis.
  void findReuse(Problem &problem, ArrayRef<Value> moving) {
    Axes shared(moving.drop_back());
    bool found = false;
    for (Operation &op : *problem.nest.getBody()) {
      if (!isCostly(&op) && !isa<kg::LoadOp>(op))
        continue;
      Axes varying(problem.free.of(op.getResult(0)));
      if (std::optional<Access> load = Access::of(&op))
        varying = subtract(varying, subtract(load->axes(), load->memoryOrder()));
      Axes fixed = subtract(shared, varying);
      if (fixed.empty() || !llvm::is_contained(varying, moving.back()))
        continue;
      shared = fixed;
      found = true;
      costly |= isCostly(&op);
    }
    if (!found)
      return;
    // Prefer a static axis: a dynamic one may have one point, and so nothing to reuse.
    auto known =
        llvm::find_if(llvm::reverse(shared), [](Value v) { return extentOf(v).isStatic(); });
    reuse = known == shared.rend() ? shared.back() : *known;
  }

  /// How many points along `reuse` a thread should take.
  int64_t sharersOn(const Target &target) const {
    if (costly)
      return 8;
    // Where a warp spans several of those points, L1 shares the load, and its accesses stay
    // contiguous.
    ArrayRef<Value> inside(llvm::find(order, reuse) + 1, order.end());
    if (countOf(inside) < target.lanes * width)
      return 1;
    // Four, if the threads then fit on the chip all at once and still fill a quarter of it.
    int64_t threads = countOf(order) / width / 4,
            room = int64_t{target.multiprocessors} * target.threadsPerMultiprocessor;
    return threads <= room && 4 * threads >= room ? 4 : 2;
  }

  /// The domain, as the output lies in memory.
  Axes order;
  int64_t width = 1;
  /// The axes along which an input is contiguous, if the output is along others.
  Axes across;
  int64_t acrossWidth = 1;
  /// A thread takes several steps along this axis, and keeps what they share in registers.
  Value reuse;
  bool costly = false;
};

} // namespace

void offerMap(const Problems &problems, const Settings &settings, const Schedule &given,
              Contest &contest) {
  int64_t width = 1, unroll = 1;
  for (const auto &problem : problems) {
    MapShape shape(*problem);
    width = std::max({width, shape.width, shape.acrossWidth});
    if (shape.reuse)
      unroll = std::max(unroll, shape.sharersOn(settings.target));
  }
  // A thread that merges partials has many loads in flight already, and more threads hide them
  // better.
  if (!problems[0]->nest.getOps<kg::MergeOp>().empty()) {
    int64_t points = countOf(problems[0]->structure.kept);
    width =
        std::min<int64_t>(width, points < int64_t{1024} * settings.target.multiprocessors ? 2 : 4);
  } else if (unroll == 1) {
    // Keep about 16 bytes in flight per thread, however narrow the accesses.
    unroll = std::max<int64_t>(4 / width, 1);
  }
  // A long formula is limited by arithmetic. More points would only add registers and compile time.
  constexpr int64_t LongFormula = 128, OpsPerThread = 512;
  if (int64_t ops = opsPerPoint(*problems[0]); ops > LongFormula) {
    unroll = 1;
    width = std::min<int64_t>(width,
                              llvm::bit_floor<uint64_t>(std::max<int64_t>(OpsPerThread / ops, 1)));
  }

  Schedule schedule = given;
  schedule.kind = Kind::Map;
  schedule.set(Field::V, given.lookup(Field::V).value_or(width));
  schedule.set(Field::U, given.lookup(Field::U).value_or(unroll));
  schedule.set(Field::Warps, given.lookup(Field::Warps).value_or(4));
  if (!llvm::isPowerOf2_64(schedule[Field::V]))
    return contest.refuse(llvm::formatv("V must be a power of two, not {0}", schedule[Field::V]));
  if (int64_t threads = schedule[Field::Warps] * settings.target.lanes; threads > 1024)
    return contest.refuse(
        llvm::formatv("a block would have {0} threads; the limit is 1024", threads));
  contest.offer(schedule, 0);

  // These differ by a few percent either way, which only a measurement can tell.
  for (int64_t u : given.choices(Field::U, {1, 2, 4, 8}))
    for (int64_t warps : given.choices(Field::Warps, {2, 4, 8})) {
      Schedule variant = schedule;
      variant.set(Field::U, u);
      variant.set(Field::Warps, warps);
      if (contest.wantsAll && variant.str() != schedule.str())
        contest.offer(variant, 1 + std::abs(std::log2(static_cast<double>(u * warps) /
                                                      static_cast<double>(4 * unroll))));
    }
}

Layout mapLayout(Problem &problem, const Schedule &schedule) {
  MapShape shape(problem);
  int64_t vector = std::min(schedule[Field::V], shape.width), unroll = schedule[Field::U];
  ArrayRef<Value> order = shape.order;
  if (!shape.across.empty()) {
    // Each thread transposes a square block in its registers. Eight lanes cover 128 bytes one way,
    // and the next eight do the other way.
    const auto *last = llvm::find_if(llvm::reverse(order), [&](Value axis) {
                         return llvm::is_contained(shape.across, axis);
                       }).base();
    Axes along(last, order.end());
    auto side = [&](int64_t width) { return std::min<int64_t>({schedule[Field::V], width, 8}); };
    return {{.axes = subtract(order, unite(along, shape.across))},
            {.axes = shape.across, .threads = 8, .vector = side(shape.acrossWidth)},
            {.axes = along, .threads = 8, .vector = side(shape.width)}};
  }
  if (shape.reuse) {
    size_t place = llvm::find(order, shape.reuse) - order.begin();
    if (kg::SizeAttr extent = extentOf(shape.reuse); extent.isStatic() && extent.getFactor() > 0)
      unroll = llvm::divideCeil(extent.getFactor(), llvm::divideCeil(extent.getFactor(), unroll));
    Layout layout = {{.axes = Axes(order.take_front(place))},
                     {.axes = {shape.reuse}, .unroll = unroll},
                     {.axes = Axes(order.drop_front(place + 1)), .vector = vector}};
    // A large operand would be evicted from L2 between its uses, so it is taken in pieces, and all
    // the uses of a piece run together.
    constexpr int64_t LargeVectors = 1 << 17, PieceThreads = 1024;
    if (countOf(layout[2].axes) >= LargeVectors * vector) {
      layout[2].threads = PieceThreads;
      std::swap(layout[1], layout[2]);
    }
    return layout;
  }
  return {
      {.axes = shape.order, .unroll = unroll, .threads = unroll > 1 ? 64 : 1, .vector = vector}};
}

Layout plainLayout(Problem &problem) {
  Layout layout;
  for (Operation *store : problem.structure.stores) {
    Axes domain = sortLike(*Access::of(store), problem.free.domainOf(store));
    if (llvm::none_of(layout, [&](const Dim &dim) { return sameSet(dim.axes, domain); }))
      layout.push_back({.axes = domain});
  }
  return layout;
}

int64_t threadCountOf(const Layout &layout, Kind kind) {
  int64_t count = kind == Kind::Map ? 1 : 0;
  for (const Dim &dim : layout)
    count = kind == Kind::Map ? count * dim.blockCount() * dim.threads : count + dim.blockCount();
  return count;
}

} // namespace kgen
