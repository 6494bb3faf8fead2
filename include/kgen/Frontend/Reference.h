// What an op means: its unoptimised IR, interpreted in float64.
#pragma once

#include "kgen/Frontend/Program.h"

namespace kgen {

/// Nothing (an omitted tensor or scalar, or a function), the address of a tensor's first element in
/// host memory, typed and strided as its spec says, or a scalar's value.
using HostArgument = std::variant<std::monostate, const void *, double, int64_t>;

/// A dense row-major array: int64 for the integer types, float64 for the others.
struct ReferenceArray {
  std::vector<int64_t> shape;
  std::variant<std::vector<double>, std::vector<int64_t>> values;
};

struct ReferenceResults {
  /// One per result.
  std::vector<ReferenceArray> results;
  /// The final contents of each `inout` tensor, by the position of its parameter.
  std::map<size_t, ReferenceArray> inouts;
};

/// Takes one argument per parameter, and never writes to the caller's memory. Floats are rounded
/// only at casts and at the results of calls. Throws as `instantiate` does.
ReferenceResults evaluateReference(const Op &op, const Binding &binding,
                                   const std::vector<HostArgument> &arguments);

} // namespace kgen
