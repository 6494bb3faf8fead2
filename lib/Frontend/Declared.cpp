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

} // namespace

const std::string &warningAbout(const Op &op) { return op.definition().warning; }

std::vector<std::string> declaredTypes(const Op &op) {
  std::vector<std::string> types;
  for (const ast::Declaration *declared : slotsOf(op))
    types.push_back(declared->kind == Parameter::Kind::Tensor ? declared->type.text : "");
  return types;
}

} // namespace kgen
