#include "Options.h"

#include <pybind11/stl.h>

namespace kgen::python {
namespace {

using namespace py::literals;

/// The context variable that `kgen.options` sets to an OptionsHandle.
PyObject *blockOptions = nullptr;

} // namespace

const Options *optionsOfBlocks() {
  PyObject *value = nullptr;
  if (PyContextVar_Get(blockOptions, nullptr, &value) != 0)
    throw py::error_already_set();
  return value ? py::reinterpret_steal<py::object>(value).cast<OptionsHandle &>().options : nullptr;
}

py::dict describeOptions(const Options &options) {
  py::dict given;
  auto add = [&](const char *name, const auto &value) {
    if (value)
      given[name] = *value;
  };
  add("target", options.target);
  add("config", options.config);
  add("tf32", options.tf32);
  add("batch_invariant", options.batchInvariant);
  add("fp8_fast_accumulate", options.fp8FastAccumulate);
  add("sm_margin", options.smMargin);
  return given;
}

void defineOptions(py::module_ &module) {
  using Flag = std::optional<bool>;
  using Text = std::optional<std::string>;
  py::class_<OptionsHandle>(module, "Options")
      .def(py::init([](Text target, Text config, Flag tf32, Flag batchInvariant, Flag fastSums,
                       std::optional<int> margin) {
             return OptionsHandle{intern(Options{std::move(target), std::move(config), tf32,
                                                 batchInvariant, fastSums, margin})};
           }),
           "target"_a = py::none(), "config"_a = py::none(), "tf32"_a = py::none(),
           "batch_invariant"_a = py::none(), "fp8_fast_accumulate"_a = py::none(),
           "sm_margin"_a = py::none())
      .def("over", [](OptionsHandle self, OptionsHandle outer) {
        return OptionsHandle{intern(self.options->over(*outer.options))};
      });
  blockOptions = PyContextVar_New("kgen.options", nullptr);
  module.attr("block_options") = py::handle(blockOptions);
}

} // namespace kgen::python
