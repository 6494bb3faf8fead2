#include "DeviceArray.h"

#include "kgen/Support/Error.h"

#include <pybind11/stl.h>

namespace kgen::python {
namespace {

thread_local Recording *openRecording = nullptr;

/// A capsule whose tensor holds its own copy of `array`.
template <typename Managed> py::capsule makeCapsule(DeviceArray &array) {
  constexpr bool Versioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
  static constexpr const char *Name = Versioned ? "dltensor_versioned" : "dltensor";
  struct Export {
    DeviceArray array;
    Managed managed;
  };
  auto *exported = new Export{array, {.dl_tensor = array.tensor()}};
  Managed &managed = exported->managed;
  if constexpr (Versioned)
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  // The shape and strides must be those of the copy.
  managed.dl_tensor = exported->array.tensor();
  managed.manager_ctx = exported;
  managed.deleter = [](Managed *self) { delete static_cast<Export *>(self->manager_ctx); };
  return py::capsule(&managed, Name, [](PyObject *capsule) {
    // A consumer renames the capsule when it takes the tensor over.
    if (!PyCapsule_IsValid(capsule, Name))
      return;
    auto *unused = static_cast<Managed *>(PyCapsule_GetPointer(capsule, Name));
    unused->deleter(unused);
  });
}

} // namespace

DeviceArray::DeviceArray(Device &device, TensorSpec spec)
    : device(&device), spec(std::move(spec)), memory(device.allocate(bytes())) {}

int64_t DeviceArray::bytes() const {
  int64_t total = bytesOf(spec.type);
  for (int64_t size : spec.shape)
    total *= size;
  return total;
}

DLTensor DeviceArray::tensor() {
  Recording::keep(memory);
  return {.data = memory.get(),
          .device = toDLPack(device->place()),
          .ndim = static_cast<int32_t>(spec.shape.size()),
          .dtype = toDLPack(spec.type),
          .shape = spec.shape.data(),
          .strides = spec.strides.data(),
          .byte_offset = 0};
}

py::capsule DeviceArray::exportCapsule(bool versioned) {
  // Finished work is safe on whichever stream the consumer names.
  device->synchronize(nullptr);
  return versioned ? makeCapsule<DLManagedTensorVersioned>(*this)
                   : makeCapsule<DLManagedTensor>(*this);
}

void DeviceArray::define(py::module_ &module) {
  using namespace py::literals;
  using Pair = std::pair<int, int>;
  auto deviceOf = [](const DeviceArray &self) {
    DLDevice where = toDLPack(self.device->place());
    return Pair(where.device_type, where.device_id);
  };
  py::class_<DeviceArray>(module, "DeviceArray", "A dense array in a GPU's memory.")
      .def_property_readonly("shape", [](DeviceArray &self) { return toTuple(self.spec.shape); })
      .def_property_readonly("dtype", [](DeviceArray &self) { return nameOf(self.spec.type); })
      .def(
          "numpy",
          [](DeviceArray &self) {
            py::object sample = py::module_::import("numpy").attr("empty")(0);
            void *data = nullptr;
            py::object copy =
                allocateArray(*frameworkOf(sample), sample, *self.device, self.spec, data);
            {
              py::gil_scoped_release release;
              self.device->download(data, self.memory.get(), self.bytes());
            }
            return copy;
          },
          "A copy in host memory.")
      .def("__dlpack_device__", deviceOf)
      .def(
          "__dlpack__",
          [deviceOf](DeviceArray &self, const py::object &, std::optional<Pair> version,
                     std::optional<Pair> device, std::optional<bool> copy) {
            if (copy.value_or(false) || device.value_or(deviceOf(self)) != deviceOf(self))
              throw py::buffer_error("a kgen array is exported only where it is, with no copy");
            return self.exportCapsule(version && version->first >= 1);
          },
          py::kw_only(), "stream"_a = py::none(), "max_version"_a = py::none(),
          "dl_device"_a = py::none(), "copy"_a = py::none());

  // `dense` is a NumPy array with no gaps and no negative stride.
  module.def("upload", [](Device &device, const py::object &dense) {
    Array host;
    try {
      readArray(dense, *frameworkOf(dense), host);
    } catch (const TypeError &error) {
      throw TypeError(std::string("the array ") + error.what());
    }
    DeviceArray array(device, {host.type,
                               {host.shape.begin(), host.shape.end()},
                               {host.strides.begin(), host.strides.end()}});
    device.upload(array.memory.get(), host.data, array.bytes());
    return array;
  });
}

Recording::~Recording() {
  if (openRecording == this)
    openRecording = nullptr;
}

void *Recording::currentStream(Place place) {
  bool open = openRecording && openRecording->device.place() == place;
  return open ? openRecording->graph->stream() : nullptr;
}

void Recording::keep(const std::shared_ptr<void> &memory) {
  if (openRecording)
    openRecording->kept.push_back(memory);
}

void Recording::define(py::module_ &module) {
  py::class_<Recording>(module, "Recording")
      .def(py::init<Device &>())
      .def(
          "__enter__",
          [](Recording &self) -> Recording & {
            self.device.synchronize(nullptr);
            self.graph = self.device.beginCapture();
            openRecording = &self;
            return self;
          },
          py::return_value_policy::reference)
      .def("__exit__",
           [](Recording &self, const py::object &error, const py::args &) {
             openRecording = nullptr;
             if (error.is_none())
               self.graph->endCapture();
             else
               self.graph.reset();
           })
      .def(
          "replay",
          [](Recording &self) {
            if (!self.graph)
              throw ValueError("nothing was recorded");
            return self.graph->replay();
          },
          py::call_guard<py::gil_scoped_release>());
}

} // namespace kgen::python
