// Lets a repeated call of a library function skip that function's Python code.
#pragma once

#include "Arrays.h"

namespace kgen::python {

/// Defines the base of kgen._library.shortcut.Shortcut.
void defineShortcut(py::module_ &module);

} // namespace kgen::python
