// Checks schedules and tiles that may have been written by hand.
#include "Checks.h"
#include "kgen/Schedule/Box.h"
#include "kgen/Schedule/Map.h"
#include "kgen/Schedule/Reduce.h"

using namespace mlir;
using llvm::formatv;

namespace kgen {
namespace {

bool suits(Kind kind, const Problems &problems) {
  Family family = problems[0]->structure.family;
  if (isGemm(kind))
    return llvm::all_of(
        problems, [](const auto &problem) { return problem->structure.family == Family::Gemm; });
  if (kind == Kind::Map)
    return family == Family::Map;
  return kind == Kind::Plain || family == Family::Reduce || family == Family::Gemm;
}

/// Why the schedule is not one that could have been chosen.
Refusal refusalOf(const Problems &problems, const Schedule &schedule, Kind kind, bool tiled) {
  if (!suits(kind, problems))
    return formatv("{0} is for nests of another family", nameOf(kind));
  for (auto index : llvm::seq_inclusive(0, static_cast<int>(Field::Tile))) {
    auto field = static_cast<Field>(index);
    if (schedule.lookup(field) && !hasField(kind, field))
      return formatv("{0} has no field {1}", nameOf(kind), nameOf(field));
    if (!schedule.lookup(field) && hasField(kind, field) && field != Field::PDL)
      return formatv("{0} is missing", nameOf(field));
  }
  for (auto [index, problem] : llvm::enumerate(problems)) {
    bool saves = !problem->nest.getOps<kg::PartialOp>().empty();
    if (saves ? index > 0 || schedule[Field::SK] * schedule[Field::SP] == 1
              : schedule[Field::SK] > 1)
      return "SK needs kg.partial, and kg.partial needs SK or SP";
  }

  Settings settings(problems[0]->nest);
  const Gemm &product = problems[0]->structure.gemm;
  // A kernel no longer knows its sizes, so only the limits that hold for all of them apply.
  if (tiled && isGemm(kind)) {
    const MatrixInstruction *instruction = instructionFor(product, settings, schedule);
    if (!instruction && kind != Kind::Fma)
      return formatv("{0} has no {1} for these types", settings.target.name, nameOf(kind));
    return kind == Kind::Wgmma ? WarpgroupGemm(*instruction, settings, schedule).refusal
                               : WarpGemm(product, settings, schedule).refusal;
  }
  if (tiled || kind == Kind::Plain)
    return {};
  Contest contest;
  if (kind == Kind::Map)
    offerMap(problems, settings, schedule, contest);
  else if (isGemm(kind))
    offerGemm(problems, settings, schedule, contest);
  else
    offerReduce(*problems[0], settings, schedule, contest);
  return contest.best ? "" : contest.refusal;
}

/// Whether the tiles have the schedule's sizes, and any tensor maps that it needs are arguments.
bool fitsProduct(Problem &problem, const Layout &layout, const Schedule &schedule) {
  const Gemm &product = problem.structure.gemm;
  for (auto [found, wanted] : llvm::zip(layout, gemmLayout(problem, schedule)))
    if (found.role != wanted.role || found.blocks != wanted.blocks || found.tile() != wanted.tile())
      return false;
  if (schedule.kind != Kind::Wgmma)
    return true;
  Settings settings(problem.nest);
  WarpgroupGemm shape(*instructionFor(product, settings, schedule), settings, schedule);
  auto hasMap = [&](Value factor, GemmDim rows, int64_t pieces) {
    std::optional<Box> box = operandBox(factor, layout, rows, shape.swizzle, pieces);
    return box && box->accesses.front().op->hasAttr(kg::MapKey);
  };
  return hasMap(product.a, MDim, 1) &&
         llvm::all_of(product.b, [&](Value b) { return hasMap(b, NDim, schedule[Field::CL]); });
}

/// Whether the `kg.tile` ops are those that a nest of this kind has, and leave out no axis.
bool isTiled(Problem &problem, Kind kind, const Schedule &schedule) {
  Layout layout = layoutOf(problem.nest);
  const Structure &structure = problem.structure;
  auto covers = [](ArrayRef<Dim> dims, ArrayRef<Value> axes) {
    Axes all;
    for (const Dim &dim : dims)
      llvm::append_range(all, dim.axes);
    return sameSet(axes, all);
  };
  if (layout.empty() || llvm::any_of(layout, [](const Dim &dim) {
        return dim.blocks < 0 || std::min({dim.unroll, dim.threads, dim.vector}) < 1 ||
               std::max({dim.unroll, dim.threads, dim.vector}) > 1024 ||
               llvm::any_of(dim.axes, [](Value axis) { return !axis.getDefiningOp<kg::AxisOp>(); });
      }))
    return false;
  if (kind == Kind::Map)
    return covers(layout, structure.kept);
  if (kind == Kind::Plain)
    return llvm::all_of(structure.stores, [&](Operation *store) {
      Axes domain = problem.free.domainOf(store);
      return llvm::any_of(layout, [&](const Dim &dim) { return covers(dim, domain); });
    });
  if (isGemm(kind))
    return layout.size() == 4 && covers(ArrayRef(layout).drop_back(), structure.kept) &&
           covers(layout[KDim], structure.gemm.k) &&
           subtract(layout[MDim].axes, structure.gemm.m).empty() &&
           subtract(layout[NDim].axes, structure.gemm.n).empty() &&
           fitsProduct(problem, layout, schedule);

  SmallVector<Sweep> sweeps = structure.sweeps(problem.free);
  bool columns = kind == Kind::Columns;
  if (layout.size() != sweeps.size() + (columns ? 2 : 1) ||
      (layout.back().role == kg::Role::Slab) != columns)
    return false;
  Axes slab = columns ? layout.back().axes : Axes();
  kg::SizeAttr inner = extentOf(problem.nest.getContext(), subtract(slab, structure.kept));
  if (!inner.isStatic() || inner.getFactor() < 1 || layout.back().tile() % inner.getFactor() != 0)
    return false;
  return sameSet(layout[0].axes, subtract(structure.kept, slab)) &&
         llvm::all_of(llvm::enumerate(sweeps), [&](auto sweep) {
           return covers(layout[sweep.index() + 1], subtract(sweep.value().axes, slab));
         });
}

} // namespace

LogicalResult checkSchedule(kg::GroupOp group) {
  Problems problems = problemsOf(group);
  if (problems.empty() ||
      llvm::any_of(problems, [](const auto &problem) { return problem->structure.stores.empty(); }))
    return group.emitOpError("needs a nest, and a store in each");
  auto isProductNest = [](const auto &each) { return each->structure.family == Family::Gemm; };
  bool tiled = group->getParentOp()->hasAttr(kg::ThreadsKey);
  if (!tiled && !group.getSchedule()) {
    if (isProductNest(problems[0]) && !llvm::all_of(problems, isProductNest))
      return group.emitOpError("starts with a product, and so can hold only products");
    return success();
  }

  FailureOr<Schedule> schedule = scheduleOf(group);
  if (failed(schedule))
    return failure();
  Kind kind = schedule->kind.value_or(Kind::Plain);
  if (Refusal refusal = refusalOf(problems, *schedule, kind, tiled); !refusal.empty())
    return group.emitOpError() << "cannot have this schedule: " << refusal;
  if (std::optional<StringRef> name = group.getInstruction();
      name && !MatrixInstruction::named(*name))
    return group.emitOpError("names an unknown instruction");
  for (auto [index, problem] : llvm::enumerate(problems))
    if (tiled && !isTiled(*problem, kindOf(problems, index, *schedule), *schedule))
      return problem->nest.emitOpError("lacks the kg.tile ops that kgen-tile gives its schedule");
  return success();
}

} // namespace kgen
