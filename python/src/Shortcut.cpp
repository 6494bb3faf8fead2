// A library function chooses an op and its arguments from shapes, types and plain values alone. So
// the choice is made once for each combination of those and of the tensors' layouts. The op's
// arguments are read once too, and later calls only put their own tensors in.
#include "Shortcut.h"

#include "Calls.h"
#include "Op.h"
#include "Tracing.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/Support/SaveAndRestore.h"

#include <pybind11/stl.h>

namespace kgen::python {
namespace {

constexpr size_t RouteLimit = 1024;

/// The arguments of one call: the positional ones, then those given by name.
struct Given {
  struct Value {
    PyObject *object;
    void *data = nullptr;
  };

  llvm::SmallVector<int64_t, 96> key;
  llvm::SmallVector<Value, 12> values;
  llvm::SmallVector<PyObject *, 12> byAddress;
  const Framework *torch = nullptr;

  /// False for a value that no key can stand for.
  bool add(PyObject *value) {
    values.push_back({value});
    if (value == Py_None || PyBool_Check(value) || PyUnicode_CheckExact(value)) {
      key.push_back(Address);
      addAddress(value);
    } else if (PyLong_CheckExact(value)) {
      int overflow = 0;
      key.append({Integer, PyLong_AsLongLongAndOverflow(value, &overflow)});
      return overflow == 0;
    } else if (PyFloat_CheckExact(value)) {
      key.append({Real, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value))});
    } else {
      return addTensor(values.back());
    }
    return true;
  }

  bool addAll(PyObject *positional, PyObject *keywords) {
    key.push_back(PyTuple_GET_SIZE(positional));
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(positional); ++index)
      if (!add(PyTuple_GET_ITEM(positional, index)))
        return false;
    PyObject *name = nullptr, *value = nullptr;
    for (Py_ssize_t cursor = 0; keywords && PyDict_Next(keywords, &cursor, &name, &value);) {
      addAddress(name);
      if (!add(value))
        return false;
    }
    return torch != nullptr;
  }

private:
  enum Kind : uint8_t { Address, Integer, Real, Tensor };

  void addAddress(PyObject *object) {
    key.push_back(reinterpret_cast<int64_t>(object));
    byAddress.push_back(object);
  }

  /// The key must hold all that `Arguments` reads of a tensor, but for its address.
  bool addTensor(Value &value) {
    const Framework *framework = frameworkOf(value.object);
    if (!framework || framework->family != Framework::Family::Torch || framework->intercepts ||
        !framework->exchange)
      return false;
    DLTensor tensor{.device = toDLPack(Place{})};
    if (framework->exchange->dltensor_from_py_object_no_sync(value.object, &tensor) != 0) {
      PyErr_Clear();
      return false;
    }
    value.data = tensor.data ? static_cast<char *>(tensor.data) + tensor.byte_offset : nullptr;
    int64_t alignment = tensor.data ? alignmentOf(value.data) : 0;
    key.append({Tensor | alignment << 8 | int64_t{tensor.ndim} << 16 |
                    int64_t{std::bit_cast<int32_t>(tensor.dtype)} << 32,
                std::bit_cast<int64_t>(tensor.device)});
    if (tensor.ndim > 0 && !tensor.strides)
      return false;
    for (int axis = 0; axis < tensor.ndim; ++axis)
      key.append({tensor.shape[axis], tensor.strides[axis]});
    torch = framework;
    return !isNegatedView(value.object);
  }
};

/// The call of an op that a function makes of such arguments.
class Route {
public:
  /// `answer` is that of `_learn` in kgen/_library/shortcut.py.
  Route(const Given &given, const py::object &answer) : key(given.key.begin(), given.key.end()) {
    for (PyObject *object : given.byAddress)
      kept.append(py::handle(object));
    if (answer.is_none())
      return;
    std::tie(object, positional, named, moves) =
        answer.cast<std::tuple<py::object, py::tuple, py::dict, decltype(moves)>>();
    op = &object.cast<PythonOp &>();
  }

  /// False if the function must be called after all.
  bool hasOp() const { return op != nullptr; }

  py::object call(const Given &given) {
    // Another thread may come here while a call has let go of the GIL.
    if (!isBusy) {
      llvm::SaveAndRestore busy(isBusy, true);
      if (!arguments) {
        auto [values, keywords] = spellOut(given);
        arguments =
            std::make_unique<Arguments>(*op->shared, values.ptr(), keywords.ptr(), op->views);
      }
      for (auto [slot, source] : moves) {
        arguments->slots[slot].object = given.values[source].object;
        arguments->slots[slot].array.data = given.values[source].data;
      }
      if (!interceptorOf(*op->shared, *arguments))
        return run(op->shared->dispatcher, *arguments, op->options());
    }
    auto [values, keywords] = spellOut(given);
    PyObject *results = PyObject_Call(object.ptr(), values.ptr(), keywords.ptr());
    return results ? py::reinterpret_steal<py::object>(results) : throw py::error_already_set();
  }

  const std::vector<int64_t> key;

private:
  std::pair<py::tuple, py::dict> spellOut(const Given &given) const {
    py::tuple values(positional.size());
    for (size_t place = 0; place < values.size(); ++place)
      values[place] = positional[place];
    py::dict keywords = named.attr("copy")();
    for (auto [slot, source] : moves) {
      py::handle tensor = given.values[source].object;
      if (slot < values.size())
        values[slot] = tensor;
      else
        keywords["out"] = tensor;
    }
    return {values, keywords};
  }

  /// The objects whose addresses the key holds.
  py::list kept;
  py::object object;
  PythonOp *op = nullptr;
  /// The arguments, with placeholders for the tensors. Of the keywords, only `out` may be one.
  py::tuple positional;
  py::dict named;
  /// Pairs of a slot of the op, and the function's argument that goes there.
  std::vector<std::pair<size_t, size_t>> moves;
  /// Between calls, it points at tensors that may be gone.
  std::unique_ptr<Arguments> arguments;
  bool isBusy = false;
};

/// The GIL guards it.
class Shortcut {
public:
  Shortcut(py::object function, bool autocasts)
      : function(std::move(function)), autocasts(autocasts) {}

  PyObject *call(py::handle self, PyObject *positional, PyObject *keywords) {
    Given given;
    if (given.addAll(positional, keywords) &&
        !(autocasts && given.torch->torch.autocastEnabled().ptr() == Py_True)) {
      std::shared_ptr<Route> route = routes.lookup(given.key);
      if (!route)
        route = learn(self, given, positional, keywords);
      if (route->hasOp())
        return route->call(given).release().ptr();
    }
    return PyObject_Call(function.ptr(), positional, keywords);
  }

private:
  std::shared_ptr<Route> learn(py::handle self, const Given &given, PyObject *positional,
                               PyObject *keywords) {
    auto named = keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict();
    auto route = std::make_shared<Route>(given, self.attr("_learn")(py::handle(positional), named));
    // Freeing routes can run Python, so the map is emptied first.
    decltype(routes) forgotten;
    if (routes.size() >= RouteLimit)
      forgotten.swap(routes);
    routes.try_emplace(route->key, route);
    return route;
  }

  py::object function;
  bool autocasts;
  llvm::DenseMap<llvm::ArrayRef<int64_t>, std::shared_ptr<Route>> routes;
};

PyObject *callShortcut(PyObject *object, PyObject *positional, PyObject *keywords) {
  try {
    return py::handle(object).cast<Shortcut &>().call(object, positional, keywords);
  } catch (const std::exception &) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
}

} // namespace

void defineShortcut(py::module_ &module) {
  py::class_<Shortcut>(module, "Shortcut")
      .def(py::init<py::object, bool>())
      // The subclass's `__call__` is then only for tracers that read Python.
      .def_static("_skip_python_call", [](const py::type &subclass) {
        reinterpret_cast<PyTypeObject *>(subclass.ptr())->tp_call = callShortcut;
      });
}

} // namespace kgen::python
