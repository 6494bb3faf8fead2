// The order in which a tensor's axes lie in memory.
#pragma once

#include "kgen/Frontend/Program.h"

namespace kgen {

/// The axes, innermost first. One whose stride says nothing, because its extent is 1 or it is
/// broadcast, goes where it most likely would with a larger extent. An empty tensor is row-major.
std::vector<size_t> axisOrder(const TensorSpec &spec);

/// Row-major if `order` is empty.
TensorSpec denseSpec(DType type, std::vector<int64_t> shape, std::vector<size_t> order = {});

} // namespace kgen
