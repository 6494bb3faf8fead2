// Other axes over an argument's memory. They serve every kind of array, and cost no Python object.
#pragma once

#include "Arrays.h"

namespace kgen::python {

/// How an op sees one of its arrays. The default is the array as it is.
struct View {
  /// A step along this axis is `step` steps along the array's axis `source`.
  struct Axis {
    int64_t extent;
    size_t source;
    int64_t step;
  };
  std::vector<Axis> axes;
  /// The array has no batch axis, and the op sees a batch of one.
  bool addsBatch = false;

  /// Throws ValueError, with a message that is to follow the array's name, unless it is inside.
  void apply(Array &array) const;
};

/// Indexed by slot.
using Views = std::vector<View>;

/// Each entry is None, "batch", or a tuple of (extent, source, step).
Views toViews(const py::list &entries);

/// The array that the op would see as `spec` after adding a batch axis.
TensorSpec withoutBatch(TensorSpec spec);

} // namespace kgen::python
