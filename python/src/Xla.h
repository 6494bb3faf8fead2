// Runs ops inside programs that XLA has compiled, with no Python.
#pragma once

#include "Arguments.h"

namespace kgen::python {

/// Lets the handlers use this op's plans, where they would otherwise parse its text again.
void offerToXla(const std::shared_ptr<SharedOp> &shared);

/// The handlers, by the names that JAX has for their platforms.
py::dict xlaHandlers();

} // namespace kgen::python
