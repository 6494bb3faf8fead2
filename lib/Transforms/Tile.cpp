// Applies schedules, and makes each group a kernel.
#include "kgen/Schedule/Chain.h"
#include "kgen/Schedule/Map.h"
#include "kgen/Schedule/PackedTile.h"
#include "kgen/Schedule/Reduce.h"
#include "kgen/Schedule/Scan.h"
#include "kgen/Transforms/Passes.h"

#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_TILE
#include "kgen/Passes.h.inc"

namespace {

/// Tiles one group and replaces it by a launch.
class Outliner {
public:
  Outliner(kg::GroupOp group, const Schedule &schedule, const Settings &settings)
      : group(group), schedule(schedule), kind(schedule.kind.value_or(Kind::Plain)),
        target(settings.target), problems(problemsOf(group)), builder(group) {}

  /// Null if there is nothing to launch.
  kg::LaunchOp run() {
    threads = threadsPerBlock();
    for (auto [index, problem] : llvm::enumerate(problems))
      tile(*problem, kindOf(problems, index, schedule));
    int64_t cluster = schedule[Field::CL];
    if (kind == Kind::Wgmma)
      blocks = std::min(blocks, target.persistentBlocks(cluster));
    if (blocks == 0) {
      group.erase();
      return {};
    }
    return outline(static_cast<int64_t>(llvm::alignTo(blocks, cluster)));
  }

private:
  bool isChain() const { return problems[0]->structure.family == Family::Chain; }

  int64_t threadsPerBlock() const {
    if (kind == Kind::Plain)
      return PlainThreads;
    if (kind == Kind::Rows || kind == Kind::Columns)
      return static_cast<int64_t>(
          llvm::alignTo(schedule[Field::TX] * schedule[Field::TY], target.lanes));
    return (schedule[Field::Warps] + (kind == Kind::Wgmma ? 4 : 0)) * target.lanes;
  }

  void tile(Problem &problem, Kind own) {
    Layout layout;
    if (own == Kind::Plain || own == Kind::Map) {
      layout = own == Kind::Map ? mapLayout(problem, schedule) : plainLayout(problem);
      blocks += llvm::divideCeilSigned(threadCountOf(layout, own), threads);
    } else if (isGemm(own)) {
      layout = (isChain() ? chainLayout : gemmLayout)(problem, schedule);
      blocks += tileCountOf(layout, schedule);
      // Most of those tiles may not be needed, so the blocks loop over them.
      if (batchBoundOf(problem))
        blocks = std::min<int64_t>(blocks, 16 * int64_t{target.multiprocessors});
    } else if (problem.structure.scan) {
      layout = scanLayout(problem, schedule);
      blocks += layout.front().blockCount() * segmentCountOf(problem.structure.scan);
    } else {
      layout = reduceLayout(problem, schedule);
      int64_t slabs = own == Kind::Columns ? layout.back().blockCount() : 1;
      blocks += layout.front().blockCount() * slabs * schedule[Field::SP] * schedule[Field::CL];
      if (takesTurns(problem, schedule))
        blocks =
            std::min(blocks, target.multiprocessors * target.threadsPerMultiprocessor / threads);
    }
    if (own == Kind::Wgmma)
      addTensorMaps(problem, layout);

    auto inside = OpBuilder::atBlockEnd(problem.nest.getBody());
    for (const Dim &dim : layout) {
      kg::TileOp::create(inside, problem.nest.getLoc(), dim.role, dim.axes, dim.blocks, dim.unroll,
                         dim.threads, dim.vector);
      largest = std::max(largest, countOf(dim.axes) + dim.blocks * dim.tile());
    }
    problem.nest.removeClauseAttr();
    problem.nest.removeClauseLocAttr();
  }

  SmallVector<Box> boxesOf(const Gemm &gemm, const Layout &layout) const {
    int64_t rowBytes = std::min<int64_t>(
        schedule[Field::BK] * storageTypeOf(gemm.a).getIntOrFloatBitWidth() / 8, 128);
    return operandBoxes(gemm, layout, rowBytes, schedule[Field::CL]);
  }

  void addTensorMaps(Problem &problem, const Layout &layout) {
    const Structure &structure = problem.structure;
    auto tiles = llvm::filter_to_vector(structure.stores, [&](Operation *store) {
      return subtract(layout[NDim].axes, problem.free.domainOf(store)).empty();
    });
    SmallVector<Box> boxes = storeBoxes(tiles, layout);
    llvm::erase_if(boxes, [](const Box &box) { return !box.isAddressable(); });
    boxes.append(isChain() ? operandBoxes(structure.chain, layout)
                           : boxesOf(structure.gemm, layout));
    llvm::erase_if(boxes, [](const Box &box) { return box.isGathered(); });
    for (const Box &box : boxes) {
      Value map = box.describe(builder);
      arguments.insert(map);
      for (const Access &access : box.accesses)
        llvm::TypeSwitch<Operation *>(access.op).Case<kg::LoadOp, kg::StoreOp>(
            [&](auto op) { op.getMapMutable().assign(map); });
    }
  }

  /// Blocks that programmatic dependent launch starts early go wherever there is room, so a small
  /// GEMM can end up with two on some multiprocessors and none on others. It then takes twice as
  /// long. Returns the shared memory that leaves each multiprocessor room for only its share, if
  /// the tiles themselves take less.
  std::optional<int64_t> sharedToSpread(int64_t grid) const {
    constexpr int64_t MostBlocks = 3, Reserved = 1024;
    int64_t each = llvm::divideCeilSigned(grid, target.multiprocessors);
    if (!isGemm(kind) || isChain() || kind == Kind::Wgmma || !target.hasDependentLaunch ||
        schedule[Field::PDL] == 0 || each > MostBlocks)
      return std::nullopt;
    const Gemm &gemm = problems[0]->structure.gemm;
    Settings settings(group);
    WarpGemm shape(*instructionFor(gemm, settings, schedule), gemm, settings, schedule);
    auto bytes = static_cast<int64_t>(
        llvm::alignDown((target.sharedBytesPerBlock + Reserved) / (each + 1), 128));
    return bytes > shape.sharedBytes ? std::optional(bytes) : std::nullopt;
  }

  /// The symbols that the group mentions, with no values. Also notes the largest offset.
  NamedAttrList collectSymbols() {
    kg::Symbols symbols(group);
    NamedAttrList used;
    auto note = [&](kg::SizeAttr size) {
      for (StringAttr name : size.getSymbols())
        used.set(name, builder.getAttr<kg::SymbolAttr>(0, symbols.lookup(name).getMultiple()));
      largest = std::max(largest, std::abs(symbols.valueOf(size)));
    };
    group.walk([&](kg::AxisOp axis) { note(axis.getExtent()); });
    group.walk([&](kg::ExtentOp extent) { note(extent.getSize()); });
    for (Value argument : arguments)
      if (auto type = dyn_cast<kg::TensorType>(argument.getType())) {
        int64_t span = 0;
        for (auto [extent, stride] : llvm::zip(type.getShape(), type.getStrides())) {
          note(extent);
          note(stride);
          span +=
              std::max<int64_t>(symbols.valueOf(extent) - 1, 0) * std::abs(symbols.valueOf(stride));
        }
        largest = std::max(largest, span);
      }
    return used;
  }

  kg::LaunchOp outline(int64_t grid) {
    Location loc = group.getLoc();
    llvm::SetVector<Value> captured;
    getUsedValuesDefinedAbove(group.getRegion(), captured);
    for (Value value : captured)
      if (!matchPattern(value, m_Constant()))
        arguments.insert(value);
    DictionaryAttr symbols = collectSymbols().getDictionary(builder.getContext());
    size_t firstSymbol = arguments.size();
    for (NamedAttribute symbol : symbols)
      arguments.insert(
          kg::ExtentOp::create(builder, loc, builder.getAttr<kg::SizeAttr>(1, symbol.getName())));

    auto host = group->getParentOfType<func::FuncOp>();
    auto kernel = func::FuncOp::create(
        loc, "kernel", builder.getFunctionType(ValueRange(arguments.getArrayRef()).getTypes(), {}));
    SymbolTable(host->getParentOp()).insert(kernel);
    kernel->setAttr(kg::SymbolsKey, symbols);
    kernel->setAttr(kg::ThreadsKey, builder.getI64IntegerAttr(threads));
    if (std::optional<int64_t> bytes = sharedToSpread(grid))
      kernel->setAttr(kg::LeastSharedKey, builder.getI64IntegerAttr(*bytes));
    // Positions past the end of a tile must not wrap either, so there is a margin.
    if (std::max(largest, grid * threads) >= (int64_t{1} << 31) - (int64_t{1} << 24))
      kernel->setAttr(kg::WideKey, builder.getUnitAttr());
    for (auto [index, symbol] : llvm::enumerate(symbols))
      kernel.setArgAttr(firstSymbol + index, kg::SymbolKey, symbol.getName());
    auto launch =
        kg::LaunchOp::create(builder, loc, kernel.getName(), grid, arguments.getArrayRef());

    builder.setInsertionPointToEnd(kernel.addEntryBlock());
    IRMapping mapping;
    mapping.map(arguments, kernel.getArguments());
    for (Value value : captured)
      if (!arguments.contains(value))
        builder.clone(*value.getDefiningOp(), mapping);
    builder.clone(*group, mapping);
    func::ReturnOp::create(builder, loc);
    group.erase();
    return launch;
  }

  kg::GroupOp group;
  const Schedule &schedule;
  Kind kind;
  const Target &target;
  Problems problems;
  OpBuilder builder;
  /// Tensor maps come first, as they have the strictest alignment.
  llvm::SetVector<Value> arguments;
  int64_t threads = 0, blocks = 0, largest = 0;
};

/// Lets `later` load what `earlier` does not write while that is still running, and makes it start
/// at the end, where the data that `earlier` read last is still in L2.
void chain(kg::LaunchOp earlier, kg::LaunchOp later) {
  auto kernelOf = [](kg::LaunchOp launch) {
    return SymbolTable::lookupNearestSymbolFrom<func::FuncOp>(launch, launch.getKernelAttr());
  };
  func::FuncOp first = kernelOf(earlier), second = kernelOf(later);
  DenseSet<Value> read, written;
  for (auto [passed, argument] : llvm::zip(earlier.getArguments(), first.getArguments()))
    if (isa<kg::TensorType>(passed.getType()))
      (llvm::any_of(argument.getUsers(), llvm::IsaPred<kg::StoreOp, kg::PartialOp>) ? written
                                                                                    : read)
          .insert(kg::rootOf(passed));
  // A result may be the same memory as an input.
  if (llvm::any_of(written, llvm::IsaPred<BlockArgument>))
    return;
  auto unit = UnitAttr::get(later.getContext());
  for (auto [index, passed] : llvm::enumerate(later.getArguments()))
    if (isa<kg::TensorType>(passed.getType()) && !written.contains(kg::rootOf(passed))) {
      second.setArgAttr(index, kg::IndependentKey, unit);
      first->setAttr(kg::FollowedKey, unit);
      if (read.contains(kg::rootOf(passed)) && !first->hasAttr(kg::ReversedKey))
        second->setAttr(kg::ReversedKey, unit);
    }
}

struct Tile : impl::TileBase<Tile> {
  void runOnOperation() override {
    Settings settings(getOperation());
    for (auto function : llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      if (function->hasAttr(kg::ThreadsKey))
        continue;
      kg::LaunchOp previous;
      for (auto group : llvm::to_vector(function.getOps<kg::GroupOp>())) {
        FailureOr<Schedule> schedule = scheduleOf(group);
        if (failed(schedule))
          return signalPassFailure();
        kg::LaunchOp launch = Outliner(group, *schedule, settings).run();
        if (launch && previous)
          chain(previous, launch);
        if (launch)
          previous = launch;
      }
    }
  }
};

} // namespace
} // namespace kgen
