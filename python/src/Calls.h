// The three things that Python does with an op and its arguments.
#pragma once

#include "Arguments.h"

namespace kgen::python {

/// Returns None, the result, or a tuple of them.
py::object run(Dispatcher &dispatcher, Arguments &arguments, const Options *options);

std::shared_ptr<const Plan> compile(const Dispatcher &dispatcher, const Arguments &arguments,
                                    const Options *options);

/// Returns a list of the results, and a dictionary of the inout tensors' final contents.
py::tuple reference(const Dispatcher &dispatcher, const Arguments &arguments);

/// From now on, the runtime's warnings become RuntimeWarnings of the calls above.
void captureWarnings(py::module_ &module);

} // namespace kgen::python
