// Rewrites each kernel as the program of one thread.
#include "kgen/Analysis/Packed.h"
#include "kgen/Lowering/Kernel.h"
#include "kgen/Transforms/Passes.h"

using namespace mlir;

namespace kgen {
#define GEN_PASS_DEF_DISTRIBUTE
#include "kgen/Passes.h.inc"

namespace {

/// An empty function that takes pointers where `tiled` takes tensors.
func::FuncOp declareLowered(func::FuncOp tiled) {
  OpBuilder builder(tiled);
  SmallVector<Type> types(tiled.getArgumentTypes());
  SmallVector<DictionaryAttr> facts;
  kg::Symbols symbols(tiled);
  for (auto [index, type] : llvm::enumerate(types)) {
    NamedAttrList fact;
    if (auto tensor = dyn_cast<kg::TensorType>(type)) {
      type = builder.getType<simt::PointerType>(tensor.getElementType());
      fact.set(simt::AlignKey, builder.getI64IntegerAttr(tensor.getAlignment()));
    } else if (isa<kg::TensorMapType>(type)) {
      type = builder.getType<kg::TensorMapType>(ArrayRef<kg::SideAttr>());
    } else if (auto name = tiled.getArgAttrOfType<StringAttr>(index, kg::SymbolKey)) {
      fact.set(simt::MultipleKey, builder.getI64IntegerAttr(symbols.lookup(name).getMultiple()));
    }
    facts.push_back(fact.getDictionary(builder.getContext()));
  }
  auto lowered = func::FuncOp::create(builder, tiled.getLoc(), tiled.getName(),
                                      builder.getFunctionType(types, {}), {}, facts);
  for (StringRef key : {kg::ThreadsKey, kg::WideKey})
    if (Attribute value = tiled->getAttr(key))
      lowered->setAttr(key, value);
  builder.setInsertionPointToEnd(lowered.addEntryBlock());
  func::ReturnOp::create(builder, tiled.getLoc());
  return lowered;
}

Section lowerNest(Kernel &kernel, Problem &problem, Kind kind) {
  if (kind == Kind::Plain)
    return lowerPlain(kernel, problem);
  if (kind == Kind::Map)
    return lowerMap(kernel, problem);
  if (problem.structure.scan)
    return lowerScan(kernel, problem);
  return isGemm(kind) ? lowerGemm(kernel, problem) : lowerReduce(kernel, problem);
}

/// Gives each nest a range of the blocks.
void lowerSections(Kernel &kernel, const Problems &problems) {
  Builder &b = kernel.b;
  Index block = b.index(b.pure<simt::BlockIdOp>());
  // Ranks within a cluster must stay as they are.
  if (kernel.tiled->hasAttr(kg::ReversedKey) && kernel.schedule[Field::CL] == 1)
    block = b.index(b.pure<simt::BlockCountOp>()) - (block + 1);
  for (auto [index, problem] : llvm::enumerate(problems)) {
    Section section = lowerNest(kernel, *problem, kindOf(problems, index, kernel.schedule));
    b.releaseShared();
    b.when(problems.size() == 1 ? b.boolean(true) : block < section.blocks,
           [&] { section.emit(block); });
    block = block - section.blocks;
  }
}

bool lacksItsTable(tile::DecodeOp op) {
  std::optional<Packed> packed = Packed::of(op.getValue());
  std::optional<Decoding> decoding = packed ? Decoding::of(*packed) : std::nullopt;
  return (op.getTable() ? tile::bytesOf(op.getTable().getType()) : 0) !=
         (decoding && decoding->lookedUp ? Decoding::TableRows * Decoding::TableRowBytes : 0);
}

/// Names the pass that has yet to run on a group of GEMMs, if one has.
LogicalResult checkTiles(kg::GroupOp group) {
  for (kg::NestOp nest : group.getNests())
    if (nest.getOps<tile::ProgramOp>().empty())
      return nest.emitOpError("has no tile.program; run kgen-build-tiles first");
  auto finds = [&]<class Op>(const char *message, bool (*isUnready)(Op)) {
    return group
        .walk([&](Op op) {
          return isUnready(op) ? WalkResult(op.emitOpError(message)) : WalkResult::advance();
        })
        .wasInterrupted();
  };
  const char *unplaced = "has no offset; run kgen-allocate-shared first";
  return failure(
      finds(
          "has no instruction; run kgen-select-mma first",
          +[](tile::MmaOp op) { return !op.isSelected(); }) ||
      finds(
          "has no loader; run kgen-pipeline-tiles first", +[](tile::StageOp) { return true; }) ||
      finds(
          unplaced, +[](tile::BufferOp op) { return !op.getOffset(); }) ||
      finds("needs a table of 32 KiB if its codes are looked up, and otherwise none",
            lacksItsTable) ||
      finds(unplaced, +[](tile::RingOp op) { return !op.getOffset(); }));
}

LogicalResult distribute(func::FuncOp tiled, kg::GroupOp group) {
  FailureOr<Schedule> schedule = scheduleOf(group);
  if (failed(schedule))
    return failure();
  if (isGemm(schedule->kind.value_or(Kind::Plain)) && failed(checkTiles(group)))
    return failure();

  func::FuncOp lowered = declareLowered(tiled);
  Kernel kernel(tiled, lowered, *schedule);
  Problems problems = problemsOf(group);
  if (!group.getOps<tile::RingOp>().empty())
    lowerPersistent(kernel, problems);
  else
    lowerSections(kernel, problems);

  if (auto least = tiled->getAttrOfType<IntegerAttr>(kg::LeastSharedKey))
    kernel.b.reachShared(
        std::min<int64_t>(least.getInt(), kernel.settings.target.sharedBytesPerBlock));
  lowered->setAttr(simt::SharedKey, kernel.b.getI64IntegerAttr(kernel.b.sharedBytes()));
  if (int64_t waves = schedule->lookup(Field::EU).value_or(0))
    lowered->setAttr(simt::WavesKey, kernel.b.getI64IntegerAttr(waves));
  return success();
}

struct Distribute : impl::DistributeBase<Distribute> {
  void runOnOperation() override {
    for (auto function : llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      if (function->hasAttr(simt::SharedKey))
        continue;
      bool isKernel = function->hasAttr(kg::ThreadsKey);
      for (Operation &op : function.getOps()) {
        auto group = dyn_cast<kg::GroupOp>(op);
        if (!isKernel && (group || isa<kg::NestOp>(op))) {
          op.emitOpError("is not in a kernel; run kgen-tile first");
          return signalPassFailure();
        }
        if (group && failed(distribute(function, group)))
          return signalPassFailure();
      }
      function.erase();
    }
  }
};

} // namespace
} // namespace kgen
