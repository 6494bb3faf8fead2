// A library function chooses an op and its arguments from shapes, types and plain values alone. So
// the choice is made once for each combination of those, and later calls go straight to the op.
#include "Shortcut.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/DenseMap.h"

#include <pybind11/stl.h>

namespace kgen::python {
namespace {

constexpr size_t RouteLimit = 1024;

using Key = llvm::SmallVector<int64_t, 64>;
/// Pairs of a place in the op's call, and the function's argument that goes there.
template <typename Where> using Moves = std::vector<std::pair<Where, size_t>>;

struct Route {
  std::vector<int64_t> key;
  /// The objects whose addresses the key holds.
  py::list kept;
  /// Null if the function must be called after all.
  py::object op;
  py::tuple positional;
  py::dict named;
  Moves<size_t> toPositional;
  Moves<py::object> toNamed;
};

/// The arguments of one call: the positional ones, then those given by name.
struct Given {
  Key key;
  llvm::SmallVector<PyObject *, 12> values, byAddress;
  const Framework *torch = nullptr;

  /// False for a value that no key can stand for.
  bool add(PyObject *value) {
    enum Kind : uint8_t { Address, Integer, Real, Tensor };
    values.push_back(value);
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
      const Framework *framework = frameworkOf(value);
      if (!framework || framework->family != Framework::Family::Torch || framework->intercepts ||
          !framework->exchange)
        return false;
      DLTensor tensor{.device = toDLPack(Place{})};
      if (framework->exchange->dltensor_from_py_object_no_sync(value, &tensor) != 0) {
        PyErr_Clear();
        return false;
      }
      key.append({Tensor, tensor.dtype.code << 8 | tensor.dtype.bits, tensor.ndim});
      key.append(tensor.shape, tensor.shape + tensor.ndim);
      torch = framework;
    }
    return true;
  }

  void addAddress(PyObject *object) {
    key.push_back(reinterpret_cast<int64_t>(object));
    byAddress.push_back(object);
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
};

/// The GIL guards it.
class Shortcut {
public:
  Shortcut(py::object function, bool autocasts)
      : function(std::move(function)), autocasts(autocasts) {}

  PyObject *call(py::handle self, PyObject *positional, PyObject *keywords) {
    Given given;
    std::shared_ptr<const Route> route;
    if (given.addAll(positional, keywords) &&
        !(autocasts && given.torch->torch.autocastEnabled().ptr() == Py_True)) {
      route = routes.lookup(given.key);
      if (!route)
        route = learn(self, given, positional, keywords);
    }
    if (!route || !route->op)
      return PyObject_Call(function.ptr(), positional, keywords);

    py::tuple arguments(route->positional.size());
    for (size_t place = 0; place < arguments.size(); ++place)
      arguments[place] = route->positional[place];
    for (auto [place, source] : route->toPositional)
      arguments[place] = py::handle(given.values[source]);
    py::dict named = route->toNamed.empty() ? route->named : py::dict(route->named.attr("copy")());
    for (const auto &[name, source] : route->toNamed)
      named[name] = py::handle(given.values[source]);
    return PyObject_Call(route->op.ptr(), arguments.ptr(), named.ptr());
  }

private:
  std::shared_ptr<const Route> learn(py::handle self, const Given &given, PyObject *positional,
                                     PyObject *keywords) {
    auto route = std::make_shared<Route>();
    route->key.assign(given.key.begin(), given.key.end());
    for (PyObject *object : given.byAddress)
      route->kept.append(py::handle(object));
    auto named = keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict();
    py::object answer = self.attr("_learn")(py::handle(positional), named);
    if (!answer.is_none())
      std::tie(route->op, route->positional, route->named, route->toPositional, route->toNamed) =
          answer.cast<
              std::tuple<py::object, py::tuple, py::dict, Moves<size_t>, Moves<py::object>>>();
    // Freeing routes can run Python, so the map is emptied first.
    decltype(routes) forgotten;
    if (routes.size() >= RouteLimit)
      forgotten.swap(routes);
    routes.try_emplace(route->key, route);
    return route;
  }

  py::object function;
  bool autocasts;
  llvm::DenseMap<llvm::ArrayRef<int64_t>, std::shared_ptr<const Route>> routes;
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
