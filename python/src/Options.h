// Options as Python holds them, and those of the enclosing `kgen.options` blocks.
#pragma once

#include "Arrays.h"

namespace kgen::python {

/// They are interned.
struct OptionsHandle {
  const Options *options;
};

/// Null outside every block.
const Options *optionsOfBlocks();

/// Those that are set, by their names in Python.
py::dict describeOptions(const Options &options);

void defineOptions(py::module_ &module);

} // namespace kgen::python
