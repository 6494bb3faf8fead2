#include "kgen/Frontend/Declared.h"

#include "Ast.h"

namespace kgen {
namespace {

std::vector<const ast::Declaration *> slotsOf(const Op &op) {
  std::vector<const ast::Declaration *> slots;
  for (const auto *list : {&op.definition().inputs, &op.definition().results})
    for (const ast::Declaration &declared : *list)
      slots.push_back(&declared);
  return slots;
}

std::set<std::string> freeSizes(const Op &op) {
  std::set<std::string> sizes(op.dynamicSizes().begin(), op.dynamicSizes().end());
  for (const ast::Declaration *declared : slotsOf(op))
    for (const ast::Dim &dim : declared->shape)
      for (const auto &segment : dim.segments)
        if (dim.segments.size() > 1 || segment.size() > 1)
          for (const ast::Factor &factor : segment)
            sizes.erase(factor.name);
  return sizes;
}

} // namespace

std::vector<std::string> declaredTypes(const Op &op) {
  std::vector<std::string> types;
  for (const ast::Declaration *declared : slotsOf(op))
    types.push_back(declared->kind == Parameter::Kind::Tensor ? declared->type.text : "");
  return types;
}

std::vector<std::vector<std::string>> freeAxes(const Op &op, const Binding &binding) {
  std::set<std::string> free = freeSizes(op);
  std::vector<std::vector<std::string>> slots;
  for (const ast::Declaration *declared : slotsOf(op)) {
    std::vector<std::string> &axes = slots.emplace_back();
    for (const ast::Dim &dim : declared->shape) {
      const std::string &size = dim.first().name;
      auto bound = binding.sizes.find(size);
      size_t count = !dim.star ? 1 : bound == binding.sizes.end() ? 0 : bound->second.size();
      for (size_t axis = 0; axis < count; ++axis)
        axes.push_back(free.contains(size) ? size + "." + std::to_string(axis) : "");
    }
  }
  return slots;
}

} // namespace kgen
