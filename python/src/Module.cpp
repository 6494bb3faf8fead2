// Defines kgen._core. Its types are in kgen/_core.pyi.
#include "Calls.h"
#include "DeviceArray.h"
#include "Op.h"
#include "Options.h"
#include "Recording.h"
#include "Shortcut.h"
#include "Tracing.h"
#include "Tuning.h"
#include "Xla.h"

#include "kgen/Runtime/Environment.h"
#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

#include <pybind11/stl.h>

namespace kgen::python {
namespace {

using namespace py::literals;

PyObject *compileErrorType = nullptr, *toolchainErrorType = nullptr;

/// Messages quote the user's text and paths, which need not be UTF-8.
py::object makeError(PyObject *type, const std::exception &error) {
  return py::handle(type)(py::bytes(error.what()).attr("decode")("utf-8", "replace"));
}

void translate(std::exception_ptr thrown) {
  py::object error;
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const CompileError &cause) {
    error = makeError(compileErrorType, cause);
    error.attr("line") = cause.line;
    error.attr("column") = cause.column;
  } catch (const ToolchainError &cause) {
    error = makeError(toolchainErrorType, cause);
  } catch (const TypeError &cause) {
    error = makeError(PyExc_TypeError, cause);
  } catch (const ValueError &cause) {
    error = makeError(PyExc_ValueError, cause);
  }
  py::set_error(py::type::handle_of(error), error);
}

void defineErrors(py::module_ &module) {
  compileErrorType = PyErr_NewExceptionWithDoc(
      "kgen.CompileError", "A mistake in a program, at .line and .column.", nullptr, nullptr);
  toolchainErrorType = PyErr_NewExceptionWithDoc(
      "kgen.ToolchainError", "A compiler, driver or device is missing or has failed.",
      PyExc_RuntimeError, nullptr);
  module.attr("CompileError") = py::handle(compileErrorType);
  module.attr("ToolchainError") = py::handle(toolchainErrorType);
  py::register_local_exception_translator(translate);
}

void definePlan(py::module_ &module) {
  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel", "One compiled kernel.")
      .def_readonly("key", &Kernel::key)
      .def_readonly("source", &Kernel::source)
      .def_property_readonly("binary", [](const Kernel &self) { return py::bytes(self.binary); })
      .def_readonly("registers", &Kernel::registers)
      .def_readonly("shared_bytes", &Kernel::sharedBytes)
      .def_readonly("spill_bytes", &Kernel::spillBytes)
      .def_readonly("_scratch_bytes", &Kernel::scratchBytes)
      .def_readonly("_log", &Kernel::log)
      .def("__repr__", [](const Kernel &self) { return "<kgen kernel " + self.key + ">"; });

  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan", "An op compiled for one signature.")
      .def_property_readonly("config", &Plan::config)
      .def_property_readonly("ir", &Plan::ir)
      .def_property_readonly("workspace_bytes", &Plan::workspaceBytes)
      .def(
          "explain",
          [](const Plan &self) {
            return py::bytes(self.explain()).attr("decode")("utf-8", "replace");
          },
          "What each kernel does, why it is cut from the next, and what would make it faster.")
      .def_property_readonly("kernels",
                             [](const Plan &self) {
                               py::list kernels;
                               for (const auto &kernel : self.kernels())
                                 kernels.append(std::const_pointer_cast<Kernel>(kernel));
                               return kernels;
                             })
      .def("__repr__", [](const Plan &self) { return "<kgen plan " + self.config() + ">"; });
}

void defineEnvironment(py::module_ &module) {
  py::class_<CacheStats>(module, "CacheStats", "Counts of kernels, in this process.")
      .def_readonly("compiles", &CacheStats::compiles)
      .def_readonly("disk_hits", &CacheStats::diskHits)
      .def_readonly("memory_hits", &CacheStats::memoryHits)
      .def("__repr__", [](const CacheStats &self) {
        return py::str("CacheStats(compiles={}, disk_hits={}, memory_hits={})")
            .format(self.compiles, self.diskHits, self.memoryHits);
      });
  py::class_<Device, std::unique_ptr<Device, py::nodelete>>(module, "Device")
      .def_property_readonly("model", &Device::model)
      .def_property_readonly("target", [](const Device &self) { return self.target().name; })
      .def_property_readonly("multiprocessors",
                             [](const Device &self) { return self.target().multiprocessors; })
      .def_property_readonly("cache_bytes", [](const Device &self) {
        return self.target().l2Bytes + self.target().l3Bytes;
      });
  module.def("gpu", findGpu, "index"_a = 0, py::return_value_policy::reference);
  module.def("cache_stats", cacheStats);
  module.def("library_folders", libraryFolders);
  module.def("set_library_folders", setLibraryFolders);
  module.def("reset", resetRuntime);
  module.attr("version") = KGEN_VERSION;
}

} // namespace

PYBIND11_MODULE(_core, module) {
  // This runs when Python has ended, and before the static destructors of MLIR and the compilers.
  Py_AtExit(stopOtherThreads);
  captureWarnings(module);
  defineErrors(module);
  defineOptions(module);
  definePlan(module);
  defineOp(module);
  defineEnvironment(module);
  defineTuning(module);
  defineShortcut(module);
  module.def("describe_array", describeArray);
  module.def("xla_handlers", xlaHandlers);
  DeviceArray::define(module);
  Recording::define(module);
}

} // namespace kgen::python
