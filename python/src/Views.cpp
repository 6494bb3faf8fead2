#include "Views.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/STLExtras.h"

#include <pybind11/stl.h>

namespace kgen::python {

void View::apply(Array &array) const {
  if (addsBatch) {
    int64_t stride = array.shape.empty() ? 1 : array.shape.front() * array.strides.front();
    array.shape.insert(array.shape.begin(), 1);
    array.strides.insert(array.strides.begin(), stride);
  }
  if (axes.empty())
    return;
  // A rank-0 array is its one element, along an axis of its own.
  if (array.shape.empty())
    array.shape = array.strides = {1};
  llvm::SmallVector<int64_t, 6> shape, strides, last(array.shape.size());
  for (auto [extent, source, step] : axes) {
    if (source >= last.size())
      throw ValueError("has too few axes");
    last[source] += (extent - 1) * step;
    shape.push_back(extent);
    strides.push_back(array.strides[source] * step);
  }
  if (!llvm::is_contained(shape, 0))
    for (auto [index, extent] : llvm::zip(last, array.shape))
      if (index >= extent)
        throw ValueError("is smaller than its shape says");
  array.shape = std::move(shape);
  array.strides = std::move(strides);
}

Views toViews(const py::list &entries) {
  Views views;
  for (py::handle entry : entries) {
    View &view = views.emplace_back();
    view.addsBatch = py::isinstance<py::str>(entry);
    if (py::isinstance<py::tuple>(entry))
      for (auto [extent, source, step] :
           entry.cast<std::vector<std::tuple<int64_t, size_t, int64_t>>>())
        view.axes.push_back({extent, source, step});
  }
  return views;
}

TensorSpec withoutBatch(TensorSpec spec) {
  spec.shape.erase(spec.shape.begin());
  spec.strides.erase(spec.strides.begin());
  return spec;
}

} // namespace kgen::python
