// What kgen._tune and the cache commands need of the runtime.
#pragma once

#include "Arguments.h"

namespace kgen::python {

/// Returns a Workload for a call, its GPU's index or None, and the contents of its 32- and 64-bit
/// integer inputs by slot. It writes no argument.
py::tuple describeWorkload(const Dispatcher &dispatcher, const Arguments &arguments,
                           const Options *options);

void defineTuning(py::module_ &module);

} // namespace kgen::python
