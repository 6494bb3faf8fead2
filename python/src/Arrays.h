// Reads and allocates the arrays of each framework.
#pragma once

#include "kgen/Runtime/Dispatcher.h"
#include "kgen/Support/AllDTypes.h"

#include "llvm/ADT/SmallVector.h"

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

namespace kgen::python {

namespace py = pybind11;

/// How the arrays of one Python type are handled.
struct Framework {
  /// The values of `Adapter.family` in kgen/_adapters.py.
  enum class Family : uint8_t { Spec, NumPy, Torch, Own, Foreign, CuPy };
  Family family;
  py::object adapter;
  /// Null unless the type offers DLPack's C functions and they are used.
  const DLPackExchangeAPI *exchange = nullptr;
  /// Whether every call on such arrays goes to the adapter's `call`.
  bool intercepts = false;
  /// The attributes of kgen._adapters.TorchAdapter that a call with a cached plan uses.
  struct {
    py::object gradEnabled, countModes, currentDevice, quickEmpty, autocastEnabled, isJitTracing;
    std::array<py::object, AllDTypes.size()> types;
  } torch;

  /// Whether it has streams of its own, and an allocator that reuses memory in their order.
  bool hasStreams() const { return family == Family::Torch || family == Family::CuPy; }
};

/// Null if `object` is not an array.
const Framework *frameworkOf(py::handle object);

/// An array's memory, valid while both this and the array live.
struct Array {
  void *data = nullptr;
  DType type = DType::F32;
  llvm::SmallVector<int64_t, 6> shape, strides;
  Place place;
  /// Also set if `data` is a copy, since a write to it would be lost.
  bool readOnly = false;
  py::object owner;

  TensorView view() const { return {type, shape, strides, alignmentOf(data)}; }
};

/// Whether a torch tensor's values are the opposite of what its memory holds.
bool isNegatedView(py::handle tensor);

/// Throws TypeError or ValueError with a message that is to follow the array's name.
void readArray(py::handle object, const Framework &framework, Array &array);

/// An uninitialised array of the same framework as `like`, or for a foreign one, kgen's own.
py::object allocateArray(const Framework &framework, py::handle like, Device &device,
                         const TensorSpec &spec, void *&data);

/// The stream on which the framework would now run an operation on `like`.
void *currentStream(const Framework &framework, py::handle like, Place place);

DLDataType toDLPack(DType type);
DLDevice toDLPack(Place place);
py::tuple toTuple(std::span<const int64_t> numbers);

/// A Python string that is made once and never freed.
inline py::handle internedName(const char *text) { return PyUnicode_InternFromString(text); }

} // namespace kgen::python
