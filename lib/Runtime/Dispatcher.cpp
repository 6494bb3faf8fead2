#include "kgen/Runtime/Dispatcher.h"

#include "KernelCache.h"
#include "PlanCache.h"
#include "Warnings.h"

#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVector.h"

#include <list>
#include <mutex>
#include <set>

namespace kgen {
namespace {

/// Plans kept for one op. Forgetting one costs a pass over the IR, never a compile.
constexpr size_t PlanLimit = 512;
/// How many values of one size may each get kernels of their own before the user is told.
constexpr size_t SpecialisationLimit = 16;

using Key = llvm::SmallVector<int64_t, 96>;

Key keyOf(const Signature &signature) {
  auto address = [](const void *pointer) { return reinterpret_cast<int64_t>(pointer); };
  Key key = {static_cast<int64_t>(resetCount()), address(signature.options),
             static_cast<int64_t>(signature.place.kind), signature.place.index};
  for (const ArgumentView &slot : signature.slots) {
    auto kind = static_cast<int64_t>(slot.index());
    if (const auto *tensor = std::get_if<TensorView>(&slot)) {
      key.push_back(kind | static_cast<int64_t>(tensor->type) << 8 | tensor->alignment << 16 |
                    std::ssize(tensor->shape) << 24);
      key.append(tensor->shape.begin(), tensor->shape.end());
      key.append(tensor->strides.begin(), tensor->strides.end());
      continue;
    }
    key.push_back(kind);
    if (const auto *function = std::get_if<Symbol>(&slot))
      key.push_back(address(*function));
  }
  for (const Keyword &keyword : signature.keywords)
    key.append({address(keyword.name), static_cast<int64_t>(keyword.value.index()),
                std::visit([](auto value) { return static_cast<int64_t>(value); }, keyword.value)});
  return key;
}

TensorSpec specOf(const TensorView &view, const Op &op, const std::string &name) {
  if (view.alignment < bytesOf(view.type) && !llvm::is_contained(view.shape, 0))
    throw ValueError(op.name() + ": '" + name + "' has elements of " +
                     std::to_string(bytesOf(view.type)) + " bytes, but its address is aligned to " +
                     std::to_string(view.alignment));
  return {view.type,
          {view.shape.begin(), view.shape.end()},
          {view.strides.begin(), view.strides.end()},
          view.alignment};
}

/// The target that the options or the environment ask for.
std::optional<TargetChoice> requestedTarget(const Options &options) {
  if (options.target)
    return parseTargetChoice(*options.target);
  const char *name = std::getenv("KGEN_TARGET");
  if (!name || !*name)
    return std::nullopt;
  try {
    return parseTargetChoice(name);
  } catch (const ValueError &error) {
    throw ValueError(std::string("KGEN_TARGET: ") + error.what());
  }
}

Device &deviceFor(const Op &op, Place place, const Options &options) {
  if (place.kind == Place::Kind::Host) {
    TargetChoice choice =
        requestedTarget(options).value_or(TargetChoice{lookupTarget(DefaultTarget)});
    if (!choice.emulated)
      warnOnce("emulator", "arrays in host memory run on the emulator, which is slow. Move them to "
                           "a GPU, or ask for it with target=\"emu:" +
                               choice.target.name + "\"");
    return emulatorOf(choice.target);
  }

  Device &device = gpuAt(place);
  // An AMD device's name may go on with features that the option leaves out.
  const std::string &own = device.target().name;
  if (options.target && *options.target != own && !own.starts_with(*options.target + ":"))
    throw ValueError(op.name() + ": the target is " + *options.target + ", but the arrays are on " +
                     place.name() + ", which is " + own);
  return device;
}

/// Notices a size that keeps causing new kernels.
class SpecialisationWatch {
public:
  void observe(const Op &op, const Plan &plan) {
    if (warned)
      return;
    bool hasNewKernel = false;
    for (const auto &kernel : plan.kernels())
      hasNewKernel |= kernels.insert(kernel->key).second;
    if (!hasNewKernel)
      return;
    for (const auto &[size, value] : plan.binding().sizes) {
      if (llvm::is_contained(op.dynamicSizes(), size))
        continue;
      auto &seen = values[size];
      seen.insert(value);
      if (seen.size() < SpecialisationLimit)
        continue;
      warned = true;
      return warnOnce("specialised " + op.text(), advice(op, size), /*isPerformance=*/true);
    }
  }

private:
  static std::string advice(const Op &op, const std::string &size) {
    return op.name() + " has been compiled for " + std::to_string(SpecialisationLimit) +
           " values of " + size + "; list " + size + " in its dynamic(...) clause to share kernels";
  }

  std::set<std::string> kernels;
  std::map<std::string, std::set<std::vector<int64_t>>> values;
  bool warned = false;
};

} // namespace

struct Dispatcher::Memory {
  struct Entry {
    std::vector<int64_t> key;
    std::shared_ptr<const Plan> plan;
  };
  std::mutex mutex;
  /// The most recently used first.
  std::list<Entry> entries;
  llvm::DenseMap<llvm::ArrayRef<int64_t>, std::list<Entry>::iterator> index;
  SpecialisationWatch watch;
};

Dispatcher::Dispatcher(Op op) : definition(std::move(op)), memory(std::make_unique<Memory>()) {}
Dispatcher::~Dispatcher() = default;

std::shared_ptr<const Plan> Dispatcher::find(const Signature &signature) const {
  Key key = keyOf(signature);
  Lock lock(memory->mutex);
  auto found = memory->index.find(key);
  if (found == memory->index.end())
    return nullptr;
  memory->entries.splice(memory->entries.begin(), memory->entries, found->second);
  countMemoryHits(found->second->plan->kernels().size());
  return found->second->plan;
}

Binding Dispatcher::bind(const Signature &signature) const {
  Call call;
  size_t parameters = definition.parameters().size();
  for (auto [parameter, slot] : llvm::zip(definition.parameters(), signature.slots)) {
    ArgumentSpec &argument = call.arguments.emplace_back();
    if (const auto *tensor = std::get_if<TensorView>(&slot))
      argument = specOf(*tensor, definition, parameter.name);
    else if (const auto *function = std::get_if<Symbol>(&slot))
      argument = **function;
    else if (std::holds_alternative<ScalarSpec>(slot))
      argument = ScalarSpec{};
  }
  for (auto [name, slot] :
       llvm::zip(definition.resultNames(), signature.slots.subspan(parameters))) {
    const auto *tensor = std::get_if<TensorView>(&slot);
    call.outputs.push_back(tensor ? std::optional(specOf(*tensor, definition, name))
                                  : std::nullopt);
  }
  for (const Keyword &keyword : signature.keywords) {
    if (const auto *size = std::get_if<int64_t>(&keyword.value))
      call.sizes[*keyword.name] = *size;
    else
      call.types[*keyword.name] = std::get<DType>(keyword.value);
  }
  return definition.bind(call);
}

std::shared_ptr<const Plan> Dispatcher::prepare(const Signature &signature) {
  Busy busy;
  Binding binding = bind(signature);
  Device &device = deviceFor(definition, signature.place, *signature.options);
  std::shared_ptr<const Plan> plan =
      obtainPlan(definition, binding, *signature.options, Site::of(device), &device);
  Key key = keyOf(signature);
  Lock lock(memory->mutex);
  memory->watch.observe(definition, *plan);
  if (memory->index.contains(key))
    return plan;
  if (memory->entries.size() == PlanLimit) {
    memory->index.erase(memory->entries.back().key);
    memory->entries.pop_back();
  }
  memory->entries.push_front({{key.begin(), key.end()}, plan});
  memory->index[memory->entries.front().key] = memory->entries.begin();
  return plan;
}

std::shared_ptr<const Plan> Dispatcher::compile(const Signature &signature) const {
  Busy busy;
  Binding binding = bind(signature);
  const Options &options = *signature.options;
  Site site =
      signature.place.kind != Place::Kind::Host && !options.target
          ? Site::of(gpuAt(signature.place))
          : siteFor(requestedTarget(options).value_or(TargetChoice{lookupTarget(DefaultTarget)}));
  return obtainPlan(definition, binding, options, site, nullptr);
}

} // namespace kgen
