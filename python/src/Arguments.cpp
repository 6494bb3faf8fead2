#include "Arguments.h"

#include "kgen/Frontend/Declared.h"
#include "kgen/Support/Error.h"

#include "llvm/ADT/STLExtras.h"

namespace kgen::python {
namespace {

/// A Python string knows its hash, so a dictionary finds its symbol without reading it.
Symbol symbolOf(PyObject *text) {
  static PyObject *symbols = PyDict_New();
  if (PyObject *known = PyDict_GetItem(symbols, text))
    return static_cast<Symbol>(PyLong_AsVoidPtr(known));
  Symbol symbol = intern(std::string(py::reinterpret_borrow<py::str>(text)));
  py::handle{symbols}[text] = reinterpret_cast<uintptr_t>(symbol);
  return symbol;
}

/// The element type that a name or a framework's dtype stands for.
std::optional<DType> elementTypeOf(PyObject *value) {
  static PyObject *types = PyDict_New();
  if (PyObject *known = PyDict_GetItem(types, value))
    return static_cast<DType>(PyLong_AsLong(known));
  py::object name = py::module_::import("kgen._dtypes").attr("find_type")(py::handle(value));
  std::optional<DType> type = name.is_none() ? std::nullopt : parseDType(name.cast<std::string>());
  if (type)
    py::handle{types}[value] = static_cast<int>(*type);
  return type;
}

std::string typeNameOf(PyObject *value) { return Py_TYPE(value)->tp_name; }

} // namespace

SharedOp::SharedOp(Op op) : dispatcher(std::move(op)) {
  for (auto [position, parameter] : llvm::enumerate(dispatcher.op().parameters()))
    positions[internedName(parameter.name.c_str())] = position;
  std::vector<std::string> types = declaredTypes(dispatcher.op());
  for (size_t one = 0; one < dispatcher.op().parameters().size(); ++one)
    for (size_t other = 0; other < one; ++other)
      if (!types[one].empty() && types[one] == types[other] && !parseDType(types[one]))
        sameType.emplace_back(one, other);
}

Arguments::Arguments(const SharedOp &shared, PyObject *positional, PyObject *keywords,
                     std::span<const View> lenses, bool mayIntercept)
    : op(shared.dispatcher.op()), lenses(lenses), mayIntercept(mayIntercept) {
  size_t count = parameterCount() + op.resultNames().size();
  slots.resize(count);
  views.resize(count);
  scalars.resize(count);

  size_t given = PyTuple_GET_SIZE(positional);
  if (given > parameterCount())
    throw TypeError(op.name() + " takes " + std::to_string(parameterCount()) +
                    " arguments, but was given " + std::to_string(given));
  for (size_t slot = 0; slot < given; ++slot)
    slots[slot].object = PyTuple_GET_ITEM(positional, slot);
  PyObject *name = nullptr, *value = nullptr;
  for (Py_ssize_t cursor = 0; keywords && PyDict_Next(keywords, &cursor, &name, &value);)
    takeKeyword(shared, name, value);

  for (size_t slot = 0; slot < count && !interceptor; ++slot)
    convert(slot);
}

const std::string &Arguments::nameAt(size_t slot) const {
  return slot < parameterCount() ? op.parameters()[slot].name
                                 : op.resultNames()[slot - parameterCount()];
}

std::string Arguments::subject(size_t slot) const {
  return op.name() + ": '" + nameAt(slot) + "' ";
}

int64_t Arguments::toInteger(PyObject *value, const std::string &name) const {
  int overflow = 0;
  int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow != 0)
    throw ValueError(op.name() + ": '" + name + "' does not fit in 64 bits");
  if (number == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    throw TypeError(op.name() + ": '" + name + "' must be an integer, not " + typeNameOf(value));
  }
  return number;
}

void Arguments::takeKeyword(const SharedOp &shared, PyObject *name, PyObject *value) {
  if (PyObject *position = PyDict_GetItem(shared.positions.ptr(), name)) {
    size_t slot = PyLong_AsSize_t(position);
    if (slots[slot].object)
      throw TypeError(subject(slot) + "was given twice");
    slots[slot].object = value;
    return;
  }
  if (value == Py_None)
    return;
  static const std::string *const out = intern("out");
  Symbol symbol = symbolOf(name);
  if (symbol == out)
    return takeOutputs(value);
  if (PyLong_Check(value) || (PyIndex_Check(value) && !frameworkOf(value)))
    return named.push_back({symbol, toInteger(value, *symbol)});
  if (std::optional<DType> type = elementTypeOf(value))
    return named.push_back({symbol, *type});
  throw TypeError(
      op.name() + " has no parameter '" + *symbol + "', and " +
      (PyUnicode_Check(value) ? std::string(py::repr(value)) : "this " + typeNameOf(value)) +
      " is neither a size nor an element type" +
      (PyFloat_Check(value) ? "; a size must be an int" : ""));
}

void Arguments::takeOutputs(PyObject *outputs) {
  bool several = PyTuple_Check(outputs) || PyList_Check(outputs);
  if (several)
    outputTuple = py::tuple(py::reinterpret_borrow<py::object>(outputs));
  size_t given = several ? PyTuple_GET_SIZE(outputTuple.ptr()) : 1;
  if (given != op.resultNames().size())
    throw ValueError(op.name() + " has " + std::to_string(op.resultNames().size()) +
                     " results, but 'out' holds " + std::to_string(given));
  for (size_t index = 0; index < given; ++index)
    slots[parameterCount() + index].object =
        several ? PyTuple_GET_ITEM(outputTuple.ptr(), index) : outputs;
}

void Arguments::convert(size_t slot) {
  PyObject *&object = slots[slot].object;
  bool isParameter = slot < parameterCount();
  if (!object || object == Py_None) {
    object = nullptr;
    if (isParameter)
      scalars[slot] = op.parameters()[slot].scalarDefault;
    return;
  }

  bool plain = PyFloat_Check(object) || PyLong_Check(object) || PyUnicode_Check(object);
  slots[slot].framework = plain ? nullptr : frameworkOf(object);
  if (slots[slot].framework)
    return convertArray(slot);
  Parameter::Kind kind = isParameter ? op.parameters()[slot].kind : Parameter::Kind::Tensor;
  if (kind == Parameter::Kind::Function && PyUnicode_Check(object)) {
    views[slot] = symbolOf(object);
    return;
  }
  if (kind == Parameter::Kind::Scalar && PyNumber_Check(object) && !PyComplex_Check(object)) {
    views[slot] = ScalarSpec{};
    if (PyIndex_Check(object))
      scalars[slot] = toInteger(object, nameAt(slot));
    else if (std::string_view(Py_TYPE(object)->tp_name).starts_with("numpy.bool"))
      scalars[slot] = int64_t{PyObject_IsTrue(object)};
    else
      scalars[slot] = py::handle(object).cast<double>();
    return;
  }
  const char *wanted = kind == Parameter::Kind::Tensor   ? "an array"
                       : kind == Parameter::Kind::Scalar ? "a number"
                                                         : "the name of a function";
  throw TypeError(subject(slot) + "must be " + wanted + ", not " + typeNameOf(object));
}

void Arguments::convertArray(size_t index) {
  Slot &slot = slots[index];
  if (mayIntercept && slot.framework->intercepts) {
    interceptor = slot.framework;
    return;
  }
  try {
    readArray(slot.object, *slot.framework, slot.array);
    if (index < lenses.size())
      lenses[index].apply(slot.array);
  } catch (const TypeError &error) {
    // Such as a meta tensor, which has no memory.
    if (mayIntercept && slot.framework->family == Framework::Family::Torch) {
      interceptor = slot.framework;
      return;
    }
    throw TypeError(subject(index) + error.what());
  } catch (const ValueError &error) {
    throw ValueError(subject(index) + error.what());
  }
  views[index] = slot.array.view();
  if (slot.framework->family == Framework::Family::Spec)
    return;
  if (!first) {
    first = &slot;
    place = slot.array.place;
  }
  if (slot.array.place != place)
    throw ValueError(subject(index) + "is on " + slot.array.place.name() + ", but '" +
                     nameAt(first - slots.data()) + "' is on " + place.name());
  // Each framework orders its work on streams of its own.
  if (place.kind != Place::Kind::Host && slot.framework->family != first->framework->family)
    throw TypeError(subject(index) + "is a " + typeNameOf(slot.object) + ", but '" +
                    nameAt(first - slots.data()) + "' is a " + typeNameOf(first->object));
}

} // namespace kgen::python
