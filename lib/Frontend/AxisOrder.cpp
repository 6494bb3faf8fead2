#include "AxisOrder.h"

#include "Sizes.h"

#include <algorithm>

namespace kgen {

std::vector<size_t> axisOrder(const TensorSpec &spec) {
  const auto &[type, shape, strides, alignment] = spec;
  bool empty = std::ranges::count(shape, 0) > 0;
  auto tells = [&](size_t axis) { return !empty && shape[axis] > 1 && strides[axis] != 0; };
  std::vector<size_t> order;
  for (size_t axis = shape.size(); axis-- > 0;)
    if (tells(axis))
      order.push_back(axis);
  std::ranges::sort(order, {}, [&](size_t axis) {
    return std::pair(std::abs(strides[axis]), shape.size() - axis);
  });

  for (size_t axis = shape.size(); axis-- > 0;) {
    if (tells(axis))
      continue;
    // Frameworks leave a dense stride on an axis of extent 1, which shows where it was.
    auto place = std::ranges::find_if(order, [&](size_t inner) {
      return tells(inner) && strides[inner] * shape[inner] == strides[axis];
    });
    if (axis == 0)
      place = order.end();
    else if (place != order.end())
      place = std::find_if(place + 1, order.end(), tells);
    else
      place = std::find_if(order.rbegin(), order.rend(), [&](size_t other) {
                return other > axis;
              }).base();
    order.insert(place, axis);
  }
  return order;
}

TensorSpec denseSpec(DType type, std::vector<int64_t> shape, std::vector<size_t> order) {
  if (order.empty())
    for (size_t axis = shape.size(); axis-- > 0;)
      order.push_back(axis);
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (size_t axis : order) {
    strides[axis] = stride;
    stride = checkedProduct(stride, std::max<int64_t>(shape[axis], 1));
  }
  return {type, std::move(shape), std::move(strides)};
}

} // namespace kgen
