#include "Calls.h"

#include "Recording.h"

#include "kgen/Frontend/Reference.h"
#include "kgen/Runtime/Environment.h"
#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

#include "llvm/ADT/STLExtras.h"

#include <mutex>

namespace kgen::python {
namespace {

using Family = Framework::Family;

/// Warnings arise on threads that do not hold the GIL, so they wait here.
std::mutex warningMutex;
std::vector<Warning> waitingWarnings;
PyObject *performanceWarningType = nullptr;

/// The stack level of the innermost frame outside this package.
Py_ssize_t callersLevel() {
  Py_ssize_t level = 1;
  for (auto frame =
           py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject *>(PyEval_GetFrame()));
       frame && !frame.is_none(); frame = frame.attr("f_back"), ++level)
    if (!std::string(py::str(frame.attr("f_globals").attr("get")("__name__"))).starts_with("kgen."))
      break;
  return level;
}

/// Runs `work`, which may compile, and then gives the warnings that it caused.
template <typename Work> std::shared_ptr<const Plan> withoutGil(Work work) {
  std::shared_ptr<const Plan> plan;
  std::vector<Warning> warnings;
  {
    py::gil_scoped_release release;
    plan = work();
    Lock lock(warningMutex);
    warnings.swap(waitingWarnings);
  }
  for (const auto &[message, isPerformance] : warnings)
    if (PyErr_WarnFormat(isPerformance ? performanceWarningType : PyExc_RuntimeWarning,
                         callersLevel(), "kgen: %s", message.c_str()) != 0)
      throw py::error_already_set();
  return plan;
}

void refuseSpecs(const Arguments &arguments) {
  for (auto [index, slot] : llvm::enumerate(arguments.slots))
    if (slot.framework && slot.framework->family == Family::Spec)
      throw TypeError(arguments.subject(index) + "is a spec, which only compile() takes");
}

void checkUse(const Arguments &arguments, size_t index) {
  const Arguments::Slot &slot = arguments.slots[index];
  if (slot.array.readOnly && arguments.isWritten(index))
    throw ValueError(arguments.subject(index) + "is written, but is read-only, misaligned or not " +
                     "in this machine's byte order");
}

/// Tells autograd about writes, so that it refuses a backward pass that needs the old values.
void markWritten(const Arguments &arguments) {
  static py::handle method = internedName("mark_written");
  for (auto [index, slot] : llvm::enumerate(arguments.slots))
    if (slot.framework && slot.framework->family == Family::Torch && arguments.isWritten(index))
      slot.framework->adapter.attr(method)(py::handle(slot.object));
}

void launch(const Plan &plan, std::span<void *const> tensors, const Arguments &arguments,
            const Framework &framework, py::handle like) {
  Device &device = *plan.device();
  bool onGpu = arguments.place.kind != Place::Kind::Host;
  void *stream = currentStream(framework, like, arguments.place);

  if (onGpu && framework.hasStreams()) {
    // Its allocator reuses the block only in this stream's order, and keeps it for a graph.
    void *workspace = nullptr;
    py::object owner;
    if (plan.workspaceBytes() != 0)
      owner = allocateArray(framework, like, device, {DType::I8, {plan.workspaceBytes()}, {1}},
                            workspace);
    return plan.run(tensors, arguments.scalars, workspace, stream);
  }

  py::gil_scoped_release release;
  std::shared_ptr<void> workspace = device.allocate(plan.workspaceBytes());
  plan.run(tensors, arguments.scalars, workspace.get(), stream);
  // Neither the workspace nor another framework's arrays may be reused under a running kernel.
  if (workspace || framework.family == Family::Foreign)
    device.synchronize(stream);
}

py::object toNumPy(const ReferenceArray &array) {
  return std::visit(
      [&](const auto &values) {
        py::bytearray bytes(reinterpret_cast<const char *>(values.data()), values.size() * 8);
        const char *type = array.values.index() == 0 ? "float64" : "int64";
        return py::module_::import("numpy").attr("ndarray")(toTuple(array.shape), type, bytes);
      },
      array.values);
}

} // namespace

py::object run(Dispatcher &dispatcher, Arguments &arguments, const Options *options) {
  refuseSpecs(arguments);
  llvm::SmallVector<void *, Arguments::UsualSlots> tensors;
  for (auto [index, slot] : llvm::enumerate(arguments.slots)) {
    if (slot.framework)
      checkUse(arguments, index);
    tensors.push_back(slot.array.data);
  }

  Signature signature = arguments.signature(options);
  std::shared_ptr<const Plan> plan = dispatcher.find(signature);
  if (!plan)
    plan = withoutGil([&] { return dispatcher.prepare(signature); });

  py::object like = arguments.first ? py::reinterpret_borrow<py::object>(arguments.first->object)
                                    : py::module_::import("numpy").attr("empty")(0);
  const Framework &framework = *(arguments.first ? arguments.first->framework : frameworkOf(like));
  llvm::SmallVector<py::object, 4> results;
  for (auto [index, spec] : llvm::enumerate(plan->binding().results)) {
    size_t slot = arguments.parameterCount() + index;
    PyObject *given = arguments.slots[slot].object;
    auto allocate = [&](const TensorSpec &wanted) {
      return allocateArray(framework, like, *plan->device(), wanted, tensors[slot]);
    };
    results.push_back(given                        ? py::reinterpret_borrow<py::object>(given)
                      : arguments.lacksBatch(slot) ? allocate(withoutBatch(spec))
                                                   : allocate(spec));
  }

  if (Recording *recording = Recording::current())
    recording->add(plan, arguments, tensors, results);
  else
    launch(*plan, tensors, arguments, framework, like);
  markWritten(arguments);

  if (framework.family == Family::Foreign)
    for (auto [index, result] : llvm::enumerate(results))
      if (!arguments.slots[arguments.parameterCount() + index].object)
        result = framework.adapter.attr("adopt")(like, result);
  if (results.size() <= 1)
    return results.empty() ? py::none() : std::move(results.front());
  py::tuple tuple(results.size());
  for (auto [index, result] : llvm::enumerate(results))
    tuple[index] = result;
  return tuple;
}

std::shared_ptr<const Plan> compile(const Dispatcher &dispatcher, const Arguments &arguments,
                                    const Options *options) {
  return withoutGil([&] { return dispatcher.compile(arguments.signature(options)); });
}

py::tuple reference(const Dispatcher &dispatcher, const Arguments &arguments) {
  refuseSpecs(arguments);
  Binding binding = dispatcher.bind(arguments.signature(nullptr));
  std::vector<HostArgument> values(arguments.parameterCount());
  std::vector<std::vector<char>> copies(values.size());
  for (auto [index, value] : llvm::enumerate(values)) {
    const Arguments::Slot &slot = arguments.slots[index];
    if (std::holds_alternative<ScalarSpec>(arguments.views[index]))
      value =
          std::visit([](auto number) { return HostArgument(number); }, arguments.scalars[index]);
    if (!slot.framework)
      continue;
    value = slot.array.data;
    if (arguments.place.kind == Place::Kind::Host)
      continue;
    Device &device = gpuAt(arguments.place);
    auto [begin, end] = byteRangeOf(std::get<TensorSpec>(binding.arguments[index]));
    copies[index].resize(end - begin);
    device.synchronize(currentStream(*slot.framework, slot.object, arguments.place));
    device.download(copies[index].data(), static_cast<char *>(slot.array.data) + begin,
                    end - begin);
    value = copies[index].data() - begin;
  }

  ReferenceResults answer;
  {
    py::gil_scoped_release release;
    answer = evaluateReference(dispatcher.op(), binding, values);
  }
  py::list results;
  for (auto [index, result] : llvm::enumerate(answer.results)) {
    if (arguments.lacksBatch(values.size() + index))
      result.shape.erase(result.shape.begin());
    results.append(toNumPy(result));
  }
  py::dict inouts;
  for (const auto &[position, contents] : answer.inouts)
    inouts[py::str(dispatcher.op().parameters()[position].name)] = toNumPy(contents);
  return py::make_tuple(results, inouts);
}

void captureWarnings(py::module_ &module) {
  performanceWarningType = PyErr_NewExceptionWithDoc(
      "kgen.PerformanceWarning", "An op has a plan that is several times slower than it need be.",
      PyExc_RuntimeWarning, nullptr);
  module.attr("PerformanceWarning") = py::handle(performanceWarningType);
  setWarningHandler([](const Warning &warning) {
    Lock lock(warningMutex);
    waitingWarnings.push_back(warning);
  });
}

} // namespace kgen::python
