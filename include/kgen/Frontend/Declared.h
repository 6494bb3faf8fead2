// What an op's signature declares, for frameworks that trace calls without running them.
#pragma once

#include "kgen/Frontend/Program.h"

namespace kgen {

/// For each parameter and then each result, its type or type variable. Empty unless it is a tensor.
std::vector<std::string> declaredTypes(const Op &op);

/// For each parameter and then each result, a name for each axis whose extent is free: a dynamic
/// size that no other extent is computed from. Axes of one name are equal; other axes have "".
std::vector<std::vector<std::string>> freeAxes(const Op &op, const Binding &binding);

} // namespace kgen
