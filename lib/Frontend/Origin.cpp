#include "kgen/Frontend/Origin.h"

#include "Ast.h"

namespace kgen {

Origin originOf(const Op &op) {
  const ast::Op &own = op.definition(), &forward = own.forward ? *own.forward : own;
  Origin origin{.name = forward.name.text};
  for (const ast::File &file : op.module().files)
    origin.files.emplace_back(file.path, file.text);
  if (!own.forward)
    return origin;
  for (const std::string &result : own.resultNames)
    origin.wrt.push_back(result.substr(0, result.size() - ast::gradientName("").size()));
  for (size_t i = forward.inputs.size() + forward.results.size(); i < own.inputs.size(); ++i)
    origin.saved.push_back(own.inputs[i].name.text);
  return origin;
}

} // namespace kgen
