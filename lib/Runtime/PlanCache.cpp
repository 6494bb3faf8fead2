#include "PlanCache.h"

#include "CacheFile.h"
#include "KernelCache.h"
#include "Warnings.h"

#include "kgen/Frontend/Declared.h"
#include "kgen/Runtime/CacheEntries.h"
#include "kgen/Runtime/Environment.h"
#include "kgen/Support/Error.h"
#include "kgen/Target/Schedule.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"

namespace kgen {
namespace {

std::string describe(const TensorSpec &tensor) {
  std::string shape, strides;
  for (auto [size, stride] : llvm::zip(tensor.shape, tensor.strides)) {
    const char *comma = shape.empty() ? "" : ",";
    shape.append(comma).append(std::to_string(size));
    // Frameworks disagree on the stride of an axis that has one element.
    strides.append(comma).append(std::to_string(size == 1 ? 0 : stride));
  }
  return std::string(nameOf(tensor.type)) + "[" + shape + "]/[" + strides + "]" +
         (tensor.alignment == 16 ? "" : "@" + std::to_string(tensor.alignment));
}

std::string chipOf(const Site &site, bool withFeatures) {
  llvm::StringRef name = site.target.name;
  return (site.emulated ? "emu:" : "") + (withFeatures ? name : name.split(':').first).str();
}

std::string readTuned(const std::string &key) {
  std::string config;
  readCacheFile(TunedShelf, key + ".json", [&](llvm::StringRef bytes) {
    llvm::Expected<llvm::json::Value> value = llvm::json::parse(bytes);
    if (!value) {
      llvm::consumeError(value.takeError());
      return false;
    }
    const llvm::json::Object *fields = value->getAsObject();
    if (fields && fields->getInteger("format") == 1 && fields->getString("key") == key)
      config = fields->getString("config").value_or("").str();
    return !config.empty();
  });
  return config;
}

/// Stands for a compiler that is not installed, so that the kernels which it made can be found.
class AbsentCompiler final : public KernelCompiler {
public:
  AbsentCompiler(std::string name, std::string reason)
      : name(std::move(name)), reason(std::move(reason)) {}
  std::string identity() const override { return name; }
  void compile(const KernelSource &, const Target &, Kernel &) const override {
    throw ToolchainError(reason);
  }

private:
  std::string name, reason;
};

class Planner {
public:
  Planner(const Op &op, const Binding &binding, const Options &options, const Site &site,
          Device *device)
      : op(op), binding(binding), options(options), site(site), device(device),
        call(describeCall(op, binding, options)), settings(compileOptionsOf(options)) {}

  std::shared_ptr<const Plan> run() {
    settings.tuned = findTuned();
    std::string missing;
    try {
      compiler = site.compiler();
    } catch (const ToolchainError &error) {
      missing = error.what();
      compiler = std::make_shared<AbsentCompiler>(bundledCompiler(), missing);
    }
    identity = compiler->identity();
    std::string card;
    for (int Card::*figure : llvm::make_second_range(CardFigures))
      card += std::to_string(site.target.*figure) + " ";
    std::string key = keyOf({portableKey(true), card, buildId(), identity, settings.tuned});

    if (std::optional<StoredPlan> own = read(LocalShelf, key, &StoredPlan::key))
      return planFrom(restore(*own, /*isOwn=*/true));
    std::optional<StoredPlan> bundled =
        read(BundledShelf, portableKey(true), &StoredPlan::portableKey);
    if (!bundled && chipOf(site, false) != chipOf(site, true))
      bundled = read(BundledShelf, portableKey(false), &StoredPlan::portableKey);
    if (bundled &&
        (settings.tuned.empty() || settings.tuned == bundled->config || !missing.empty()))
      if (std::shared_ptr<const Plan> plan = tryBundled(*bundled))
        return plan;
    return make(key);
  }

private:
  std::string keyOf(std::initializer_list<llvm::StringRef> parts) const {
    return op.name().substr(0, 64) + "-" + digestOf(parts);
  }

  std::string portableKey(bool withFeatures) const {
    return keyOf({op.text(), call, chipOf(site, withFeatures)});
  }

  /// A result that was tuned under the call's config, or else under none.
  std::string findTuned() const {
    // A schedule for one number of rows would sum them otherwise than that for another.
    if (site.model.empty() || settings.batchInvariant)
      return "";
    std::string found = readTuned(tunedKeyOf(op, binding, options, site));
    if (!found.empty() || settings.config.empty())
      return found;
    Options open = options;
    open.config.reset();
    return readTuned(tunedKeyOf(op, binding, open, site));
  }

  /// The compiler of the last bundle that was imported for this chip.
  std::string bundledCompiler() const {
    std::string name;
    readCacheFile(BundledShelf, chipOf(site, false) + ".compiler", [&](llvm::StringRef bytes) {
      name = bytes.str();
      return true;
    });
    return name;
  }

  std::optional<StoredPlan> read(const char *shelf, const std::string &key,
                                 std::string StoredPlan::*field) const {
    std::optional<StoredPlan> stored;
    bool found = readCacheFile(shelf, key + ".plan", [&](llvm::StringRef bytes) {
      stored = decodePlan(bytes);
      return stored && (*stored).*field == key && fits(*stored);
    });
    return found ? stored : std::nullopt;
  }

  /// Whether its launches name only slots that the call has.
  bool fits(const StoredPlan &stored) const {
    auto slots = std::ssize(binding.arguments) + std::ssize(binding.results);
    auto isSlot = [&](int slot, int first) { return slot >= first && slot < slots; };
    auto isSound = [&](const KernelArgument &argument) {
      if (const auto *map = std::get_if<TensorMapArgument>(&argument))
        return isSlot(map->base.slot, Address::Workspace) && map->box.size() == map->shape.size() &&
               map->strides.size() + 1 == map->shape.size();
      if (const auto *address = std::get_if<Address>(&argument))
        return isSlot(address->slot, Address::Workspace);
      const auto *scalar = std::get_if<ScalarArgument>(&argument);
      return !scalar || isSlot(scalar->slot, 0);
    };
    return llvm::all_of(stored.steps, [&](const StoredPlan::Step &step) {
      return step.launch.threads > 0 && step.launch.cluster > 0 &&
             llvm::all_of(step.launch.arguments, isSound);
    });
  }

  /// No pass runs, unless a kernel's entry has gone or the IR is asked for.
  PlanDraft restore(const StoredPlan &stored, bool isOwn) const {
    CompileOptions exact = settings;
    if (!isOwn)
      exact.config = stored.config;
    auto redraft = [op = op, binding = binding, target = site.target, exact] {
      return draftPlan(op, binding, target, exact);
    };
    PlanDraft draft{
        .config = stored.config,
        .describe = [redraft](Description wanted) { return redraft().describe(wanted); },
        .workspaceBytes = stored.workspaceBytes,
        .inPlace = stored.inPlace};
    llvm::SmallVector<llvm::StringRef> parts;
    llvm::StringRef(stored.config).split(parts, '+');
    parts.resize(stored.steps.size());
    for (size_t index = 0; index < stored.steps.size(); ++index) {
      const StoredPlan::Step &step = stored.steps[index];
      auto generate = [redraft, index, isOwn, key = step.key] {
        if (!isOwn)
          throw ToolchainError("its kernel " + key + " is missing");
        return redraft().kernels.at(index).generate();
      };
      draft.kernels.push_back({.config = parts[index].str(),
                               .launch = step.launch,
                               .generate = generate,
                               .key = step.key});
      // A bundle's maker may have had more multiprocessors. A persistent kernel takes any grid.
      Launch &launch = draft.kernels.back().launch;
      if (Schedule schedule; schedule.parse(parts[index]).empty() && schedule.kind == Kind::Wgmma)
        launch.blocks = std::min(
            launch.blocks, usablePartOf(site.target, settings).persistentBlocks(launch.cluster));
    }
    return draft;
  }

  std::shared_ptr<const Plan> planFrom(PlanDraft draft) const {
    if (const std::string &warning = warningAbout(op); !warning.empty())
      warnOnce("doubtful " + op.text(), warning);
    return std::make_shared<Plan>(op, binding, std::move(draft), site.target, *compiler, device);
  }

  /// A bundle may lack a kernel, or hold one that this driver or this card cannot run.
  std::shared_ptr<const Plan> tryBundled(const StoredPlan &stored) const {
    try {
      for (const StoredPlan::Step &step : stored.steps)
        if (step.launch.cluster > site.target.clusterLimit)
          throw ToolchainError("this device has no room for its clusters of " +
                               std::to_string(step.launch.cluster));
      return planFrom(restore(stored, /*isOwn=*/false));
    } catch (const ToolchainError &error) {
      warnOnce("cache", "the bundled plan " + stored.portableKey + " is not used: " + error.what());
      return nullptr;
    }
  }

  std::shared_ptr<const Plan> make(std::string key) {
    std::optional<PlanDraft> draft;
    std::string refusal;
    if (!settings.tuned.empty()) {
      try {
        draft = draftPlan(op, binding, site.target, settings);
      } catch (const ValueError &error) {
        refusal = error.what();
        settings.tuned.clear();
      }
    }
    if (!draft)
      draft = draftPlan(op, binding, site.target, settings);
    // A tuned result that does not go with the call's own config just gives way to it.
    if (!refusal.empty() && settings.config.empty())
      warnOnce("tuned " + op.text(),
               op.name() + ": " + refusal + "; the cost model chooses until it is tuned again");

    // A stored plan does not hold its warning. Under another name it still serves bundles, while
    // the next process plans again, and warns too.
    if (!draft->warning.empty()) {
      warnOnce("slow " + op.text(), draft->warning, /*isPerformance=*/true);
      key = keyOf({key, draft->warning});
    }

    StoredPlan stored{key,
                      portableKey(true),
                      op.name(),
                      op.text(),
                      call,
                      chipOf(site, true),
                      identity,
                      draft->config,
                      draft->workspaceBytes,
                      draft->inPlace};
    for (const KernelDraft &kernel : draft->kernels)
      stored.steps.push_back({.launch = kernel.launch});
    std::shared_ptr<const Plan> plan = planFrom(std::move(*draft));
    for (auto [step, kernel] : llvm::zip(stored.steps, plan->kernels()))
      step.key = kernel->key;
    if (refusal.empty())
      writeCacheFile(key + ".plan", encodePlan(stored));
    return plan;
  }

  const Op &op;
  const Binding &binding;
  const Options &options;
  const Site &site;
  Device *device;
  std::string call, identity;
  CompileOptions settings;
  std::shared_ptr<const KernelCompiler> compiler;
};

} // namespace

Site Site::of(Device &device) {
  return {device.target(), device.place().kind == Place::Kind::Host, device.model(),
          [&device] { return device.compiler(); }};
}

Site siteFor(const TargetChoice &choice) {
  if (choice.emulated)
    return Site::of(emulatorOf(choice.target));
  bool isCuda = choice.target.backend == Backend::Cuda;
  return {.target = choice.target,
          .compiler = [=] { return isCuda ? findNvrtc(choice.target) : findHiprtc(); }};
}

CompileOptions compileOptionsOf(const Options &options) {
  return {.config = options.config.value_or(""),
          .tf32 = options.tf32.value_or(false),
          .batchInvariant = options.batchInvariant.value_or(false),
          .fp8FastAccumulate = options.fp8FastAccumulate.value_or(false),
          .smMargin = options.smMargin.value_or(0)};
}

std::string describeCall(const Op &op, const Binding &binding, const Options &options) {
  std::vector<std::string> words;
  for (auto [parameter, argument] : llvm::zip(op.parameters(), binding.arguments)) {
    if (const auto *tensor = std::get_if<TensorSpec>(&argument))
      words.push_back(parameter.name + "=" + describe(*tensor));
    else if (const auto *function = std::get_if<std::string>(&argument))
      words.push_back(parameter.name + "=" + *function);
    else if (std::holds_alternative<ScalarSpec>(argument))
      words.push_back(parameter.name);
  }
  for (auto [name, result] : llvm::zip(op.resultNames(), binding.results))
    words.push_back(name + "=" + describe(result));
  for (const auto &[name, extents] : binding.sizes)
    words.push_back(name + "=" + llvm::join(llvm::map_range(extents, llvm::itostr), "x"));
  for (const auto &[name, type] : binding.types)
    words.push_back(name + "=" + std::string(nameOf(type)));
  CompileOptions set = compileOptionsOf(options);
  for (auto &[isSet, word] : {std::pair{!set.config.empty(), "config=" + set.config},
                              {set.tf32, "tf32"},
                              {set.batchInvariant, "batch_invariant"},
                              {set.fp8FastAccumulate, "fp8_fast_accumulate"},
                              {set.smMargin != 0, "sm_margin=" + std::to_string(set.smMargin)}})
    if (isSet)
      words.push_back(word);
  return llvm::join(words, " ");
}

std::string tunedKeyOf(const Op &op, const Binding &binding, const Options &options,
                       const Site &site) {
  return op.name().substr(0, 64) + "-" +
         digestOf({op.text(), describeCall(op, binding, options), chipOf(site, false), site.model});
}

std::shared_ptr<const Plan> obtainPlan(const Op &op, const Binding &binding, const Options &options,
                                       const Site &site, Device *device) {
  return Planner(op, binding, options, site, device).run();
}

} // namespace kgen
