#include "Tuning.h"

#include "kgen/Runtime/CacheEntries.h"
#include "kgen/Runtime/Environment.h"
#include "kgen/Runtime/Workload.h"
#include "kgen/Schedule/Costs.h"
#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

#include "llvm/ADT/STLExtras.h"

#include <pybind11/stl.h>

namespace kgen::python {
namespace {

using namespace py::literals;
using Unlocked = py::call_guard<py::gil_scoped_release, Busy>;
using Addresses = std::vector<uintptr_t>;

struct PythonWorkload : Workload {
  std::vector<Scalar> scalars;
};

/// Raw memory on a device.
struct Scratch {
  Scratch(Device &device, int64_t bytes)
      : device(device), bytes(bytes), memory(device.allocate(bytes)) {}

  char *at(int64_t offset, int64_t count) const {
    if (offset < 0 || count < 0 || offset + count > bytes)
      throw ValueError("the copy does not lie inside the scratch memory");
    return static_cast<char *>(memory.get()) + offset;
  }

  Device &device;
  int64_t bytes;
  std::shared_ptr<void> memory;
};

/// A candidate's plan on a device, with a workspace.
struct Trial {
  Trial(const PythonWorkload &workload, const std::string &schedule, Device &device)
      : plan(workload.plan(schedule, &device)), scalars(workload.scalars),
        workspace(device, plan->workspaceBytes()) {}

  void enqueue(const Addresses &addresses, void *stream) const {
    if (addresses.size() != scalars.size())
      throw ValueError("a trial takes one address for each slot");
    std::vector<void *> tensors;
    for (uintptr_t address : addresses)
      tensors.push_back(reinterpret_cast<void *>(address)); // NOLINT(performance-no-int-to-ptr)
    plan->run(tensors, scalars, workspace.memory.get(), stream);
  }

  std::shared_ptr<const Plan> plan;
  std::vector<Scalar> scalars;
  Scratch workspace;
  std::unique_ptr<Graph> graph;
};

py::object describeTensor(const TensorSpec *tensor) {
  if (!tensor)
    return py::none();
  return py::make_tuple(nameOf(tensor->type), toTuple(tensor->shape), toTuple(tensor->strides),
                        tensor->alignment);
}

void defineWorkload(py::module_ &module) {
  using Self = PythonWorkload;
  using Where = std::tuple<std::string, std::vector<int>, std::string, std::string>;
  py::class_<Self>(module, "Workload")
      .def("aim",
           [](Self &self, const Where &where) {
             self.destination = std::make_from_tuple<Destination>(where);
           })
      .def("tensors",
           [](const Self &self) {
             py::list slots;
             for (const ArgumentSpec &argument : self.binding.arguments)
               slots.append(describeTensor(std::get_if<TensorSpec>(&argument)));
             for (const TensorSpec &result : self.binding.results)
               slots.append(describeTensor(&result));
             return slots;
           })
      .def("options",
           [](const Self &self) {
             const Options &set = self.options;
             return py::dict("target"_a = set.target, "config"_a = set.config, "tf32"_a = set.tf32,
                             "batch_invariant"_a = set.batchInvariant,
                             "fp8_fast_accumulate"_a = set.fp8FastAccumulate,
                             "sm_margin"_a = set.smMargin);
           })
      .def("key", [](const Self &self) { return self.key(); })
      .def("describe", [](const Self &self) { return self.describe(); })
      .def(
          "candidates",
          [](const Self &self, const std::string &schedule) { return self.candidates(schedule); },
          Unlocked())
      .def("pricer",
           [](const Self &self, const std::vector<std::string> &schedules) {
             return py::cpp_function(self.pricer(schedules));
           })
      .def(
          "draft",
          [](const Self &self, const std::string &schedule) {
            PlanDraft draft = self.draft(schedule);
            return std::pair(draft.config, draft.inPlace);
          },
          Unlocked())
      .def("generate",
           [](const Self &self, const std::string &schedule) {
             std::vector<std::string> sources;
             for (const KernelDraft &kernel : self.draft(schedule).kernels)
               sources.push_back(kernel.generate().body);
             return sources;
           })
      .def("compile",
           [](const Self &self, const std::string &schedule) {
             return std::const_pointer_cast<Plan>(self.plan(schedule, nullptr));
           })
      .def("store_plan", [](const Self &self) { self.storePlan(); }, Unlocked());
}

/// For benchmarks/fit_costs.py. No call is ever planned with constants other than the table's.
void defineCostConstants(py::module_ &module) {
  py::class_<CostConstants> constants(module, "CostConstants");
  constants.def(py::init(
      [](const std::string &target) { return CostConstants::of(lookupTarget(target).family); }));
  py::list names;
  for (const auto &[name, member] : CostConstants::members()) {
    constants.def_readwrite(name.c_str(), member);
    names.append(name);
  }
  constants.attr("names") = names;
}

void defineTrials(py::module_ &module) {
  py::class_<Scratch>(module, "Scratch")
      .def(py::init<Device &, int64_t>())
      .def_readonly("size", &Scratch::bytes)
      .def_property_readonly(
          "address", [](Scratch &self) { return reinterpret_cast<uintptr_t>(self.memory.get()); })
      // Both take a contiguous array of bytes.
      .def("write",
           [](Scratch &self, int64_t offset, const py::buffer &from) {
             py::buffer_info host = from.request();
             self.device.upload(self.at(offset, host.size), host.ptr, host.size);
           })
      .def("read", [](Scratch &self, int64_t offset, const py::buffer &to) {
        py::buffer_info host = to.request(/*writable=*/true);
        self.device.download(host.ptr, self.at(offset, host.size), host.size);
      });

  py::class_<Trial>(module, "Trial")
      .def(py::init<const PythonWorkload &, const std::string &, Device &>())
      .def_readonly("workspace", &Trial::workspace)
      .def("run",
           [](Trial &self, const Addresses &addresses) {
             self.enqueue(addresses, nullptr);
             self.workspace.device.synchronize(nullptr);
           })
      .def("capture",
           [](Trial &self, const std::vector<Addresses> &calls) {
             std::unique_ptr<Graph> graph = self.workspace.device.beginCapture();
             for (const Addresses &addresses : calls)
               self.enqueue(addresses, graph->stream());
             graph->endCapture();
             self.graph = std::move(graph);
           })
      .def("replay", [](Trial &self) {
        if (!self.graph)
          throw ValueError("nothing was captured");
        return self.graph->replay();
      });

  module.def(
      "emulator",
      [](const std::string &target) -> Device & {
        return emulatorOf(parseTargetChoice(target).target);
      },
      py::return_value_policy::reference);
  module.def("destination", [](Device &device) {
    Destination where = Destination::of(device);
    return py::make_tuple(where.target, py::tuple(py::cast(where.card)), where.model,
                          where.compiler);
  });
  module.def("bus_address", [](const Device &device) { return device.busAddress(); });
  module.def("forget_plans", forgetPlans);
  module.def("build_id", buildId);
}

/// Damage may leave any bytes in a text.
py::object toText(const std::string &bytes) {
  return py::bytes(bytes).attr("decode")("utf-8", "replace");
}

py::object inspectEntry(const py::bytes &bytes) {
  if (std::optional<Kernel> kernel = decodeKernel(bytes))
    return py::dict("kind"_a = "kernel", "key"_a = toText(kernel->key),
                    "config"_a = toText(kernel->config), "source"_a = toText(kernel->source),
                    "log"_a = toText(kernel->log), "binary_bytes"_a = kernel->binary.size(),
                    "registers"_a = kernel->registers, "shared_bytes"_a = kernel->sharedBytes,
                    "spill_bytes"_a = kernel->spillBytes);
  std::optional<StoredPlan> plan = decodePlan(bytes);
  if (!plan)
    return py::none();
  py::list kernels;
  for (const StoredPlan::Step &step : plan->steps)
    kernels.append(toText(step.key));
  return py::dict("kind"_a = "plan", "key"_a = toText(plan->key),
                  "portable_key"_a = toText(plan->portableKey), "op"_a = toText(plan->op),
                  "text"_a = toText(plan->text), "call"_a = toText(plan->call),
                  "target"_a = toText(plan->target), "compiler"_a = toText(plan->compiler),
                  "config"_a = toText(plan->config), "workspace_bytes"_a = plan->workspaceBytes,
                  "kernels"_a = kernels);
}

} // namespace

py::tuple describeWorkload(const Dispatcher &dispatcher, const Arguments &arguments,
                           const Options *options) {
  PythonWorkload workload{
      {dispatcher.op(), dispatcher.bind(arguments.signature(options)), *options, {}},
      {arguments.scalars.begin(), arguments.scalars.end()}};
  bool onGpu = arguments.place.kind != Place::Kind::Host;
  py::dict integers;
  for (auto [index, argument] : llvm::enumerate(workload.binding.arguments)) {
    const auto *tensor = std::get_if<TensorSpec>(&argument);
    const Arguments::Slot &slot = arguments.slots[index];
    if (!tensor || (tensor->type != DType::I32 && tensor->type != DType::I64) ||
        slot.framework->family == Framework::Family::Spec)
      continue;
    auto [begin, end] = byteRangeOf(*tensor);
    const char *first = static_cast<const char *>(slot.array.data) + begin;
    std::string copy(end - begin, '\0');
    if (onGpu) {
      Device &device = gpuAt(arguments.place);
      device.synchronize(currentStream(*slot.framework, slot.object, arguments.place));
      device.download(copy.data(), first, end - begin);
    } else {
      std::copy_n(first, copy.size(), copy.begin());
    }
    integers[py::int_(index)] = py::bytes(copy);
  }
  return py::make_tuple(std::move(workload),
                        onGpu ? std::optional(arguments.place.index) : std::nullopt, integers);
}

void defineTuning(py::module_ &module) {
  defineCostConstants(module);
  defineWorkload(module);
  defineTrials(module);
  module.def("inspect_entry", inspectEntry);
  module.def("cache_folder", [] { return py::bytes(cacheFolder()); });
  module.def("cache_size_cap", cacheSizeCap);
  module.def("parse_byte_count", parseByteCount);
  module.def("trim_cache", trimCache);
}

} // namespace kgen::python
