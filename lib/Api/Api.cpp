// The installed library: kgen.h over the runtime.
#include "kgen/kgen.h"

#include "kgen/Runtime/Dispatcher.h"
#include "kgen/Support/Process.h"

#include "llvm/ADT/STLExtras.h"

#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace kgen {
namespace {

namespace fs = std::filesystem;

Place placeOf(int device) { return device == Host ? Place{} : findGpu(device).place(); }

/// Any of the emulator's devices serves for host memory.
Device &deviceAt(int device) {
  return device == Host ? emulatorOf(lookupTarget("sm_90")) : findGpu(device);
}

TensorSpec specOf(const Tensor &tensor) {
  TensorSpec spec{tensor.type, tensor.shape, tensor.strides};
  if (llvm::any_of(spec.shape, [](int64_t size) { return size < 0; }))
    throw ValueError("a tensor's shape has a negative size");
  if (spec.strides.empty()) {
    spec.strides.assign(spec.shape.size(), 1);
    for (size_t axis = spec.shape.size(); axis-- > 1;)
      if (__builtin_mul_overflow(spec.strides[axis], std::max<int64_t>(spec.shape[axis], 1),
                                 &spec.strides[axis - 1]))
        throw ValueError("a tensor is too large for memory");
  }
  if (spec.strides.size() != spec.shape.size())
    throw ValueError("a tensor has " + std::to_string(spec.shape.size()) + " axes, but " +
                     std::to_string(spec.strides.size()) + " strides");
  return spec;
}

Tensor allocateTensor(const TensorSpec &spec, int device) {
  std::shared_ptr<void> memory = deviceAt(device).allocate(byteRangeOf(spec).end);
  return {memory.get(), spec.type, spec.shape, spec.strides, device, memory};
}

int64_t denseBytes(const Tensor &tensor) {
  auto [begin, end] = byteRangeOf(specOf(tensor));
  int64_t bytes = bytesOf(tensor.type);
  for (int64_t size : tensor.shape)
    bytes *= size;
  if (begin != 0 || end != bytes)
    throw ValueError("only a dense tensor can be copied to or from the host");
  return bytes;
}

/// The built-in `.kg` files are found from this library, so an installation can be moved.
std::string libraryFolder() {
  Dl_info self{};
  dladdr(reinterpret_cast<void *>(&libraryFolder), &self);
  return (fs::path(self.dli_fname).parent_path() / KGEN_LIBRARY_FROM_LIB).lexically_normal();
}

Op choose(const std::vector<Op> &ops, const std::string &name) {
  for (const Op &op : llvm::reverse(ops))
    if (name.empty() || op.name() == name)
      return op;
  throw ValueError(name.empty() ? "the program defines no op" : "there is no op '" + name + "'");
}

/// One call, sorted into slots, with its plan.
class PreparedCall {
public:
  PreparedCall(Dispatcher &dispatcher, const std::vector<Argument> &arguments,
               const CallSettings &settings)
      : op(dispatcher.op()) {
    size_t parameters = op.parameters().size(), results = op.resultNames().size();
    if (arguments.size() > parameters)
      throw TypeError(op.name() + " takes " + std::to_string(parameters) +
                      " arguments, but was given " + std::to_string(arguments.size()));
    if (!settings.out.empty() && settings.out.size() != results)
      throw ValueError(op.name() + " has " + std::to_string(results) +
                       " results, but 'out' holds " + std::to_string(settings.out.size()));
    specs.resize(parameters + results);
    views.resize(specs.size());
    tensors.resize(specs.size());
    scalars.resize(specs.size());
    for (auto [slot, parameter] : llvm::enumerate(op.parameters())) {
      scalars[slot] = parameter.scalarDefault;
      if (slot < arguments.size())
        take(slot, parameter.name, arguments[slot]);
    }
    for (auto [index, tensor] : llvm::enumerate(settings.out))
      take(parameters + index, op.resultNames()[index], tensor);

    std::vector<Keyword> keywords;
    keywords.reserve(settings.sizes.size() + settings.types.size());
    for (const auto &[name, size] : settings.sizes)
      keywords.push_back({intern(name), size});
    for (const auto &[name, type] : settings.types)
      keywords.push_back({intern(name), type});
    Options options{.target = settings.target,
                    .config = settings.config,
                    .tf32 = settings.tf32,
                    .batchInvariant = settings.batchInvariant,
                    .fp8FastAccumulate = settings.fp8FastAccumulate,
                    .smMargin = settings.smMargin};
    Signature signature{views, keywords, placeOf(device.value_or(Host)), intern(options)};
    plan = dispatcher.find(signature);
    if (!plan)
      plan = dispatcher.prepare(signature);
  }

  std::shared_ptr<const Plan> plan;
  std::vector<void *> tensors;
  std::vector<Scalar> scalars;
  std::optional<int> device;

private:
  void take(size_t slot, const std::string &name, const Argument &argument) {
    if (const auto *tensor = std::get_if<Tensor>(&argument)) {
      if (device.value_or(tensor->device) != tensor->device)
        throw ValueError(op.name() + ": '" + name + "' is not on the device of the others");
      if (!tensor->data && !llvm::is_contained(tensor->shape, 0))
        throw ValueError(op.name() + ": '" + name + "' has no memory behind it");
      device = tensor->device;
      const TensorSpec &spec = specs[slot] = specOf(*tensor);
      views[slot] = TensorView{spec.type, spec.shape, spec.strides, alignmentOf(tensor->data)};
      tensors[slot] = tensor->data;
    } else if (const auto *function = std::get_if<std::string>(&argument)) {
      views[slot] = intern(*function);
    } else if (const auto *real = std::get_if<double>(&argument)) {
      views[slot] = ScalarSpec{};
      scalars[slot] = *real;
    } else if (const auto *integer = std::get_if<int64_t>(&argument)) {
      views[slot] = ScalarSpec{};
      scalars[slot] = *integer;
    }
  }

  const Op &op;
  std::vector<TensorSpec> specs;
  std::vector<ArgumentView> views;
};

} // namespace

bool hasGpu() {
  try {
    findGpu(0);
    return true;
  } catch (const ToolchainError &) {
    return false;
  }
}

void synchronize(int device, void *stream) { deviceAt(device).synchronize(stream); }

Tensor Tensor::allocate(DType type, std::vector<int64_t> shape, int device) {
  return allocateTensor(specOf({.type = type, .shape = std::move(shape)}), device);
}

void Tensor::copyFromHost(const void *from) const {
  deviceAt(device).upload(data, from, denseBytes(*this));
}

void Tensor::copyToHost(void *to) const { deviceAt(device).download(to, data, denseBytes(*this)); }

struct Operator::State : Dispatcher {
  using Dispatcher::Dispatcher;
};

Operator Operator::jit(const std::string &source, const std::string &name) {
  Busy busy;
  return Operator(
      std::make_shared<State>(choose(parseProgram(source, "<string>", {libraryFolder()}), name)));
}

Operator Operator::load(const std::string &path, const std::string &name) {
  std::ifstream file(path, std::ios::binary);
  if (!file)
    throw ValueError("cannot read " + path);
  std::ostringstream text;
  text << file.rdbuf();
  Busy busy;
  std::vector<std::string> folders = {fs::path(path).parent_path(), libraryFolder()};
  return Operator(std::make_shared<State>(choose(parseProgram(text.str(), path, folders), name)));
}

Operator Operator::gradient(const std::vector<std::string> &wrt,
                            const std::vector<std::string> &saved) const {
  Busy busy;
  return Operator(std::make_shared<State>(state->op().gradient(wrt, saved)));
}

int64_t Operator::workspaceBytes(const std::vector<Argument> &arguments,
                                 const CallSettings &settings) const {
  return PreparedCall(*state, arguments, settings).plan->workspaceBytes();
}

std::vector<Tensor> Operator::operator()(const std::vector<Argument> &arguments,
                                         const CallSettings &settings) const {
  PreparedCall call(*state, arguments, settings);
  const Plan &plan = *call.plan;
  std::vector<Tensor> results = settings.out;
  if (results.empty())
    for (auto [index, spec] : llvm::enumerate(plan.binding().results))
      call.tensors[plan.binding().arguments.size() + index] =
          results.emplace_back(allocateTensor(spec, call.device.value_or(Host))).data;

  std::shared_ptr<void> own;
  if (!settings.workspace)
    own = plan.device()->allocate(plan.workspaceBytes());
  plan.run(call.tensors, call.scalars, own ? own.get() : settings.workspace, settings.stream);
  if (own)
    plan.device()->synchronize(settings.stream);
  return results;
}

} // namespace kgen
