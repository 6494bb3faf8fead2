// The parts of the verifiers of `kg.nest` and `kg.group` that need analyses.
#include "VerifyChain.h"
#include "kgen/Analysis/Needed.h"
#include "kgen/Dialect/Tile.h"
#include "kgen/Schedule/Chain.h"
#include "kgen/Schedule/Map.h"
#include "kgen/Schedule/Reduce.h"
#include "kgen/Schedule/Scan.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using llvm::formatv;

namespace kgen {
namespace {

/// A statement may read the part of a temporary that an earlier one has written.
bool isWrittenBefore(Value root, Operation *nest) {
  for (Operation *earlier = nest->getPrevNode(); earlier; earlier = earlier->getPrevNode())
    if (auto statement = dyn_cast<kg::NestOp>(earlier))
      for (auto store : statement.getOps<kg::StoreOp>())
        if (kg::rootOf(store.getTensor()) == root)
          return true;
  return false;
}

LogicalResult verifyAccess(const Access &access, FreeAxes &free) {
  Operation *op = access.op;
  kg::Symbols symbols(op);
  for (auto [subscript, extent] : llvm::zip(access.subscripts, access.type().getShape()))
    if (subscript.getType().isIndex() && !getConstantIntValue(subscript) &&
        (!subscript.getDefiningOp<kg::AxisOp>() ||
         symbols.valueOf(extentOf(subscript)) > symbols.valueOf(extent)))
      return op->emitOpError("has a subscript that is not an axis within the tensor's extent");
  if (!access.writes())
    return success();
  if (Value root = kg::rootOf(access.tensor); root.getDefiningOp<kg::AllocOp>() && !isInout(root))
    for (auto load : op->getBlock()->getOps<kg::LoadOp>())
      if (kg::rootOf(load.getTensor()) == root && !isWrittenBefore(root, op->getParentOp()))
        return load.emitOpError("reads a temporary before its nest has written it");
  if (!subtract(free.of(op->getOperand(0)), free.of(access.subscripts)).empty())
    return op->emitOpError("writes a value that varies along an axis that its subscripts lack");
  return success();
}

LogicalResult verifyOp(Operation *op, FreeAxes &free) {
  if (auto axis = dyn_cast<kg::AxisOp>(op); axis && countOf(axis.getResult()) < 0)
    return op->emitOpError("has a negative extent");
  if (auto reduce = dyn_cast<kg::ReduceOp>(op)) {
    Axes axes(reduce.getAxes());
    if (llvm::any_of(axes, [&](Value axis) { return llvm::count(axes, axis) > 1; }) ||
        !intersect(axes, unite(free.of(reduce.getBounds()), free.of(reduce.getStarts()))).empty())
      return op->emitOpError("must run over different axes, on which its bounds do not depend");
  }
  if (auto scan = dyn_cast<kg::ScanOp>(op)) {
    using enum kg::Reduction;
    auto nest = cast<kg::NestOp>(op->getParentOp());
    if (!llvm::is_contained({Sum, Max, Min}, scan.getKind()) ||
        !scan.getAxis().getDefiningOp<kg::AxisOp>() ||
        (scan.getStart() && scan.getStart().getType() != scan.getType()))
      return op->emitOpError("must be a sum, max or min along an axis, from a start of its type");
    if (Structure::of(nest, free).scan != scan || !llvm::hasSingleElement(*nest->getBlock()))
      return op->emitOpError("needs a kernel of its own, whose stores are over its own points");
  }
  if (auto needed = dyn_cast<kg::NeededOp>(op))
    if (!needed.getAxis().getDefiningOp<kg::AxisOp>() ||
        !canBound(needed.getBound(), needed.getAxis(), needed.getValue(), free))
      return op->emitOpError("needs an axis of its value, and a bound that is known beforehand");
  if (auto gemm = dyn_cast<kg::GemmOp>(op))
    if (!Gemm::recordedBy(gemm, free))
      return op->emitOpError("needs operands that make GEMMs with the same axes and types");
  std::optional<Access> access = Access::of(op);
  return access ? verifyAccess(*access, free) : success();
}

bool suits(Kind kind, const Problems &problems) {
  Family family = problems[0]->structure.family;
  if (family == Family::Chain)
    return isGemm(kind) && problems.size() == 1;
  if (family == Family::Scan)
    return (kind == Kind::Rows || kind == Kind::Columns) && problems.size() == 1;
  if (isGemm(kind))
    return llvm::all_of(problems, [](const auto &problem) {
      return problem->structure.family == Family::Gemm &&
             !problem->nest.template getOps<kg::GemmOp>().empty();
    });
  if (kind == Kind::Map)
    return family == Family::Map;
  return kind == Kind::Plain || family == Family::Reduce || family == Family::Gemm;
}

bool fitsEpilogue(kg::PoolOp pool, Problem &problem, const Schedule &schedule) {
  if (problem.structure.family != Family::Gemm || !canPool(schedule))
    return false;
  const Gemm &gemm = problem.structure.gemm;
  return pool.getKind() != kg::Reduction::ArgMax && pool.getHeight() == PooledRows &&
         (pool.getWidth() == 1 || pool.getWidth() == PooledColumns) &&
         sameSet(unite(Axes(pool.getRows()), Axes(pool.getColumns())), problem.structure.kept) &&
         subtract(Axes(pool.getColumns()), gemm.n).empty() &&
         multipleOf(gemm.m) % PooledRows == 0 &&
         llvm::all_of(pool->getUsers(), llvm::IsaPred<kg::StoreOp>);
}

/// Why the schedule is not one that could have been chosen.
Refusal refusalOf(const Problems &problems, const Schedule &schedule, Kind kind, bool tiled) {
  if (!suits(kind, problems))
    return formatv("{0} is for nests {1}", nameOf(kind),
                   isGemm(kind) ? "with a kg.gemm" : "of another family");
  for (auto index : llvm::seq_inclusive(0, static_cast<int>(Field::Tile))) {
    auto field = static_cast<Field>(index);
    if (schedule.lookup(field) && !hasField(kind, field))
      return formatv("{0} has no field {1}", nameOf(kind), nameOf(field));
    if (!schedule.lookup(field) && hasField(kind, field) && field != Field::PDL &&
        field != Field::ES)
      return formatv("{0} is missing", nameOf(field));
  }
  for (auto [index, problem] : llvm::enumerate(problems)) {
    for (auto pool : problem->nest.getOps<kg::PoolOp>())
      if (!fitsEpilogue(pool, *problem, schedule))
        return formatv("kg.pool needs a matrix instruction, SK1, and whole blocks of {0} rows",
                       PooledRows);
    bool saves = !problem->nest.getOps<kg::PartialOp>().empty();
    if (problem->structure.reducesRows()) {
      if (!saves || problems.size() > 1 || schedule[Field::SK] > 1)
        return "a GEMM that reduces its rows needs kg.partial, SK1 and a kernel of its own";
    } else if (saves ? index > 0 || schedule[Field::SK] * schedule[Field::SP] == 1
                     : schedule[Field::SK] > 1)
      return "SK needs kg.partial, and kg.partial needs SK or SP";
  }

  Settings settings(problems[0]->nest);
  bool isChain = problems[0]->structure.family == Family::Chain;
  if (tiled && isChain)
    return refusalOf(problems[0]->structure.chain, schedule, settings.target);
  // A kernel no longer knows its sizes, so only the limits that hold for all of them apply.
  if (tiled && isGemm(kind))
    for (const auto &problem : problems) {
      const Gemm &gemm = problem->structure.gemm;
      const MatrixInstruction *instruction = instructionFor(gemm, settings, schedule);
      if (!instruction)
        return formatv("{0} has no {1} for these types", settings.target.name, nameOf(kind));
      Refusal refusal = kind == Kind::Wgmma
                            ? WarpgroupGemm(*instruction, gemm, settings, schedule).refusal
                            : WarpGemm(*instruction, gemm, settings, schedule).refusal;
      if (!refusal.empty())
        return refusal;
      for (auto partial : problem->nest.getOps<kg::PartialOp>())
        if (problem->structure.reducesRows() && !Access::of(partial.getOperation())
                                                     ->type()
                                                     .getShape()
                                                     .back()
                                                     .is(partialsPerRow(gemm, settings, schedule)))
          return "its tiles make another number of partials";
    }
  if (tiled || kind == Kind::Plain)
    return {};
  Contest contest;
  if (kind == Kind::Map)
    offerMap(problems, settings, schedule, contest);
  else if (problems[0]->structure.scan)
    offerScan(*problems[0], settings, schedule, contest);
  else if (isChain)
    offerChain(*problems[0], settings, schedule, contest);
  else if (isGemm(kind))
    offerGemm(problems, settings, schedule, contest);
  else
    offerReduce(*problems[0], settings, schedule, contest);
  return contest.best ? "" : contest.refusal;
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
  if (layout.empty())
    return false;
  if (kind == Kind::Map)
    return covers(layout, structure.kept);
  if (kind == Kind::Plain)
    return llvm::all_of(structure.stores, [&](Operation *store) {
      Axes domain = problem.free.domainOf(store);
      return llvm::any_of(layout, [&](const Dim &dim) { return covers(dim, domain); });
    });
  auto isAlike = [](const Dim &found, const Dim &wanted) {
    return found.role == wanted.role && found.blocks == wanted.blocks &&
           found.vector == wanted.vector && found.tile() == wanted.tile();
  };
  if (structure.scan)
    return llvm::equal(layout, scanLayout(problem, schedule), isAlike) &&
           covers(layout, structure.kept) &&
           covers(layout[1], kg::ScanOp(structure.scan).getAxis());
  if (structure.family == Family::Chain) {
    const Chain &chain = structure.chain;
    return llvm::equal(layout, chainLayout(problem, schedule), isAlike) &&
           covers(ArrayRef(layout).take_front(2), chain.rows) &&
           subtract(layout[MDim].axes, chain.m).empty() && covers(layout[NDim], chain.n) &&
           covers(layout[KDim], chain.k) && covers(layout[DDim], chain.d);
  }
  if (isGemm(kind))
    return layout.size() == 4 && covers(ArrayRef(layout).drop_back(), structure.kept) &&
           covers(layout[KDim], structure.gemm.k) &&
           subtract(layout[MDim].axes, structure.gemm.m).empty() &&
           subtract(layout[NDim].axes, structure.gemm.n).empty() &&
           llvm::equal(layout, gemmLayout(problem, schedule), isAlike);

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

LogicalResult verifyCopy(tile::CopyOp op) {
  Layout layout = layoutOf(op->getParentOfType<kg::NestOp>());
  GemmDim dim = dimOf(tile::rolesOf(op.getSide())[tile::contiguousDimensionOf(op.getBuffer())]);
  if (!isCopyable(op.getValue(), op.getBuffer().getType().getElementType(), layout[dim].axes))
    return op.emitOpError("needs a load that is contiguous and aligned in runs of 16 bytes");
  return success();
}

LogicalResult verifySchedule(kg::GroupOp group) {
  Problems problems = problemsOf(group);
  if (problems.empty() ||
      llvm::any_of(problems, [](const auto &problem) { return problem->structure.stores.empty(); }))
    return group.emitOpError("needs a nest, and a store in each");
  auto isGemmNest = [](const auto &each) { return each->structure.family == Family::Gemm; };
  bool tiled = group->getParentOp()->hasAttr(kg::ThreadsKey);
  if (!tiled && !group.getSchedule()) {
    if (isGemmNest(problems[0]) && !llvm::all_of(problems, isGemmNest))
      return group.emitOpError("starts with a GEMM, and so can hold only GEMMs");
    return success();
  }

  FailureOr<Schedule> schedule = scheduleOf(group);
  if (failed(schedule))
    return failure();
  Kind kind = schedule->kind.value_or(Kind::Plain);
  if (Refusal refusal = refusalOf(problems, *schedule, kind, tiled); !refusal.empty())
    return group.emitOpError() << "cannot have this schedule: " << refusal;
  for (auto [index, problem] : llvm::enumerate(problems))
    if (tiled && !isTiled(*problem, kindOf(problems, index, *schedule), *schedule))
      return problem->nest.emitOpError("lacks the kg.tile ops that kgen-tile gives its schedule");
  if (!tiled || !isGemm(kind))
    return success();
  int64_t threads = group->getParentOp()->getAttrOfType<IntegerAttr>(kg::ThreadsKey).getInt();
  if (threads !=
      ((*schedule)[Field::Warps] + (kind == Kind::Wgmma ? 4 : 0)) * kg::targetOf(group).lanes)
    return group.emitOpError() << "has a schedule for other warps: its kernel has " << threads
                               << " threads";
  if (problems[0]->structure.family == Family::Chain && failed(verifyChainPrograms(*problems[0])))
    return failure();
  return failure(
      group.walk([](tile::CopyOp op) { return WalkResult(verifyCopy(op)); }).wasInterrupted());
}

struct Verifier : kg::AnalysisVerifier {
  using AnalysisVerifier::AnalysisVerifier;

  LogicalResult verify(kg::NestOp nest) const override {
    FreeAxes free;
    return success(llvm::all_of(*nest.getBody(),
                                [&](Operation &op) { return succeeded(verifyOp(&op, free)); }));
  }
  LogicalResult verify(kg::GroupOp group) const override { return verifySchedule(group); }
};

} // namespace

void registerAnalysisVerifier(DialectRegistry &registry) {
  registry.addExtension(
      +[](MLIRContext *, kg::KgDialect *dialect) { dialect->addInterfaces<Verifier>(); });
}

} // namespace kgen
