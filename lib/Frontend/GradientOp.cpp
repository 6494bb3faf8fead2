// The signature of an op's gradient.
#include "Ast.h"

#include "kgen/Support/Error.h"

#include <algorithm>

namespace kgen {
namespace {

using ast::Declaration, ast::quote;

/// The gradient's definition, which points into its program.
struct Derived {
  std::shared_ptr<const ast::Module> program;
  ast::Op op;
};

/// The declarations that `names` list, each once.
std::vector<Declaration> choose(const ast::Op &op, const std::string &keyword,
                                const std::vector<std::string> &names,
                                const std::vector<Declaration> &among, const std::string &kind) {
  std::vector<Declaration> chosen;
  for (const std::string &name : names) {
    auto found = std::ranges::find_if(among, [&](auto &each) { return each.name.text == name; });
    if (found == among.end())
      throw ValueError(quote(keyword) + " names " + quote(name) + ", which is not a " + kind +
                       " of " + quote(op.name.text));
    if (std::ranges::count(names, name) > 1)
      throw ValueError(quote(keyword) + " names " + quote(name) + " twice");
    chosen.push_back(*found);
  }
  return chosen;
}

} // namespace

Op Op::gradient(const std::vector<std::string> &wrt, const std::vector<std::string> &saved) const {
  const std::string refusal = quote(name()) + " cannot be differentiated: ";
  if (node->forward)
    throw ValueError(refusal + "it is a gradient already");
  for (const Declaration &input : node->inputs)
    if (input.inout)
      throw ValueError(refusal + quote(input.name.text) + " is inout");
  if (wrt.empty())
    throw ValueError(refusal + "there is no float tensor to take the gradient of");

  auto derived = std::make_shared<Derived>();
  derived->program = owner;
  ast::Op &op = derived->op;
  op.forward = node;
  op.name = {name() + ".vjp", node->name.loc};
  op.inputs = node->inputs;
  op.parameters = node->parameters;
  op.dynamic = node->dynamic;
  op.dynamicSizes = node->dynamicSizes;
  op.sizes = node->sizes;
  op.definedSizes = node->definedSizes;
  op.types = node->types;
  op.integerTypes = node->integerTypes;

  for (Declaration result : node->results) {
    result.name.text = ast::gradientName(result.name.text);
    result.fallback.emplace();
    op.parameters.push_back({.name = result.name.text, .optional = true});
    op.inputs.push_back(std::move(result));
  }
  for (Declaration &result : choose(*node, "saved", saved, node->results, "result")) {
    op.parameters.push_back({.name = result.name.text});
    op.inputs.push_back(std::move(result));
  }
  for (Declaration &input : choose(*node, "wrt", wrt, node->inputs, "parameter")) {
    if (input.kind != Parameter::Kind::Tensor)
      throw TypeError(quote(input.name.text) + " is a " +
                      (input.kind == Parameter::Kind::Scalar ? "scalar" : "function") +
                      ", and only tensors have gradients");
    input.name.text = ast::gradientName(input.name.text);
    input.fallback.reset();
    op.resultNames.push_back(input.name.text);
    op.results.push_back(std::move(input));
  }
  return {std::shared_ptr<const ast::Module>(derived, owner.get()), &op};
}

} // namespace kgen
