#include "Op.h"

#include "Calls.h"
#include "Options.h"
#include "Recording.h"
#include "Tracing.h"
#include "Tuning.h"
#include "Xla.h"

#include "kgen/Frontend/Declared.h"

#include <pybind11/stl.h>

namespace kgen::python {
namespace {

/// The type's call slot, which spares each call pybind11's search among overloads.
PyObject *callOp(PyObject *object, PyObject *positional, PyObject *keywords) {
  try {
    auto &self = py::handle(object).cast<PythonOp &>();
    Arguments arguments(*self.shared, positional, keywords, self.views, true);
    if (const Framework *framework = interceptorOf(*self.shared, arguments)) {
      Recording::refuseFramework(self.op());
      auto named = keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict();
      return framework->adapter.attr("call")(py::handle(object), py::handle(positional), named)
          .release()
          .ptr();
    }
    return run(self.shared->dispatcher, arguments, self.options()).release().ptr();
  } catch (const std::exception &) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
}

py::list describeParameters(const PythonOp &self) {
  constexpr std::array Kinds = {"tensor", "scalar", "fn"};
  py::list rows;
  for (const Parameter &parameter : self.op().parameters())
    rows.append(py::make_tuple(parameter.name, Kinds[static_cast<size_t>(parameter.kind)],
                               parameter.inout, parameter.optional));
  return rows;
}

/// The shape and type of each tensor in an example call, and the call's keywords.
py::tuple describeExample(const PythonOp &self,
                          const std::map<std::string, std::vector<int64_t>> &sizes,
                          const std::map<std::string, std::string> &typeNames) {
  std::map<std::string, DType> types;
  for (const auto &[variable, name] : typeNames)
    if (std::optional<DType> type = parseDType(name))
      types[variable] = *type;
  Call call = self.op().exampleCall(sizes, types);
  py::dict tensors;
  for (size_t index = 0; index < call.arguments.size(); ++index)
    if (const auto *tensor = std::get_if<TensorSpec>(&call.arguments[index]))
      tensors[py::str(self.op().parameters()[index].name)] =
          py::make_tuple(toTuple(tensor->shape), nameOf(tensor->type));
  py::dict keywords = py::cast(call.sizes);
  for (const auto &[variable, type] : call.types)
    keywords[py::str(variable)] = nameOf(type);
  return py::make_tuple(tensors, keywords);
}

PythonOp gradientOf(const PythonOp &self, const std::vector<std::string> &wrt,
                    const std::vector<std::string> &saved) {
  std::shared_ptr<SharedOp> &known = self.shared->gradients[{wrt, saved}];
  if (!known)
    known = std::make_shared<SharedOp>(self.op().gradient(wrt, saved));
  Views views = self.views;
  views.resize(std::min(views.size(), self.op().parameters().size()));
  return {known, self.own, std::move(views)};
}

/// Loads the kernels for these specs on a GPU, and returns the bytes of workspace that they need.
int64_t prepareOn(PythonOp &self, const py::tuple &positional, const py::dict &keywords,
                  Device &device) {
  Arguments arguments = self.read(positional, keywords);
  arguments.place = device.place();
  Signature signature = arguments.signature(self.options());
  py::gil_scoped_release release;
  std::shared_ptr<const Plan> plan = self.shared->dispatcher.find(signature);
  return (plan ? plan : self.shared->dispatcher.prepare(signature))->workspaceBytes();
}

} // namespace

const Options *PythonOp::options() {
  const Options *block = optionsOfBlocks();
  if (!block)
    return own;
  if (block != lastBlock) {
    merged = intern(own->over(*block));
    lastBlock = block;
  }
  return merged;
}

void defineOp(py::module_ &module) {
  py::class_<PythonOp>(module, "Op", py::custom_type_setup([](PyHeapTypeObject *type) {
                         type->ht_type.tp_call = callOp;
                       }))
      .def(py::init([](const PythonOp &base, OptionsHandle options) {
        return PythonOp(base.shared, intern(options.options->over(*base.own)), base.views);
      }))
      .def("_set_views", [](PythonOp &self, const py::list &views) { self.views = toViews(views); })
      .def_property_readonly("_text", [](PythonOp &self) { return py::bytes(self.op().text()); })
      .def_property_readonly("_types", [](PythonOp &self) { return declaredTypes(self.op()); })
      .def("_own_options", [](PythonOp &self) { return describeOptions(*self.own); })
      .def("_all_options", [](PythonOp &self) { return describeOptions(*self.options()); })
      .def("_offer_to_xla", [](PythonOp &self) { offerToXla(self.shared); })
      .def("_prepare_on", prepareOn)
      .def("_bind",
           [](PythonOp &self, const py::tuple &positional, const py::dict &keywords) {
             return describeBinding(self.shared->dispatcher, self.read(positional, keywords));
           })
      .def("_run",
           [](PythonOp &self, const py::tuple &positional, const py::dict &keywords) {
             Arguments arguments = self.read(positional, keywords);
             return run(self.shared->dispatcher, arguments, self.options());
           })
      .def_property_readonly("_name", [](PythonOp &self) { return self.op().name(); })
      .def_property_readonly("_parameters", describeParameters)
      .def_property_readonly("_results", [](PythonOp &self) { return self.op().resultNames(); })
      .def("_example", describeExample)
      .def("_gradient", gradientOf)
      .def("_workload",
           [](PythonOp &self, const py::tuple &positional, const py::dict &keywords) {
             Arguments arguments = self.read(positional, keywords);
             return describeWorkload(self.shared->dispatcher, arguments, self.options());
           })
      .def("_compile",
           [](PythonOp &self, const py::tuple &positional, const py::dict &keywords) {
             Arguments arguments = self.read(positional, keywords);
             return std::const_pointer_cast<Plan>(
                 compile(self.shared->dispatcher, arguments, self.options()));
           })
      .def("_reference", [](PythonOp &self, const py::tuple &positional, const py::dict &keywords) {
        return reference(self.shared->dispatcher, self.read(positional, keywords));
      });

  // A subclass's `__call__` is then only for tracers that read Python. A real call skips it.
  module.def("skip_python_call", [](const py::type &subclass) {
    reinterpret_cast<PyTypeObject *>(subclass.ptr())->tp_call = callOp;
  });

  module.def("parse", [](const std::string &text, const std::string &path,
                         const std::vector<std::string> &importFolders) {
    std::vector<PythonOp> ops;
    for (Op &op : parseProgram(text, path, importFolders))
      ops.emplace_back(std::make_shared<SharedOp>(std::move(op)), intern(Options{}));
    return ops;
  });
  module.def("syntax_tree",
             [](const std::string &text) { return syntaxTreeOf(parseOpText(text)); });
  module.def("parse_op_text", [](const std::string &text) {
    return PythonOp(std::make_shared<SharedOp>(parseOpText(text)), intern(Options{}));
  });
}

} // namespace kgen::python
