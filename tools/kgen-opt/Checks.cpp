#include "Checks.h"

#include "kgen/Analysis/Needed.h"
#include "kgen/Dialect/Simt.h"
#include "kgen/Schedule/Reduce.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Pass/Pass.h"

using namespace mlir;

namespace kgen {
namespace {

enum class Stage : uint8_t { Statements, Groups, Tiled, Threads };

Stage stageOf(func::FuncOp function) {
  if (function->hasAttr(simt::SharedKey))
    return Stage::Threads;
  if (function->hasAttr(kg::ThreadsKey) || !function.getOps<kg::LaunchOp>().empty())
    return Stage::Tiled;
  return function.getOps<kg::GroupOp>().empty() ? Stage::Statements : Stage::Groups;
}

bool isScalar(Type type) { return type.isIndex() || type.isInteger(1) || kg::toDType(type); }

bool isKnown(Type type) {
  return TypeSwitch<Type, bool>(type)
      .Case<VectorType, simt::PointerType, simt::RegistersType>(
          [](auto holder) { return kg::toDType(holder.getElementType()).has_value(); })
      .Case<kg::TensorType, kg::TensorMapType>([](auto) { return true; })
      .Default(isScalar);
}

bool belongs(Operation *op, Stage stage) {
  Operation *parent = op->getParentOp();
  bool inKernel = op->getParentOfType<func::FuncOp>()->hasAttr(kg::ThreadsKey);
  if (stage == Stage::Threads)
    return !isa<kg::KgDialect>(op->getDialect()) && !isa<func::FuncOp, ModuleOp>(op);
  if (isa<kg::GroupOp>(parent))
    return isa<kg::NestOp>(op);
  if (isa<kg::NestOp>(parent)) {
    if (isa<kg::PartialOp, kg::MergeOp, kg::NeededOp, kg::TileOp>(op))
      return isa<kg::TileOp>(op) ? inKernel : stage != Stage::Statements;
    return isa<kg::AxisOp, kg::ExtentOp, kg::LiteralOp, kg::LoadOp, kg::StoreOp, kg::RoundOp,
               kg::SigmoidOp, kg::ReduceOp>(op) ||
           (isa<arith::ArithDialect, math::MathDialect>(op->getDialect()) &&
            op->getNumResults() == 1 && isScalar(op->getResult(0).getType()));
  }
  if (isa<kg::NestOp>(op))
    return stage == Stage::Statements;
  if (isa<kg::GroupOp>(op))
    return inKernel || stage == Stage::Groups;
  return isa<arith::ConstantOp, func::ReturnOp>(op) ||
         (!inKernel &&
          isa<kg::AllocOp, kg::ViewOp, kg::ExtentOp, kg::TensorMapOp, kg::LaunchOp>(op));
}

/// The types of an op's values, and the sizes in those and in its attributes.
LogicalResult checkTypes(Operation *op) {
  SmallVector<Type> types(op->getResultTypes());
  if (auto function = dyn_cast<func::FuncOp>(op))
    llvm::append_range(types, function.getArgumentTypes());
  kg::Symbols symbols(op);
  AttrTypeWalker walker;
  walker.addWalk([&](kg::SizeAttr size) -> WalkResult {
    for (StringAttr name : size.getSymbols())
      if (kg::SymbolAttr symbol = symbols.lookup(name); !symbol || symbol.getMultiple() < 1)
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

LogicalResult checkAccess(const Access &access, FreeAxes &free) {
  Operation *op = access.op;
  kg::Symbols symbols(op);
  for (auto [subscript, extent] : llvm::zip(access.subscripts, access.type().getShape())) {
    std::optional<int64_t> constant = getConstantIntValue(subscript);
    if (subscript.getType().isIndex() && !constant &&
        (!subscript.getDefiningOp<kg::AxisOp>() ||
         symbols.valueOf(extentOf(subscript)) > symbols.valueOf(extent)))
      return op->emitOpError("has a subscript that is not an axis within the tensor's extent");
  }
  if (Attribute map = op->getAttr(kg::MapKey)) {
    ArrayRef<Type> passed = op->getParentOfType<func::FuncOp>().getArgumentTypes();
    auto number = static_cast<size_t>(getConstantIntValue(map).value_or(-1));
    if (number >= passed.size() || !isa<kg::TensorMapType>(passed[number]))
      return op->emitOpError("has a kg.map that is not the number of a tensor map argument");
  }
  if (!access.writes())
    return success();
  if (Value root = kg::rootOf(access.tensor); root.getDefiningOp<kg::AllocOp>())
    for (auto load : op->getBlock()->getOps<kg::LoadOp>())
      if (kg::rootOf(load.getTensor()) == root)
        return load.emitOpError("reads a temporary before its nest has written it");
  if (!subtract(free.of(op->getOperand(0)), free.of(access.subscripts)).empty())
    return op->emitOpError("writes a value that varies along an axis that its subscripts lack");
  Type computed = kg::computeType(access.type().getElementType());
  if (isa<kg::StoreOp>(op) && op->getOperand(0).getType() != computed)
    return op->emitOpError() << "needs a value of type " << computed;
  return success();
}

LogicalResult checkPartials(Operation *op, ValueRange fields, size_t subscripts) {
  auto partial = dyn_cast<kg::PartialOp>(op);
  auto reduce = partial ? partial.getValue().getDefiningOp<kg::ReduceOp>() : kg::ReduceOp();
  if (partial && !reduce)
    return op->emitOpError("must save the result of a kg.reduce");
  kg::Reduction kind = partial ? reduce.getKind() : cast<kg::MergeOp>(op).getKind();
  size_t wanted = stateOf(kind, Float32Type::get(op->getContext())).size();
  // A variance may have a residue, and a mean may be merged from the state of a variance.
  bool mayBeVariance = kind == kg::Reduction::Var || (!partial && kind == kg::Reduction::Mean);
  bool counted =
      fields.size() == wanted || (mayBeVariance && (fields.size() == 3 || fields.size() == 4));
  if (counted && llvm::all_of(fields.getTypes(), [&](Type field) {
        auto type = cast<kg::TensorType>(field);
        return type.getRank() == subscripts + 1 && type.getShape().back().isStatic() &&
               type.getShape().back().getFactor() > 0;
      }))
    return success();
  return op->emitOpError() << "needs " << wanted
                           << " tensors, each with a last, static axis for the shares";
}

LogicalResult checkOp(Operation *op, FreeAxes &free) {
  if (auto axis = dyn_cast<kg::AxisOp>(op); axis && countOf(axis.getResult()) < 0)
    return op->emitOpError("has a negative extent");
  if (auto reduce = dyn_cast<kg::ReduceOp>(op)) {
    Axes axes(reduce.getAxes());
    if (llvm::any_of(axes, [&](Value axis) { return llvm::count(axes, axis) > 1; }) ||
        !intersect(axes, free.of(reduce.getBounds())).empty())
      return op->emitOpError("must run over different axes, on which its bounds do not depend");
  }
  if (auto needed = dyn_cast<kg::NeededOp>(op))
    if (!needed.getAxis().getDefiningOp<kg::AxisOp>() ||
        !canBound(needed.getBound(), needed.getAxis(), needed.getValue(), free))
      return op->emitOpError("needs an axis of its value, and a bound that is known beforehand");
  if (auto pack = dyn_cast<simt::PackOp>(op)) {
    int64_t count = pack.getType().getNumElements(), bits = pack.getType().getElementTypeBitWidth();
    if (std::ssize(pack.getElements()) != count || bits > 32 || count * bits % 32 != 0)
      return op->emitOpError("needs one operand for each element, and whole words of them");
  }
  if (auto partial = dyn_cast<kg::PartialOp>(op);
      partial && failed(checkPartials(op, partial.getFields(), partial.getSubscripts().size())))
    return failure();
  if (auto merge = dyn_cast<kg::MergeOp>(op);
      merge && failed(checkPartials(op, merge.getFields(), merge.getSubscripts().size())))
    return failure();
  std::optional<Access> access = Access::of(op);
  return access ? checkAccess(*access, free) : success();
}

LogicalResult checkKernel(func::FuncOp kernel, Stage stage) {
  auto threads = kernel->getAttrOfType<IntegerAttr>(kg::ThreadsKey);
  if (!threads || threads.getInt() < 1 || threads.getInt() > 1024)
    return kernel.emitOpError("needs kg.threads from 1 to 1024");
  if (stage == Stage::Threads)
    return success();
  if (!llvm::hasSingleElement(kernel.getOps<kg::GroupOp>()))
    return kernel.emitOpError("is a kernel, and needs exactly one kg.group");
  for (unsigned i = 0; i < kernel.getNumArguments(); ++i)
    if (auto name = kernel.getArgAttrOfType<StringAttr>(i, kg::SymbolKey);
        name && !(kg::Symbols(kernel).lookup(name) && kernel.getArgumentTypes()[i].isIndex()))
      return kernel.emitOpError() << "must pass " << name << " as an index, and declare it";
  return success();
}

LogicalResult checkFunction(func::FuncOp function) {
  if (!function.getBody().hasOneBlock() || function.getNumResults() > 0)
    return function.emitOpError("needs a body of one block, and no results");
  Stage stage = stageOf(function);
  if ((stage == Stage::Threads || function->hasAttr(kg::ThreadsKey)) &&
      failed(checkKernel(function, stage)))
    return failure();
  FreeAxes free;
  WalkResult walked = function.walk<WalkOrder::PreOrder>([&](Operation *op) -> WalkResult {
    if (op != function && !belongs(op, stage))
      return op->emitOpError() << "cannot be in this " << op->getParentOp()->getName();
    return failure(failed(checkTypes(op)) || failed(checkOp(op, free)));
  });
  return success(!walked.wasInterrupted() &&
                 llvm::all_of(function.getOps<kg::GroupOp>(),
                              [](kg::GroupOp group) { return succeeded(checkSchedule(group)); }));
}

LogicalResult checkStage(ModuleOp module, StringRef pass) {
  bool onStatements = llvm::is_contained<std::initializer_list<StringRef>>(
      {"kgen-differentiate", "kgen-forward-stores", "kgen-factor-sums", "kgen-narrow-operands",
       "kgen-relax-math", "kgen-form-fma"},
      pass);
  bool onGroups =
      pass == "kgen-choose-schedule" || pass == "kgen-select-mma" || pass == "kgen-tile";
  for (auto function : module.getOps<func::FuncOp>()) {
    Stage stage = stageOf(function);
    if (onStatements && stage != Stage::Statements)
      return function.emitOpError() << "has been fused; run " << pass << " before kgen-fuse";
    if (onGroups && !function.getOps<kg::NestOp>().empty())
      return function.emitOpError() << "has nests in no group; run kgen-fuse before " << pass;
    if (pass == "kgen-vectorize" && stage != Stage::Threads)
      return function.emitOpError("is not a thread's program; run kgen-distribute first");
  }
  return success();
}

struct PassGuard : PassInstrumentation {
  void runBeforePass(Pass *pass, Operation *op) override {
    auto module = dyn_cast<ModuleOp>(op);
    if (module && pass->getArgument().starts_with("kgen-") &&
        (failed(checkModule(module)) || failed(checkStage(module, pass->getArgument()))))
      signalPassFailure(pass);
  }
};

} // namespace

LogicalResult checkModule(ModuleOp module) {
  if (auto count = module->getAttrOfType<IntegerAttr>(kg::MultiprocessorsKey);
      count && (count.getInt() < 1 || count.getInt() > 65536))
    return module.emitOpError("needs kg.multiprocessors from 1 to 65536");
  for (Operation &op : module.getOps()) {
    auto function = dyn_cast<func::FuncOp>(op);
    if (!function)
      return op.emitOpError("is outside a function");
    if (failed(checkFunction(function)))
      return failure();
  }
  return success();
}

std::unique_ptr<PassInstrumentation> createPassGuard() { return std::make_unique<PassGuard>(); }

} // namespace kgen
