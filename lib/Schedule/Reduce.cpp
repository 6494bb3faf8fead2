// The layouts of the reduce family.
#include "kgen/Schedule/Reduce.h"

#include <numeric>

using namespace mlir;

namespace kgen {
namespace {

/// The accesses that a sweep makes itself, not those of the reductions that it waits for.
SmallVector<Access> accessesOf(const Sweep &sweep) {
  if (sweep.merges())
    return {};
  return kgen::accessesOf(sliceOf(sweep.ops, [](Value value) {
    return value.getDefiningOp() && isMajor(value.getDefiningOp());
  }));
}

bool feedsPartial(const Sweep &sweep) {
  return llvm::any_of(sweep.ops, [](Operation *op) {
    return llvm::any_of(op->getUsers(), llvm::IsaPred<kg::PartialOp>);
  });
}

} // namespace

ReduceShape::ReduceShape(Problem &problem)
    : sweeps(problem.structure.sweeps(problem.free)),
      isInvariant(Settings(problem.nest).batchInvariant),
      stacked(countOf(problem.structure.stacked)),
      rows(llvm::make_filter_range(problem.structure.kept, [](Value axis) {
        return axis.getDefiningOp()->hasAttr(kg::RowsKey);
      })) {
  for (const Sweep &sweep : sweeps) {
    SmallVector<Access> accesses = accessesOf(sweep);
    // The tensors that say where segments lie may be larger than a gathered row.
    if (typicalLengthOf(sweep.ops.front(), problem.free))
      llvm::erase_if(accesses, [&](const Access &access) {
        return intersect(problem.free.of(access.subscripts), sweep.axes).empty();
      });
    leaders.push_back(accesses.empty() ? std::nullopt : std::optional(leaderOf(accesses)));
    longest = std::max(longest, lengthOf(sweep));
  }
  // The first long sweep decides, so that the answer holds when a split takes the later ones away.
  // One that only rides along cannot be split, and reads less.
  dominant = leaderOf(kgen::accessesOf(problem.structure.stores));
  for (auto [sweep, leader] : llvm::reverse(llvm::zip(sweeps, leaders)))
    if (leader && isLong(sweep) && (sweep.stores() || llvm::any_of(sweep.ops, [&](Operation *op) {
                                      return problem.free.of(op->getResult(0)).size() >=
                                             problem.structure.kept.size();
                                    })))
      dominant = *leader;

  isCrowded = llvm::count_if(kgen::accessesOf(problem.nest), [&](const Access &access) {
                return isa<kg::LoadOp>(access.op) && access.type().getElementBytes() < 4 &&
                       access.axes().size() >= dominant.axes().size();
              }) > 1;
  order = orderOf(dominant);
  findSlab(problem, subtract(order, rows));
  if (slabKept.empty() && !rows.empty()) {
    findSlab(problem, dominant.walkingOrder());
    slabHasRows = true;
  }
}

Axes ReduceShape::orderOf(const Access &access) const {
  return unite(intersect(rows, access.axes()), access.walkingOrder());
}

Access ReduceShape::leaderOf(ArrayRef<Access> accesses) const {
  auto rank = [&](const Access &access) {
    Axes axes = isInvariant ? orderOf(access) : access.walkingOrder();
    // A gather also moves along the axes that its rows are picked by.
    size_t moving = access.isIrregular() ? FreeAxes().of(access.subscripts).size() : 0;
    return std::tuple(std::max(axes.size(), moving),
                      countOf(isInvariant ? subtract(axes, rows) : axes) *
                          access.type().getElementBytes(),
                      access.writes());
  };
  return *llvm::max_element(accesses, [&](auto &a, auto &b) { return rank(a) < rank(b); });
}

int64_t ReduceShape::widthOf(const Access &access, ArrayRef<Value> axes, int64_t limit) const {
  if (!isInvariant)
    return std::min(limit, vectorWidth(access, axes));
  int64_t vector =
      intersect(axes, access.axes()).empty() ? 1 : 16 / access.type().getElementBytes();
  return std::gcd(std::min(limit, vector), intersect(axes, rows).empty() ? multipleOf(axes) : 0);
}

void ReduceShape::findSlab(Problem &problem, Axes axes) {
  ArrayRef<Value> kept = problem.structure.kept;
  slabKept = slabReduced = {};
  for (; !axes.empty() && !llvm::is_contained(kept, axes.back()); axes.pop_back())
    slabReduced.insert(slabReduced.begin(), axes.back());
  for (; !axes.empty() && llvm::is_contained(kept, axes.back()); axes.pop_back())
    slabKept.insert(slabKept.begin(), axes.back());

  kg::SizeAttr inner = extentOf(problem.nest.getContext(), slabReduced);
  bool fits =
      inner.isStatic() && inner.getFactor() > 0 && llvm::all_of(sweeps, [&](const Sweep &sweep) {
        size_t inside = intersect(sweep.axes, slabReduced).size();
        bool optional = sweep.merges() || sweep.stores() || sweep.isStacked;
        return (inside == slabReduced.size() || (optional && inside == 0)) &&
               llvm::all_of(sweep.axes, [&](Value axis) {
                 return llvm::all_of(
                     std::array{sweep.boundAlong(axis), sweep.startAlong(axis)}, [&](Value bound) {
                       return !bound || (!llvm::is_contained(slabReduced, axis) &&
                                         intersect(problem.free.of(bound), slabKept).empty());
                     });
               });
      });
  if (!fits ||
      (!problem.structure.stacked.empty() && !sameSet(problem.structure.stacked, slabReduced)))
    slabKept.clear();
}

bool ReduceShape::isLong(const Sweep &sweep) const {
  return !sweep.merges() && lengthOf(sweep) * 4 >= longest;
}

bool ReduceShape::hasLongStores() const {
  return llvm::any_of(sweeps, [&](const Sweep &sweep) { return sweep.stores() && isLong(sweep); });
}

int64_t ReduceShape::lengthOf(const Sweep &sweep) const {
  return countOf(sweep.axes) * (sweep.isStacked ? stacked : 1);
}

Axes ReduceShape::sweptAxes(const Sweep &sweep, Kind kind) const {
  const std::optional<Access> &leader = leaders[&sweep - sweeps.begin()];
  Axes axes = leader ? sortLike(*leader, sweep.axes) : sweep.axes;
  // With its bounded axes outermost, a sweep can stop early.
  std::stable_partition(axes.begin(), axes.end(),
                        [&](Value v) { return sweep.boundAlong(v) != nullptr; });
  return kind == Kind::Columns ? subtract(axes, slabReduced) : axes;
}

Layout reduceLayout(Problem &problem, const Schedule &schedule) {
  ReduceShape shape(problem);
  Kind kind = schedule.kind.value_or(Kind::Rows);
  bool columns = kind == Kind::Columns;
  Axes kept = sortLike(shape.dominant, problem.structure.kept);
  if (takesTurns(problem, schedule))
    kept = unite(skippedBy(problem, schedule)->axis, kept);
  Layout layout = {columns ? Dim{.axes = subtract(kept, shape.slabKept)}
                           : Dim{.axes = kept, .threads = schedule[Field::TY]}};

  for (auto [sweep, leader] : llvm::zip(shape.sweeps, shape.leaders)) {
    Dim dim{kg::Role::Swept, shape.sweptAxes(sweep, kind), 1, schedule[Field::U],
            schedule[columns ? Field::TY : Field::TX]};
    if (feedsPartial(sweep) || (shape.isLong(sweep) && sweep.stores()))
      dim.blocks = schedule[Field::SP];
    if (shape.isLong(sweep))
      dim.blocks *= schedule[Field::CL];
    if (!columns && leader && !dim.axes.empty() && !sweep.boundAlong(dim.axes.back()))
      for (const Access &access : accessesOf(sweep))
        dim.vector = std::max(dim.vector, shape.widthOf(access, dim.axes, schedule[Field::V]));
    if (kg::SizeAttr extent = extentOf(problem.nest.getContext(), dim.axes); extent.isStatic())
      dim.unroll = std::clamp<int64_t>(
          llvm::divideCeil(extent.getFactor(), dim.blocks * dim.threads * dim.vector), 1,
          dim.unroll);
    layout.push_back(dim);
  }
  if (columns)
    layout.push_back({.role = kg::Role::Slab,
                      .axes = unite(shape.slabKept, shape.slabReduced),
                      .threads = schedule[Field::TX],
                      .vector = schedule[Field::V]});
  return layout;
}

std::optional<Need> skippedBy(Problem &problem, const Schedule &schedule) {
  std::optional<Need> need = markedNeedOf(problem.structure.stores);
  bool isKept =
      need &&
      subtract(unite(need->axis, problem.free.of(need->bound)), problem.structure.kept).empty();
  return isKept && schedule.kind == Kind::Rows ? need : std::nullopt;
}

bool takesTurns(Problem &problem, const Schedule &schedule) {
  std::optional<Need> need = skippedBy(problem, schedule);
  return need && problem.free.of(need->bound).empty() && schedule[Field::CL] == 1 &&
         llvm::hasSingleElement(*problem.nest->getBlock());
}

SmallVector<kg::ReduceOp> splitReductionsOf(Problem &problem, const Schedule &schedule) {
  if (schedule[Field::SK] > 1)
    return problem.structure.gemm.sums;
  SmallVector<kg::ReduceOp> found;
  if (schedule[Field::SP] == 1)
    return found;
  ReduceShape shape(problem);
  int level = 0;
  for (const Sweep &sweep : shape.sweeps)
    if (shape.isLong(sweep) && !sweep.stores() && (found.empty() || sweep.level == level)) {
      level = sweep.level;
      for (Operation *op : sweep.ops)
        found.push_back(cast<kg::ReduceOp>(op));
    }
  return found;
}

} // namespace kgen
