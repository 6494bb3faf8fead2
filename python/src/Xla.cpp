// A custom call has one attribute: the JSON that jax_calls.py writes. It holds the op's text and
// the whole signature, so a program that was cached or exported runs in any process. The operands
// are the tensors that were passed. The results are the op's, the inout tensors, and a workspace.
#include "Xla.h"

#include "XlaApi.h"

#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/JSON.h"

#include <mutex>

namespace kgen::python {
namespace {

namespace json = llvm::json;

constexpr int FormatVersion = 1;

/// All of a call but its addresses.
struct CustomCall {
  std::shared_ptr<Dispatcher> dispatcher;
  const Options *options = nullptr;
  std::vector<ArgumentSpec> arguments;
  std::vector<Scalar> scalars;
  std::vector<Keyword> keywords;
};

/// Nothing is removed: a compiled program may run at any time.
struct Registry {
  std::mutex mutex;
  /// By the op's text.
  llvm::StringMap<std::shared_ptr<Dispatcher>> ops;
  /// By the attribute.
  llvm::StringMap<CustomCall> calls;
  /// By XLA's scratch buffer, and their size.
  std::map<std::pair<void *, int64_t>, std::shared_ptr<void>> workspaces;
};

Registry &registry() {
  static auto *one = new Registry;
  return *one;
}

[[noreturn]] void refuse() {
  throw ValueError("this program was made by another version of kgen; trace it again");
}

template <typename Value> Value read(const json::Value &value) {
  Value result{};
  json::Path::Root root;
  if (!fromJSON(value, result, root))
    refuse();
  return result;
}

template <typename Value> Value read(const json::Object *object, llvm::StringRef key) {
  if (!object)
    refuse();
  const json::Value *value = object->get(key);
  return read<Value>(value ? *value : nullptr);
}

DType readType(const std::string &name) {
  std::optional<DType> type = parseDType(name);
  if (!type)
    refuse();
  return *type;
}

std::shared_ptr<Dispatcher> readOp(const json::Object *op) {
  auto text = read<std::string>(op, "text");
  std::shared_ptr<Dispatcher> &known = registry().ops[text];
  if (known)
    return known;
  std::vector<Op> ops = parseProgram(text, "<jax>", {});
  if (ops.empty())
    refuse();
  auto wrt = read<std::vector<std::string>>(op, "wrt");
  auto saved = read<std::vector<std::string>>(op, "saved");
  known = std::make_shared<Dispatcher>(wrt.empty() ? ops.back() : ops.back().gradient(wrt, saved));
  return known;
}

const Options *readOptions(const json::Object *given) {
  using Flag = std::optional<bool>;
  using Text = std::optional<std::string>;
  return intern(Options{.target = read<Text>(given, "target"),
                        .config = read<Text>(given, "config"),
                        .tf32 = read<Flag>(given, "tf32"),
                        .batchInvariant = read<Flag>(given, "batch_invariant"),
                        .fp8FastAccumulate = read<Flag>(given, "fp8_fast_accumulate"),
                        .smMargin = read<std::optional<int>>(given, "sm_margin")});
}

void readArgument(const json::Value &value, ArgumentSpec &argument, Scalar &scalar) {
  if (std::optional<llvm::StringRef> function = value.getAsString()) {
    argument = function->str();
    return;
  }
  const json::Object *fields = value.getAsObject();
  if (!fields)
    return;
  argument = ScalarSpec{};
  if (fields->get("integer")) {
    scalar = read<int64_t>(fields, "integer");
  } else if (fields->get("bits")) {
    scalar = std::bit_cast<double>(read<int64_t>(fields, "bits"));
  } else {
    using Sizes = std::vector<int64_t>;
    argument = TensorSpec{readType(read<std::string>(fields, "type")), read<Sizes>(fields, "shape"),
                          read<Sizes>(fields, "strides")};
  }
}

CustomCall readCall(llvm::StringRef text) {
  std::optional<json::Value> parsed = llvm::expectedToOptional(json::parse(text));
  const json::Object *top = parsed ? parsed->getAsObject() : nullptr;
  if (!top || read<int>(top, "version") != FormatVersion)
    refuse();
  CustomCall call{readOp(top->getObject("op")), readOptions(top->getObject("options"))};
  const Op &op = call.dispatcher->op();
  const json::Array *arguments = top->getArray("arguments");
  const json::Object *keywords = top->getObject("keywords");
  if (!arguments || !keywords || arguments->size() != op.parameters().size())
    refuse();
  for (auto [value, parameter] : llvm::zip(*arguments, op.parameters()))
    readArgument(value, call.arguments.emplace_back(),
                 call.scalars.emplace_back(parameter.scalarDefault));
  call.scalars.resize(arguments->size() + op.resultNames().size());
  for (const auto &[name, value] : *keywords) {
    Keyword &keyword = call.keywords.emplace_back(Keyword{intern(name.str())});
    if (value.getAsString())
      keyword.value = readType(read<std::string>(value));
    else
      keyword.value = read<int64_t>(value);
  }
  return call;
}

const CustomCall &callOf(const xla::Attributes &attributes) {
  if (attributes.count != 1 || attributes.kinds[0] != xla::StringKind)
    refuse();
  const auto *value = static_cast<const xla::Text *>(attributes.values[0]);
  llvm::StringRef text(value->data, value->size);
  Busy busy;
  Lock lock(registry().mutex);
  auto found = registry().calls.find(text);
  if (found == registry().calls.end())
    found = registry().calls.try_emplace(text, readCall(text)).first;
  return found->second;
}

/// A workspace that lasts, since a graph may be replayed at any time. XLA lets no two calls that
/// may overlap share `scratch`, so the same holds for this.
void *lastingWorkspace(const Plan &plan, void *scratch) {
  Busy busy;
  Lock lock(registry().mutex);
  std::shared_ptr<void> &kept = registry().workspaces[{scratch, plan.workspaceBytes()}];
  if (!kept)
    kept = plan.device()->allocate(plan.workspaceBytes());
  return kept.get();
}

void execute(const xla::CallFrame &frame, Place place, void *stream) {
  const CustomCall &call = callOf(frame.attributes);
  const Op &op = call.dispatcher->op();
  auto take = [](const xla::Buffers &list, int64_t &next) {
    if (next >= list.count)
      refuse();
    return list.buffers[next++];
  };
  llvm::SmallVector<ArgumentView, Arguments::UsualSlots> views(call.scalars.size());
  llvm::SmallVector<void *, Arguments::UsualSlots> tensors(views.size());
  int64_t operands = 0, results = 0;
  for (size_t slot = call.arguments.size(); slot < views.size(); ++slot)
    tensors[slot] = take(frame.results, results)->data;
  for (auto [slot, argument] : llvm::enumerate(call.arguments)) {
    if (const auto *spec = std::get_if<TensorSpec>(&argument)) {
      tensors[slot] = take(frame.operands, operands)->data;
      if (op.parameters()[slot].inout)
        tensors[slot] = take(frame.results, results)->data;
      views[slot] = TensorView{spec->type, spec->shape, spec->strides, alignmentOf(tensors[slot])};
    } else if (const auto *function = std::get_if<std::string>(&argument)) {
      views[slot] = intern(*function);
    } else if (std::holds_alternative<ScalarSpec>(argument)) {
      views[slot] = ScalarSpec{};
    }
  }
  const xla::Buffer &scratch = *take(frame.results, results);

  Signature signature{views, call.keywords, place, call.options};
  std::shared_ptr<const Plan> plan = call.dispatcher->find(signature);
  if (!plan)
    plan = call.dispatcher->prepare(signature);
  if (place.kind != Place::Kind::Host && scratch.rank == 1 &&
      scratch.shape[0] >= plan->workspaceBytes())
    return plan->run(tensors, call.scalars, scratch.data, stream);
  // The emulator, or a program that was traced for another GPU or schedule.
  if (plan->device()->isCapturing(stream))
    return plan->run(tensors, call.scalars, lastingWorkspace(*plan, scratch.data), stream);
  std::shared_ptr<void> workspace = plan->device()->allocate(plan->workspaceBytes());
  plan->run(tensors, call.scalars, workspace.get(), stream);
  plan->device()->synchronize(stream);
}

template <Place::Kind Kind> void *handle(xla::CallFrame *frame) {
  if (frame->extensions && frame->extensions->kind == xla::MetadataKind) {
    xla::Metadata &metadata =
        *reinterpret_cast<xla::MetadataExtension *>(frame->extensions)->metadata;
    metadata.version = {sizeof(xla::Version), nullptr, xla::MajorVersion, xla::MinorVersion};
    metadata.traits = Kind == Place::Kind::Host ? 0 : xla::CommandBufferCompatible;
    return nullptr;
  }
  xla::Query<void *> stream{sizeof stream, nullptr, frame->context, nullptr};
  xla::Query<int32_t> ordinal{sizeof ordinal, nullptr, frame->context, 0};
  if (Kind != Place::Kind::Host) {
    if (void *error = frame->api->getStream(&stream))
      return error;
    if (void *error = frame->api->getDeviceOrdinal(&ordinal))
      return error;
  }
  try {
    execute(*frame, {Kind, ordinal.answer}, stream.answer);
    return nullptr;
  } catch (const std::exception &error) {
    std::string message = std::string("kgen: ") + error.what();
    xla::ErrorRequest request{sizeof request, nullptr, message.c_str(), xla::InvalidArgument};
    return frame->api->createError(&request);
  }
}

} // namespace

void offerToXla(const std::shared_ptr<SharedOp> &shared) {
  Lock lock(registry().mutex);
  registry().ops.try_emplace(shared->dispatcher.op().text(), shared, &shared->dispatcher);
}

py::dict xlaHandlers() {
  py::dict handlers;
  handlers["cpu"] = py::capsule(reinterpret_cast<void *>(handle<Place::Kind::Host>));
  handlers["CUDA"] = py::capsule(reinterpret_cast<void *>(handle<Place::Kind::Cuda>));
  handlers["ROCM"] = py::capsule(reinterpret_cast<void *>(handle<Place::Kind::Hip>));
  return handlers;
}

} // namespace kgen::python
