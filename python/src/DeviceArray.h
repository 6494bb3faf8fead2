// Arrays and graphs for programs that have no framework.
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
  py::capsule exportCapsule(bool versioned);

  Device *device;
  TensorSpec spec;
  std::shared_ptr<void> memory;
};

/// Captures, as one graph, the calls on DeviceArrays that this thread makes while it is open.
class Recording {
public:
  explicit Recording(Device &device) : device(device) {}
  Recording(const Recording &) = delete;
  ~Recording();

  /// The stream of this thread's open recording on `place`, or else null.
  static void *currentStream(Place place);
  /// Gives this thread's open recording, if there is one, a share in memory that its graph uses.
  static void keep(const std::shared_ptr<void> &memory);

  static void define(py::module_ &module);

private:
  Device &device;
  std::vector<std::shared_ptr<void>> kept;
  std::unique_ptr<Graph> graph;
};

} // namespace kgen::python
