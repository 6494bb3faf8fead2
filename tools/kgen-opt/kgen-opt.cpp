// Runs any pass or the whole pipeline on `.kg` or `.mlir`, and prints IR or the final source.
#include "PassOrder.h"
#include "Source.h"
#include "kgen/Compiler/Options.h"
#include "kgen/Printer/Printer.h"
#include "kgen/Schedule/Problem.h"
#include "kgen/Support/Error.h"
#include "kgen/Transforms/Passes.h"

#include "mlir/IR/AsmState.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/ToolOutputFile.h"

using namespace mlir;
namespace cl = llvm::cl;

namespace {

enum class Output : uint8_t { Ir, Source, Body };

struct Flags {
  cl::opt<std::string> input{cl::Positional, cl::desc("<.kg or .mlir file>"), cl::init("-")};
  cl::opt<std::string> output{"o", cl::desc("Where to write"), cl::init("-")};
  cl::opt<Output> emit{
      "emit", cl::desc("What to print"), cl::init(Output::Ir),
      cl::values(clEnumValN(Output::Ir, "ir", "The IR after the passes"),
                 clEnumValN(Output::Source, "source",
                            "CUDA or HIP; runs the pipeline if no pass is named"),
                 clEnumValN(Output::Body, "body", "The same without the prelude"))};
  cl::opt<bool> split{"split-input-file",
                      cl::desc("Treat the parts between '// -----' or '# -----' lines apart")};
  cl::opt<bool> verify{"verify-diagnostics",
                       cl::desc("Check diagnostics against expected-* comments")};
  cl::list<std::string> targets{"target", cl::desc("The chip; by default the module's, or sm_90")};
  cl::opt<std::string> config{"config", cl::desc("Schedule fields that override the cost model")};
  cl::opt<bool> tf32{"tf32", cl::desc("Let f32 GEMMs use tf32")};
  PassPipelineCLParser passes{"", "Passes to run"};
};

LogicalResult write(ModuleOp module, const Flags &flags, raw_ostream &out) {
  if (flags.emit == Output::Ir) {
    module.print(out);
    return success();
  }
  for (auto kernel : module.getOps<func::FuncOp>()) {
    FailureOr<kgen::KernelSource> source = kgen::printKernel(kernel, kgen::Settings(module).target);
    if (failed(source))
      return failure();
    out << (flags.emit == Output::Source ? source->prelude : "") << source->body;
  }
  return success();
}

LogicalResult transform(MLIRContext &context, llvm::SourceMgr &sources, const Flags &flags,
                        raw_ostream &out) {
  StringRef text = sources.getMemoryBuffer(sources.getMainFileID())->getBuffer();
  OwningOpRef<ModuleOp> module = StringRef(flags.input).ends_with_insensitive(".kg")
                                     ? kgen::readSource(context, text, flags.input)
                                     : parseSourceFile<ModuleOp>(sources, &context);
  if (!module || failed(verify(*module)))
    return failure();
  kgen::Target target =
      flags.targets.empty() ? kgen::Settings(*module).target : kgen::lookupTarget(flags.targets[0]);
  if (!flags.targets.empty() || !flags.config.empty() || flags.tf32)
    kgen::applyOptions(*module, target, {.config = flags.config, .tf32 = flags.tf32});
  for (Operation &op : module->getOps()) {
    auto function = dyn_cast<func::FuncOp>(op);
    if (failed(function ? kgen::kg::verifyFunction(function)
                        : op.emitOpError("is outside a function")))
      return failure();
  }
  // Again, since the flags may have changed the target.
  if (failed(verify(*module)))
    return failure();

  PassManager passes(&context, ModuleOp::getOperationName(), OpPassManager::Nesting::Implicit);
  passes.addInstrumentation(kgen::createPassGuard());
  auto report = [&](const Twine &message) -> LogicalResult {
    return emitError(UnknownLoc::get(&context), message);
  };
  if (failed(applyPassManagerCLOptions(passes)) ||
      failed(flags.passes.addToPipeline(passes, report)))
    return failure();
  applyDefaultTimingPassManagerCLOptions(passes);
  if (passes.empty() && flags.emit != Output::Ir) {
    kgen::addPlanningPasses(passes);
    kgen::addLoweringPasses(passes);
  }
  if (passes.empty() && kgen::readsGradient())
    passes.addPass(kgen::createDifferentiate());
  return failure(failed(passes.run(*module)) || failed(write(*module, flags, out)));
}

LogicalResult process(StringRef text, const Flags &flags, raw_ostream &out) {
  DialectRegistry registry;
  kgen::registerDialects(registry);
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  context.printOpOnDiagnostic(false);
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(text, flags.input), {});
  try {
    if (!flags.verify) {
      SourceMgrDiagnosticHandler handler(sources, &context);
      return transform(context, sources, flags, out);
    }
    SourceMgrDiagnosticVerifierHandler handler(sources, &context);
    (void)transform(context, sources, flags, out);
    return handler.verify();
  } catch (const std::exception &error) {
    llvm::errs() << error.what() << "\n";
    return failure();
  }
}

void registerPassesAndPipelines() {
  kgen::registerKgenPasses();
  registerCanonicalizer();
  registerCSE();
  registerLoopInvariantCodeMotion();
  PassPipelineRegistration<>("kgen-plan", "The passes up to and including tiling",
                             kgen::addPlanningPasses);
  PassPipelineRegistration<>("kgen-lower", "The passes after tiling", kgen::addLoweringPasses);
  PassPipelineRegistration<>("kgen-pipeline", "All passes", [](OpPassManager &passes) {
    kgen::addPlanningPasses(passes);
    kgen::addLoweringPasses(passes);
  });
}

} // namespace

int main(int argc, char **argv) {
  registerPassesAndPipelines();
  registerAsmPrinterCLOptions();
  registerPassManagerCLOptions();
  registerDefaultTimingManagerCLOptions();
  Flags flags;
  cl::ParseCommandLineOptions(argc, argv, "kgen's pass driver\n");
  if (!llvm::all_equal(flags.targets)) {
    llvm::errs() << "--target is given as " << llvm::join(flags.targets, " and ")
                 << ", but kgen-opt takes one target\n";
    return 1;
  }
  for (const char *name : {"op", "config", "emit", "o"})
    if (cl::getRegisteredOptions().lookup(name)->getNumOccurrences() > 1)
      llvm::errs() << "warning: --" << name << " is repeated, and only the last counts\n";
  // An empty target stands for the default.
  if (llvm::is_contained(flags.targets, ""))
    flags.targets.clear();

  std::string problem;
  std::unique_ptr<llvm::MemoryBuffer> input = openInputFile(flags.input, &problem);
  std::unique_ptr<llvm::ToolOutputFile> output =
      input ? openOutputFile(flags.output, &problem) : nullptr;
  if (!output) {
    llvm::errs() << problem << "\n";
    return 1;
  }
  SmallVector<StringRef> parts = {input->getBuffer()};
  if (flags.split)
    parts.pop_back_val().split(
        parts, StringRef(flags.input).ends_with_insensitive(".kg") ? "# -----" : "// -----");
  bool ok = true;
  for (StringRef part : parts)
    ok &= succeeded(process(part, flags, output->os()));
  if (ok)
    output->keep();
  return ok ? 0 : 1;
}
