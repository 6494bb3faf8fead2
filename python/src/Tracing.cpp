#include "Tracing.h"

#include "kgen/Support/Error.h"

#include <pybind11/stl.h>

namespace kgen::python {
namespace {

bool answersYes(const py::object &question) {
  auto answer = py::reinterpret_steal<py::object>(PyObject_CallNoArgs(question.ptr()));
  if (!answer)
    throw py::error_already_set();
  return PyObject_IsTrue(answer.ptr()) == 1;
}

} // namespace

const Framework *interceptorOf(const SharedOp &shared, const Arguments &arguments) {
  if (arguments.interceptor)
    return arguments.interceptor;
  static py::handle requiresGrad = internedName("requires_grad");
  const Framework *torch = nullptr;
  for (const Arguments::Slot &slot : arguments.slots) {
    if (!slot.framework || slot.framework->family != Framework::Family::Torch)
      continue;
    torch = slot.framework;
    if (py::getattr(slot.object, requiresGrad).ptr() == Py_True &&
        answersYes(torch->torch.gradEnabled))
      return torch;
  }
  if (!torch || answersYes(torch->torch.countModes) || answersYes(torch->torch.isJitTracing))
    return torch;
  // Only autocast can make these agree.
  for (auto [one, other] : shared.sameType) {
    const Arguments::Slot &a = arguments.slots[one], &b = arguments.slots[other];
    if (a.framework && b.framework && a.array.type != b.array.type)
      return torch;
  }
  return nullptr;
}

py::list describeBinding(const Dispatcher &dispatcher, const Arguments &arguments) {
  Binding binding = dispatcher.bind(arguments.signature(nullptr));
  py::list slots;
  size_t parameters = binding.arguments.size();
  for (size_t slot = 0; slot < parameters + binding.results.size(); ++slot) {
    const TensorSpec *spec = slot < parameters ? std::get_if<TensorSpec>(&binding.arguments[slot])
                                               : &binding.results[slot - parameters];
    if (spec)
      slots.append(
          py::make_tuple(toTuple(spec->shape), toTuple(spec->strides), nameOf(spec->type)));
    else
      slots.append(py::none());
  }
  return slots;
}

py::tuple describeArray(py::handle object) {
  const Framework *framework = frameworkOf(object);
  if (!framework)
    throw TypeError(std::string("must be an array, not ") + Py_TYPE(object.ptr())->tp_name);
  Array array;
  readArray(object, *framework, array);
  return py::make_tuple(toTuple(array.shape), nameOf(array.type));
}

} // namespace kgen::python
