// Runs the pipeline for the JIT, and turns its IR into plain data.
#include "kgen/Compiler/Compiler.h"

#include "Advice.h"
#include "Explain.h"
#include "InPlace.h"
#include "Label.h"
#include "kgen/Compiler/Options.h"
#include "kgen/Frontend/Instantiate.h"
#include "kgen/Printer/Printer.h"
#include "kgen/Schedule/Chain.h"
#include "kgen/Schedule/Gemm.h"
#include "kgen/Schedule/Reduce.h"
#include "kgen/Support/Error.h"
#include "kgen/Transforms/Passes.h"

#include "mlir/Parser/Parser.h"

using namespace mlir;

namespace kgen {
namespace {

/// A context for one job. None is shared, so jobs need no lock, and what they intern dies with
/// them.
class Job {
public:
  Job() : context(MLIRContext::Threading::DISABLED) {
    DialectRegistry registry;
    registerDialects(registry);
    context.appendDialectRegistry(registry);
    context.printOpOnDiagnostic(false);
    context.getDiagEngine().registerHandler([this](Diagnostic &diagnostic) {
      if (diagnostic.getSeverity() == DiagnosticSeverity::Error && message.empty()) {
        message = diagnostic.str();
        place = diagnostic.getLocation()->findInstanceOf<FileLineColLoc>();
      }
    });
  }

  bool run(ModuleOp module, function_ref<void(OpPassManager &)> addPasses) {
    PassManager passes(&context, ModuleOp::getOperationName());
    passes.enableVerifier(verifies);
    addPasses(passes);
    return succeeded(passes.run(module));
  }

  /// The verifiers take as long as the passes, so only the tests ask for them.
  bool verifies = std::getenv("KGEN_VERIFY") != nullptr;
  MLIRContext context;
  /// The first error.
  std::string message;
  FileLineColLoc place;
};

std::string textOf(Operation *op) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  op->print(stream, OpPrintingFlags().assumeVerified());
  return text;
}

/// A module with only this kernel, and only the options that its code depends on.
std::string identityOf(func::FuncOp kernel) {
  OwningOpRef<ModuleOp> alone = ModuleOp::create(kernel.getLoc());
  for (StringRef key : {kg::TargetKey, kg::DiesKey, kg::Tf32Key, kg::FastAccumulateKey})
    if (Attribute value = kernel->getParentOp()->getAttr(key))
      (*alone)->setAttr(key, value);
  func::FuncOp copy = kernel.clone();
  copy.setName("kernel");
  alone->push_back(copy);
  return textOf(*alone);
}

KernelSource generate(const std::string &identity, const Target &target) {
  Job job;
  OwningOpRef<ModuleOp> module =
      parseSourceString<ModuleOp>(identity, ParserConfig(&job.context, job.verifies));
  FailureOr<KernelSource> source = failure();
  if (module && job.run(*module, addLoweringPasses))
    source = printKernel(*module->getOps<func::FuncOp>().begin(), target);
  if (failed(source))
    throw std::logic_error("kgen could not generate a kernel, which is a bug in kgen: " +
                           job.message);
  return std::move(*source);
}

/// Reads the launches of the operator's function.
class PlanReader {
public:
  PlanReader(func::FuncOp host, const Target &target) : host(host), target(target), symbols(host) {}

  PlanDraft read(const std::string &name) {
    for (auto launch : host.getOps<kg::LaunchOp>()) {
      auto kernel =
          SymbolTable::lookupNearestSymbolFrom<func::FuncOp>(launch, launch.getKernelAttr());
      Schedule schedule = *scheduleOf(*kernel.getOps<kg::GroupOp>().begin());
      KernelDraft draft{.label = labelOf(name, kernel, target.name, schedule.str()),
                        .identity = identityOf(kernel),
                        .config = schedule.str()};
      draft.launch = {
          .blocks = static_cast<int64_t>(launch.getBlocks()),
          .threads = static_cast<int>(kernel->getAttrOfType<IntegerAttr>(kg::ThreadsKey).getInt()),
          .cluster = static_cast<int>(schedule[Field::CL]),
          .overlap = target.hasDependentLaunch && schedule[Field::PDL] != 0};
      for (Value argument : launch.getArguments())
        draft.launch.arguments.push_back(argumentFor(argument, kernel->hasAttr(kg::WideKey)));
      draft.generate = [identity = draft.identity, target = target] {
        return generate(identity, target);
      };
      plan.config += (plan.kernels.empty() ? "" : "+") + draft.config;
      plan.kernels.push_back(std::move(draft));
    }
    plan.inPlace = findInPlacePairs(host);
    return std::move(plan);
  }

private:
  int slotOf(Value argument) {
    return static_cast<int>(host.getArgAttrOfType<IntegerAttr>(
                                    cast<BlockArgument>(argument).getArgNumber(), kg::SlotKey)
                                .getInt());
  }

  Address addressOf(Value tensor) {
    auto type = cast<kg::TensorType>(tensor.getType());
    if (auto view = tensor.getDefiningOp<kg::ViewOp>()) {
      Address address = addressOf(view.getSource());
      for (auto term : view.getOffset().getAsRange<kg::SizeAttr>())
        address.offset += symbols.valueOf(term) * type.getElementBytes();
      return address;
    }
    if (isa<BlockArgument>(tensor))
      return {slotOf(tensor), 0};
    auto [place, isNew] = temporaries.try_emplace(tensor, plan.workspaceBytes);
    if (isNew)
      plan.workspaceBytes +=
          static_cast<int64_t>(llvm::alignTo(bytesOf(tensor.getDefiningOp<kg::AllocOp>()), 256));
    return {Address::Workspace, place->second};
  }

  KernelArgument argumentFor(Value value, bool wide) {
    if (isa<kg::TensorType>(value.getType()))
      return addressOf(value);
    if (auto extent = value.getDefiningOp<kg::ExtentOp>())
      return SizeArgument{symbols.valueOf(extent.getSize()), wide ? DType::I64 : DType::I32};
    auto map = value.getDefiningOp<kg::TensorMapOp>();
    if (!map)
      return ScalarArgument{slotOf(value), *kg::toDType(value.getType())};
    Address base = addressOf(map.getTensor());
    base.offset += static_cast<int64_t>(map.getOffset());
    std::vector<TensorMapArgument::Window> windows;
    for (auto [side, upper] : llvm::zip(map.getType().getSides().drop_front(),
                                        map.getUpper().value_or(ArrayRef<int64_t>())))
      windows.push_back({side.getLower(), upper, side.getStep()});
    return TensorMapArgument{base,
                             static_cast<int>(map.getTensor().getType().getElementBytes()),
                             map.getShape().vec(),
                             map.getStrides().vec(),
                             map.getBox().vec(),
                             static_cast<int>(map.getSwizzle()),
                             windows};
  }

  func::FuncOp host;
  const Target &target;
  kg::Symbols symbols;
  PlanDraft plan;
  DenseMap<Value, int64_t> temporaries;
};

/// The module with a schedule for each group.
OwningOpRef<ModuleOp> schedule(Job &job, const Op &op, const Binding &binding, const Target &target,
                               const CompileOptions &options, bool ranks = false) {
  // A config or a tuned result names kernels by position, and may have been written for the literal
  // plan: the kernels just as fusion makes them.
  bool isPrescribed = !options.config.empty() || !options.tuned.empty();
  for (bool literal : {false, true}) {
    OwningOpRef<ModuleOp> module = instantiate(job.context, op, binding);
    if (ranks)
      (*module)->setAttr(CandidatesKey, ArrayAttr::get(&job.context, {}));
    if (literal)
      (*module)->setAttr(kg::LiteralPlanKey, UnitAttr::get(&job.context));
    applyOptions(*module, target, options);
    if (job.run(*module, addSchedulingPasses))
      return module;
    if (!isPrescribed)
      break;
  }
  if (!job.place)
    throw ValueError(job.message);
  throwCompileError(op, job.place.getFilename().str(), static_cast<int>(job.place.getLine()),
                    static_cast<int>(job.place.getColumn()), job.message);
}

func::FuncOp hostOf(ModuleOp module) { return *module.getOps<func::FuncOp>().begin(); }

void tileKernels(Job &job, ModuleOp module) {
  if (!job.run(module, [](OpPassManager &passes) { passes.addPass(createTile()); }))
    throw std::logic_error("kgen could not tile a kernel, which is a bug in kgen: " + job.message);
}

} // namespace

Target usablePartOf(Target target, const CompileOptions &options) {
  target.multiprocessors = std::max(target.multiprocessors - options.smMargin, 1);
  return target;
}

void applyOptions(ModuleOp module, const Target &target, const CompileOptions &options) {
  Builder builder(module.getContext());
  module->setAttr(kg::TargetKey, builder.getStringAttr(target.name));
  Card card = usablePartOf(target, options), usual = lookupTarget(target.name);
  for (auto [key, figure] : CardFigures)
    if (card.*figure != usual.*figure)
      module->setAttr(key, builder.getI64IntegerAttr(card.*figure));
  if (!options.config.empty())
    module->setAttr(kg::ConfigKey, builder.getStringAttr(options.config));
  if (!options.tuned.empty())
    module->setAttr(TunedKey, builder.getStringAttr(options.tuned));
  for (auto [key, isSet] : {std::pair{kg::Tf32Key, options.tf32},
                            {kg::BatchInvariantKey, options.batchInvariant},
                            {kg::FastAccumulateKey, options.fp8FastAccumulate}})
    if (isSet)
      module->setAttr(key, builder.getUnitAttr());
}

PlanDraft draftPlan(const Op &op, const Binding &binding, const Target &target,
                    const CompileOptions &options) {
  Job job;
  OwningOpRef<ModuleOp> module = schedule(job, op, binding, target, options);
  // A user who gives a config has chosen the kernels, and gets no warning about them.
  std::string warning = options.config.empty() ? warningFor(op, hostOf(*module)) : "";
  tileKernels(job, *module);
  PlanDraft draft = PlanReader(hostOf(*module), target).read(op.name());
  draft.warning = std::move(warning);
  // Few callers look at the IR, so it is made again for them, and no plan keeps a context alive.
  draft.describe = [op, binding, target, options](Description wanted) {
    Job again;
    OwningOpRef<ModuleOp> module = schedule(again, op, binding, target, options);
    if (wanted == Description::Explanation)
      return explain(op, hostOf(*module));
    tileKernels(again, *module);
    return textOf(*module);
  };
  return draft;
}

std::vector<std::string> rankSchedules(const Op &op, const Binding &binding, const Target &target,
                                       const CompileOptions &options) {
  Job job;
  OwningOpRef<ModuleOp> module = schedule(job, op, binding, target, options, /*ranks=*/true);
  std::vector<std::string> ranked;
  for (auto text : (*module)->getAttrOfType<ArrayAttr>(CandidatesKey).getAsRange<StringAttr>())
    ranked.push_back(text.str());
  return ranked;
}

Pricer pricerFor(const Op &op, const Binding &binding, const Target &target,
                 const CompileOptions &options, const std::vector<std::string> &schedules) {
  struct State {
    Job job;
    OwningOpRef<ModuleOp> module;
    Problems problems;
    std::vector<Schedule> schedules;
  };
  auto state = std::make_shared<State>();
  state->module = instantiate(state->job.context, op, binding);
  applyOptions(*state->module, target, options);
  if (!state->job.run(*state->module, addFusionPasses))
    throw ValueError(state->job.message);
  auto groups = hostOf(*state->module).getOps<kg::GroupOp>();
  if (groups.empty())
    throw ValueError("this call launches no kernel");
  state->problems = problemsOf(*groups.begin());
  for (const std::string &text : schedules)
    if (Refusal refusal = state->schedules.emplace_back().parse(text); !refusal.empty())
      throw ValueError(refusal);

  return [state](const CostConstants &constants) {
    Settings settings(*state->module);
    settings.costs = constants;
    Family family = state->problems[0]->structure.family;
    std::vector<double> costs;
    for (const Schedule &schedule : state->schedules) {
      Contest contest;
      Kind kind = schedule.kind.value_or(Kind::Plain);
      if (kind == Kind::Plain || kind == Kind::Map)
        contest.offer(schedule, 0);
      else if (isGemm(kind) && family == Family::Gemm)
        offerGemm(state->problems, settings, schedule, contest);
      else if (isGemm(kind) && family == Family::Chain)
        offerChain(*state->problems[0], settings, schedule, contest);
      else if (!isGemm(kind) && (family == Family::Gemm || family == Family::Reduce))
        offerReduce(*state->problems[0], settings, schedule, contest);
      costs.push_back(contest.best ? contest.bestCost : INFINITY);
    }
    return costs;
  };
}

} // namespace kgen
