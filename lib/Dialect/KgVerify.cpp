// The verifiers of what holds kg ops: modules, functions, groups and nests.
#include "kgen/Dialect/Tile.h"
#include "kgen/Support/Error.h"

using namespace mlir;

namespace kgen::kg {
namespace {

bool isScalar(Type type) { return type.isIndex() || type.isInteger(1) || toDType(type); }

bool isKnown(Type type) {
  return TypeSwitch<Type, bool>(type)
      .Case<VectorType, simt::PointerType, simt::RegistersType>(
          [](auto holder) { return toDType(holder.getElementType()).has_value(); })
      .Case<TensorType, TensorMapType, tile::SharedType, tile::RegistersType, tile::RingType>(
          [](auto) { return true; })
      .Default(isScalar);
}

bool belongs(Operation *op, Stage stage) {
  Operation *parent = op->getParentOp();
  bool inKernel = op->getParentOfType<func::FuncOp>()->hasAttr(ThreadsKey);
  if (stage == Stage::Threads)
    return !isa_and_present<KgDialect, tile::TileDialect>(op->getDialect()) &&
           !isa<func::FuncOp, ModuleOp>(op);
  // A tile.program checks its own contents.
  if (isa<tile::ProgramOp, tile::BufferOp, tile::RingOp, tile::KeysOp>(op) ||
      op->getParentOfType<tile::ProgramOp>())
    return inKernel;
  if (isa<GroupOp>(parent))
    return isa<NestOp>(op);
  if (isa<NestOp>(parent)) {
    if (isa<GemmOp, PartialOp, MergeOp, NeededOp, PoolOp, ScanOp, TileOp>(op))
      return isa<TileOp>(op) ? inKernel : stage != Stage::Statements;
    return isa<AxisOp, ExtentOp, LiteralOp, LoadOp, StoreOp, RoundOp, SigmoidOp, WeightOp,
               ReduceOp>(op) ||
           (isa<arith::ArithDialect, math::MathDialect>(op->getDialect()) &&
            op->getNumResults() == 1 && isScalar(op->getResult(0).getType()));
  }
  if (isa<NestOp>(op))
    return stage == Stage::Statements;
  if (isa<GroupOp>(op))
    return inKernel || stage == Stage::Groups;
  return isa<arith::ConstantOp, func::ReturnOp>(op) ||
         (!inKernel && isa<AllocOp, ViewOp, ExtentOp, TensorMapOp, LaunchOp>(op));
}

/// The types of an op's values, and the sizes in those and in its attributes.
LogicalResult verifyTypes(Operation *op) {
  SmallVector<Type> types(op->getResultTypes());
  if (auto function = dyn_cast<func::FuncOp>(op))
    llvm::append_range(types, function.getArgumentTypes());
  Symbols symbols(op);
  AttrTypeWalker walker;
  walker.addWalk([&](SizeAttr size) -> WalkResult {
    for (StringAttr name : size.getSymbols())
      if (SymbolAttr symbol = symbols.lookup(name); !symbol || symbol.getMultiple() < 1)
        return op->emitOpError() << "uses the symbol " << name
                                 << ", which kg.symbols does not declare with a positive multiple";
    return WalkResult::advance();
  });
  for (Type type : types) {
    if (!isKnown(type))
      return op->emitOpError() << "has the type " << type << ", which kgen does not know";
    if (walker.walk(type).wasInterrupted())
      return failure();
  }
  return failure(walker.walk(op->getAttrDictionary()).wasInterrupted());
}

LogicalResult verifyKernel(func::FuncOp kernel, Stage stage) {
  auto threads = kernel->getAttrOfType<IntegerAttr>(ThreadsKey);
  if (!threads || threads.getInt() < 1 || threads.getInt() > 1024)
    return kernel.emitOpError("needs kg.threads from 1 to 1024");
  if (stage == Stage::Threads)
    return success();
  if (!llvm::hasSingleElement(kernel.getOps<GroupOp>()))
    return kernel.emitOpError("is a kernel, and needs exactly one kg.group");
  for (unsigned i = 0; i < kernel.getNumArguments(); ++i)
    if (auto name = kernel.getArgAttrOfType<StringAttr>(i, SymbolKey);
        name && !(Symbols(kernel).lookup(name) && kernel.getArgumentTypes()[i].isIndex()))
      return kernel.emitOpError() << "must pass " << name << " as an index, and declare it";
  return success();
}

template <class Op> LogicalResult verifyByAnalysis(Op op) {
  auto function = op->template getParentOfType<func::FuncOp>();
  if (!function)
    return op.emitOpError("is outside a function");
  if (!function->hasAttr(SymbolsKey) && !function->hasAttr(ThreadsKey) &&
      failed(verifyFunction(function)))
    return failure();
  return cast<AnalysisVerifier>(op->getDialect())->verify(op);
}

} // namespace

Stage stageOf(func::FuncOp function) {
  if (function->hasAttr(simt::SharedKey))
    return Stage::Threads;
  if (function->hasAttr(ThreadsKey) || !function.getOps<LaunchOp>().empty())
    return Stage::Tiled;
  return function.getOps<GroupOp>().empty() ? Stage::Statements : Stage::Groups;
}

LogicalResult verifyFunction(func::FuncOp function) {
  if (!function.getBody().hasOneBlock() || function.getNumResults() > 0)
    return function.emitOpError("needs a body of one block, and no results");
  Stage stage = stageOf(function);
  if ((stage == Stage::Threads || function->hasAttr(ThreadsKey)) &&
      failed(verifyKernel(function, stage)))
    return failure();
  WalkResult walked = function.walk<WalkOrder::PreOrder>([&](Operation *op) -> WalkResult {
    if (op != function && !belongs(op, stage))
      return op->emitOpError() << "cannot be in this " << op->getParentOp()->getName();
    return verifyTypes(op);
  });
  return failure(walked.wasInterrupted());
}

LogicalResult KgDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  StringAttr name = attribute.getName();
  if (auto function = dyn_cast<func::FuncOp>(op);
      function && name == (op->hasAttr(SymbolsKey) ? SymbolsKey : ThreadsKey))
    return verifyFunction(function);
  if (llvm::is_contained(llvm::make_first_range(CardFigures), std::string_view(name.strref()))) {
    int64_t most = name.strref().ends_with("_bytes") ? 1 << 30 : 1 << 16;
    auto count = dyn_cast<IntegerAttr>(attribute.getValue());
    if (!count || count.getInt() < 1 || count.getInt() > most)
      return op->emitOpError() << "needs " << name.strref() << " from 1 to " << most;
  }
  if (name == TargetKey) {
    try {
      targetOf(op);
    } catch (const ValueError &error) {
      return op->emitError(error.what());
    }
  }
  return success();
}

LogicalResult NestOp::verifyRegions() { return verifyByAnalysis(*this); }
LogicalResult GroupOp::verifyRegions() { return verifyByAnalysis(*this); }

} // namespace kgen::kg
