#include "Arrays.h"

#include "DeviceArray.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"

#include <pybind11/stl.h>

static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3, "kgen needs DLPack 1.3");

namespace kgen::python {
namespace {

using Family = Framework::Family;

/// In the order of DType.
constexpr std::array<DLDataTypeCode, AllDTypes.size()> TypeCodes = {
    kDLFloat,           kDLFloat, kDLBfloat, kDLFloat8_e4m3fn, kDLFloat8_e5m2, kDLFloat8_e4m3fnuz,
    kDLFloat8_e5m2fnuz, kDLInt,   kDLInt,    kDLInt,           kDLUInt,        kDLBool};

[[noreturn]] void throwUnsupportedType(const std::string &name) {
  std::string message = "has elements of type " + name + "; the types are";
  for (DType type : AllDTypes)
    message.append(type == AllDTypes.front() ? " " : ", ").append(nameOf(type));
  throw TypeError(message);
}

DType typeOf(DLDataType type, py::handle object) {
  for (DType known : AllDTypes)
    if (TypeCodes[static_cast<size_t>(known)] == type.code && type.bits == 8 * bytesOf(known) &&
        type.lanes == 1)
      return known;
  throwUnsupportedType(py::str(py::getattr(object, "dtype", py::str("unknown"))));
}

Place placeOf(DLDevice device) {
  switch (device.device_type) {
  case kDLCPU:
  case kDLCUDAHost:
  case kDLROCMHost:
    return {};
  case kDLCUDA:
  case kDLCUDAManaged:
    return {Place::Kind::Cuda, device.device_id};
  case kDLROCM:
    return {Place::Kind::Hip, device.device_id};
  default:
    throw ValueError("is on a device that kgen cannot use (DLPack type " +
                     std::to_string(device.device_type) + ")");
  }
}

void readTensor(const DLTensor &tensor, py::handle object, Array &array) {
  array.type = typeOf(tensor.dtype, object);
  array.place = placeOf(tensor.device);
  array.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  if (tensor.strides) {
    array.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  } else {
    array.strides.assign(tensor.ndim, 1);
    for (int axis = tensor.ndim - 1; axis > 0; --axis)
      array.strides[axis - 1] = array.strides[axis] * array.shape[axis];
  }
  if (tensor.data)
    array.data = static_cast<char *>(tensor.data) + tensor.byte_offset;
  else if (!llvm::is_contained(array.shape, 0))
    throw ValueError("has no memory behind it");
}

/// The capsule is left unconsumed, so that it frees the tensor when `array` lets go of it.
void readCapsule(py::handle object, const Framework &framework, Array &array) {
  array.owner = framework.adapter.attr("export")(object);
  PyObject *capsule = array.owner.ptr();
  if (PyCapsule_IsValid(capsule, "dltensor"))
    return readTensor(
        static_cast<DLManagedTensor *>(PyCapsule_GetPointer(capsule, "dltensor"))->dl_tensor,
        object, array);
  auto *managed =
      static_cast<DLManagedTensorVersioned *>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (!managed)
    throw py::error_already_set();
  if (managed->version.major != DLPACK_MAJOR_VERSION)
    throw TypeError("uses version " + std::to_string(managed->version.major) +
                    " of DLPack, but kgen reads version 1");
  array.readOnly =
      (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0;
  readTensor(managed->dl_tensor, object, array);
}

void readDLPack(py::handle object, const Framework &framework, Array &array) {
  try {
    if (!framework.exchange)
      return readCapsule(object, framework, array);
    DLTensor tensor{.device = toDLPack(Place{})};
    if (framework.exchange->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0)
      throw py::error_already_set();
    readTensor(tensor, object, array);
  } catch (const py::error_already_set &error) {
    if (!error.matches(PyExc_Exception))
      throw;
    std::string reason = py::str(error.value());
    throw TypeError("cannot be read as a strided array: " + reason.substr(0, reason.find('\n')));
  }
}

void readDescription(py::handle object, const Framework &framework, Array &array) {
  using Sizes = std::vector<int64_t>;
  auto [owner, address, typeName, shape, strides, readOnly] =
      framework.adapter.attr("describe")(object)
          .cast<std::tuple<py::object, py::int_, std::string, Sizes, Sizes, bool>>();
  std::optional<DType> type = parseDType(typeName);
  if (!type)
    throwUnsupportedType(typeName);
  array.data = PyLong_AsVoidPtr(address.ptr());
  array.type = *type;
  array.shape.assign(shape.begin(), shape.end());
  array.strides.assign(strides.begin(), strides.end());
  array.readOnly = readOnly;
  array.owner = std::move(owner);
}

const DLPackExchangeAPI *exchangeOf(py::handle type) {
  constexpr const char *Name = "dlpack_exchange_api";
  py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), Name))
    return nullptr;
  auto *header = static_cast<DLPackExchangeAPIHeader *>(PyCapsule_GetPointer(capsule.ptr(), Name));
  while (header && header->version.major != DLPACK_MAJOR_VERSION)
    header = header->prev_api;
  const auto *api = reinterpret_cast<const DLPackExchangeAPI *>(header);
  return api && api->dltensor_from_py_object_no_sync ? api : nullptr;
}

py::handle typeNameObject(DType type) {
  static const auto names = [] {
    std::array<py::handle, AllDTypes.size()> all;
    for (DType each : AllDTypes)
      all[static_cast<size_t>(each)] = internedName(std::string(nameOf(each)).c_str());
    return all;
  }();
  return names[static_cast<size_t>(type)];
}

const Framework *makeFramework(py::handle type, const py::object &adapter) {
  auto family = static_cast<Family>(adapter.attr("family").cast<int>());
  bool usesDLPack = family == Family::Torch || family == Family::Foreign;
  Framework framework{family, adapter, usesDLPack ? exchangeOf(type) : nullptr,
                      adapter.attr("intercepts").cast<bool>()};
  if (family == Family::Torch) {
    framework.torch = {adapter.attr("grad_enabled"),     adapter.attr("count_modes"),
                       adapter.attr("current_device"),   adapter.attr("quick_empty"),
                       adapter.attr("autocast_enabled"), adapter.attr("is_jit_tracing")};
    for (DType each : AllDTypes)
      framework.torch.types[static_cast<size_t>(each)] =
          adapter.attr("types")[typeNameObject(each)];
  }
  return new Framework(std::move(framework));
}

/// Null, with no error set, unless torch's quickest allocator serves this array.
PyObject *tryQuickEmpty(const Framework &framework, Place place, DType type, py::handle shape,
                        py::handle strides) {
  const auto &torch = framework.torch;
  if (framework.family != Family::Torch || place.kind == Place::Kind::Host ||
      torch.quickEmpty.is_none())
    return nullptr;
  py::handle dtype = torch.types[static_cast<size_t>(type)];
  if (dtype.is_none() || torch.currentDevice().cast<int>() != place.index)
    return nullptr;
  return torch.quickEmpty(shape, strides, dtype).release().ptr();
}

} // namespace

const Framework *frameworkOf(py::handle object) {
  // Guarded by the GIL. Each type is kept alive, so that its address is never another's.
  static auto *known = new llvm::DenseMap<PyTypeObject *, const Framework *>;
  if (auto found = known->find(Py_TYPE(object.ptr())); found != known->end())
    return found->second;

  py::handle type = py::type::handle_of(object);
  py::object adapter = py::module_::import("kgen._adapters").attr("adapter_for")(type);
  const Framework *framework = adapter.is_none() ? nullptr : makeFramework(type, adapter);
  type.inc_ref();
  return (*known)[Py_TYPE(object.ptr())] = framework;
}

bool isNegatedView(py::handle tensor) {
  static py::handle method = internedName("is_neg");
  auto answer =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr()));
  if (!answer)
    throw py::error_already_set();
  return answer.ptr() == Py_True;
}

void readArray(py::handle object, const Framework &framework, Array &array) {
  switch (framework.family) {
  case Family::Spec:
  case Family::NumPy:
    return readDescription(object, framework, array);
  case Family::CuPy: {
    auto [kind, index] = object.attr("__dlpack_device__")().cast<std::pair<py::object, int>>();
    array.place = placeOf({static_cast<DLDeviceType>(py::int_(kind).cast<int>()), index});
    return readDescription(object, framework, array);
  }
  case Family::Own:
    return readTensor(object.cast<DeviceArray &>().tensor(), object, array);
  case Family::Foreign:
    return readDLPack(object, framework, array);
  case Family::Torch:
    readDLPack(object, framework, array);
    if (isNegatedView(object))
      throw ValueError("is a lazily negated view; pass its resolve_neg()");
  }
}

py::object allocateArray(const Framework &framework, py::handle like, Device &device,
                         const TensorSpec &spec, void *&data) {
  if (framework.family == Family::Own || framework.family == Family::Foreign) {
    DeviceArray array(device, spec);
    data = array.tensor().data;
    return py::cast(std::move(array));
  }
  static py::handle empty = internedName("empty");
  py::tuple shape = toTuple(spec.shape), strides = toTuple(spec.strides);
  std::array arguments = {framework.adapter.ptr(), like.ptr(), shape.ptr(), strides.ptr(),
                          typeNameObject(spec.type).ptr()};
  PyObject *made = tryQuickEmpty(framework, device.place(), spec.type, shape, strides);
  if (!made)
    made = PyObject_VectorcallMethod(empty.ptr(), arguments.data(), arguments.size(), nullptr);
  auto object = py::reinterpret_steal<py::object>(made);
  if (!object)
    throw py::error_already_set();
  Array array;
  if (framework.family == Family::Torch)
    readDLPack(object, framework, array);
  else
    readDescription(object, framework, array);
  data = array.data;
  return object;
}

void *currentStream(const Framework &framework, py::handle like, Place place) {
  if (place.kind == Place::Kind::Host)
    return nullptr;
  if (!framework.hasStreams() && !framework.exchange)
    return nullptr;
  if (!framework.exchange)
    return PyLong_AsVoidPtr(py::int_(framework.adapter.attr("stream")(like)).ptr());
  void *stream = nullptr;
  DLDevice device = toDLPack(place);
  if (framework.exchange->current_work_stream(device.device_type, device.device_id, &stream) != 0)
    throw py::error_already_set();
  return stream;
}

DLDataType toDLPack(DType type) {
  return {static_cast<uint8_t>(TypeCodes[static_cast<size_t>(type)]),
          static_cast<uint8_t>(8 * bytesOf(type)), 1};
}

DLDevice toDLPack(Place place) {
  if (place.kind == Place::Kind::Host)
    return {kDLCPU, 0};
  return {place.kind == Place::Kind::Cuda ? kDLCUDA : kDLROCM, place.index};
}

py::tuple toTuple(std::span<const int64_t> numbers) {
  py::tuple tuple(numbers.size());
  for (auto [index, number] : llvm::enumerate(numbers))
    PyTuple_SET_ITEM(tuple.ptr(), index, py::int_(number).release().ptr());
  return tuple;
}

} // namespace kgen::python
