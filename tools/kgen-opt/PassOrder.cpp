#include "PassOrder.h"

#include "kgen/Dialect/Kg.h"

#include "mlir/Pass/Pass.h"

using namespace mlir;

namespace kgen {
namespace {

using kg::Stage;

LogicalResult checkStage(ModuleOp module, StringRef pass) {
  bool onStatements = llvm::is_contained<std::initializer_list<StringRef>>(
      {"kgen-differentiate", "kgen-lower-scatters", "kgen-block-prefixes", "kgen-mark-windows",
       "kgen-forward-stores", "kgen-factor-sums", "kgen-narrow-operands", "kgen-form-chains",
       "kgen-online-reductions", "kgen-relax-math", "kgen-form-fma"},
      pass);
  bool onGroups = pass == "kgen-choose-schedule" || pass == "kgen-tile";
  bool onKernels = llvm::is_contained<std::initializer_list<StringRef>>(
      {"kgen-build-tiles", "kgen-select-mma", "kgen-pipeline-tiles", "kgen-allocate-shared"}, pass);
  for (auto function : module.getOps<func::FuncOp>()) {
    Stage stage = kg::stageOf(function);
    if (onStatements && stage != Stage::Statements)
      return function.emitOpError() << "has been fused; run " << pass << " before kgen-fuse";
    if (onGroups && !function.getOps<kg::NestOp>().empty())
      return function.emitOpError() << "has nests in no group; run kgen-fuse before " << pass;
    if (onKernels && (!function.getOps<kg::NestOp>().empty() || stage == Stage::Groups))
      return function.emitOpError() << "has no kernels; run kgen-tile before " << pass;
    if (pass == "kgen-vectorize" && stage != Stage::Threads)
      return function.emitOpError("is not a thread's program; run kgen-distribute first");
  }
  return success();
}

struct PassGuard : PassInstrumentation {
  void runBeforePass(Pass *pass, Operation *op) override {
    auto module = dyn_cast<ModuleOp>(op);
    if (module && failed(checkStage(module, pass->getArgument())))
      signalPassFailure(pass);
  }
};

} // namespace

std::unique_ptr<PassInstrumentation> createPassGuard() { return std::make_unique<PassGuard>(); }

} // namespace kgen
