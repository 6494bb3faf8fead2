// Arrays for programs that have no framework.
#pragma once

#include "Arrays.h"

namespace kgen::python {

/// Dense memory on a device. Work on it goes to the legacy default stream. Copies share the memory.
class DeviceArray {
public:
  DeviceArray(Device &device, TensorSpec spec);

  /// Valid while this array lives.
  DLTensor tensor();

  static void define(py::module_ &module);

private:
  int64_t bytes() const;
  /// An uninitialised NumPy array with the same layout.
  py::object hostTwin(void *&data) const;
  void write(const py::object &source);
  py::capsule exportCapsule(bool versioned);

  Device *device;
  TensorSpec spec;
  std::shared_ptr<void> memory;
};

} // namespace kgen::python
