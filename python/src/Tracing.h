// Calls that a framework must see, to differentiate or trace them, and what it needs to know.
#pragma once

#include "Arguments.h"

namespace kgen::python {

/// The framework whose adapter must make this call, or null if it can simply run.
const Framework *interceptorOf(const SharedOp &shared, const Arguments &arguments);

/// For each slot, None or its shape, strides and type as the op sees them.
py::list describeBinding(const Dispatcher &dispatcher, const Arguments &arguments);

/// The shape and element type of any array.
py::tuple describeArray(py::handle object);

} // namespace kgen::python
