#include "DeviceArray.h"

#include "kgen/Support/Error.h"

#include <pybind11/stl.h>

namespace kgen::python {
namespace {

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
  return {.data = memory.get(),
          .device = toDLPack(device->place()),
          .ndim = static_cast<int32_t>(spec.shape.size()),
          .dtype = toDLPack(spec.type),
          .shape = spec.shape.data(),
          .strides = spec.strides.data(),
          .byte_offset = 0};
}

py::object DeviceArray::hostTwin(void *&data) const {
  py::object sample = py::module_::import("numpy").attr("empty")(0);
  return allocateArray(*frameworkOf(sample), sample, *device, spec, data);
}

void DeviceArray::write(const py::object &source) {
  void *data = nullptr;
  py::object twin = hostTwin(data), given = py::module_::import("numpy").attr("asarray")(source);
  auto differs = [](const char *what, const py::object &theirs, const py::object &ours) {
    return std::string(py::str("write: the host array has {} {}, but the device array has {}")
                           .format(what, theirs, ours));
  };
  py::object theirs = given.attr("dtype").attr("name"), ours = twin.attr("dtype").attr("name");
  if (theirs.not_equal(ours))
    throw TypeError(differs("type", theirs, ours));
  if (given.attr("shape").not_equal(twin.attr("shape")))
    throw ValueError(differs("shape", given.attr("shape"), twin.attr("shape")));
  twin[py::ellipsis()] = given;
  py::gil_scoped_release release;
  device->upload(memory.get(), data, bytes());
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
            void *data = nullptr;
            py::object copy = self.hostTwin(data);
            {
              py::gil_scoped_release release;
              self.device->download(data, self.memory.get(), self.bytes());
            }
            return copy;
          },
          "A copy in host memory.")
      .def("write", &DeviceArray::write, "host_array"_a,
           "Copies in a NumPy array of the same shape and type.")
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

} // namespace kgen::python
