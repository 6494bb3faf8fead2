// Checks the arguments of a call against an op's signature.
#include "AxisOrder.h"
#include "Sizes.h"

#include "kgen/Support/Error.h"

#include <algorithm>

namespace kgen {
namespace {

using ast::count, ast::Declaration, ast::quote;

std::string nameOfType(DType type) { return std::string(nameOf(type)); }

void checkSpec(const std::string &name, const TensorSpec &spec, bool written) {
  size_t rank = spec.shape.size();
  if (rank != spec.strides.size())
    throw ValueError(quote(name) + " has " + count(rank, "axis", "axes") + " but " +
                     count(spec.strides.size(), "stride"));
  if (rank > ast::MaxRank)
    throw ValueError(quote(name) + " has " + count(rank, "axis", "axes") + "; the limit is " +
                     std::to_string(ast::MaxRank));
  if (spec.alignment < bytesOf(spec.type) || 16 % spec.alignment != 0)
    throw ValueError(quote(name) + " is aligned to " + count(spec.alignment, "byte") +
                     ", but needs a power of two from " + std::to_string(bytesOf(spec.type)) +
                     " to 16");
  bool empty = std::ranges::count(spec.shape, 0) > 0;
  for (size_t axis = 0; axis < rank; ++axis)
    if (spec.shape[axis] < 0)
      throw ValueError("axis " + std::to_string(axis) + " of " + quote(name) + " is negative (" +
                       std::to_string(spec.shape[axis]) + ")");
  try {
    int64_t bytes = bytesOf(spec.type), reach = 0;
    for (size_t axis = 0; axis < rank; ++axis) {
      bytes = checkedProduct(bytes, std::max<int64_t>(spec.shape[axis], 1));
      if (spec.shape[axis] > 1)
        reach = checkedSum(reach, std::abs(checkedProduct(spec.shape[axis], spec.strides[axis])));
    }
    checkedProduct(reach, bytesOf(spec.type));
  } catch (const ValueError &) {
    throw ValueError(quote(name) + " is too large: it spans 2^62 bytes or more");
  }
  for (size_t axis = 0; written && !empty && axis < rank; ++axis) {
    if (spec.shape[axis] == 1)
      continue;
    bool overlaps = spec.strides[axis] == 0;
    for (size_t other = 0; other < axis; ++other)
      overlaps |=
          spec.shape[other] > 1 && std::abs(spec.strides[other]) == std::abs(spec.strides[axis]);
    if (overlaps)
      throw ValueError(quote(name) + " is written but overlaps itself: axis " +
                       std::to_string(axis) + " has extent " + std::to_string(spec.shape[axis]) +
                       " and stride " + std::to_string(spec.strides[axis]));
  }
}

std::vector<int64_t> shapeOf(const Declaration &declared, const SizeValues &sizes) {
  std::vector<int64_t> shape;
  for (const ast::Dim &dim : declared.shape)
    for (const Span &span : expand(dim, sizes)) {
      int64_t &extent = shape.emplace_back(0);
      for (const Size &length : span.lengths())
        extent = checkedSum(extent, length.value);
    }
  return shape;
}

void checkKeyword(const ast::Op &op, const std::string &size, int64_t value) {
  if (!op.sizes.contains(size))
    throw TypeError(quote(op.name.text) + " has no size " + quote(size));
  if (value < 0)
    throw ValueError("size " + size + " is negative (" + std::to_string(value) + ")");
}

class Binder {
public:
  Binder(const ast::Op &op, const Call &call) : op(op), call(call) {}

  Binding run() {
    if (call.arguments.size() != op.inputs.size())
      throw TypeError(quote(op.name.text) + " takes " + count(op.inputs.size(), "argument") +
                      ", not " + std::to_string(call.arguments.size()));
    if (!call.outputs.empty() && call.outputs.size() != op.results.size())
      throw TypeError(quote(op.name.text) + " has " + count(op.results.size(), "result") +
                      ", not " + std::to_string(call.outputs.size()));
    binding.arguments = call.arguments;
    bindKeywords();
    for (size_t i = 0; i < op.inputs.size(); ++i)
      bindArgument(op.inputs[i], call.arguments[i]);
    for (size_t i = 0; i < call.outputs.size(); ++i)
      if (const std::optional<TensorSpec> &given = call.outputs[i])
        bindTensor(op.results[i], *given, true);

    SizeValues sizes = solver.solve();
    for (const auto &[name, values] : sizes)
      std::ranges::transform(values, std::back_inserter(binding.sizes[name]), &Size::value);
    for (const Declaration &input : op.inputs) {
      DType type = input.kind == Parameter::Kind::Scalar ? typeOf(input) : DType::F32;
      binding.scalarTypes.push_back(type == DType::I64 ? type
                                    : isInteger(type)  ? DType::I32
                                                       : DType::F32);
    }
    if (op.forward) {
      bindGradients(sizes);
      return std::move(binding);
    }
    for (size_t i = 0; i < op.results.size(); ++i) {
      std::optional<TensorSpec> given = call.outputs.empty() ? std::nullopt : call.outputs[i];
      binding.results.push_back(given ? *given : newOutput(op.results[i], sizes));
    }
    return std::move(binding);
  }

private:
  void bindKeywords() {
    for (const auto &[size, value] : call.sizes) {
      checkKeyword(op, size, value);
      solver.addKeyword(size, {value});
    }
    for (const auto &[variable, type] : call.types) {
      if (!op.types.contains(variable))
        throw TypeError(quote(op.name.text) + " has no type variable " + quote(variable));
      binding.types[variable] = type;
      typeOrigins[variable] = "its keyword";
    }
  }

  void bindArgument(const Declaration &declared, const ArgumentSpec &argument) {
    const std::string name = quote(declared.name.text);
    if (std::holds_alternative<std::monostate>(argument)) {
      if (!declared.fallback)
        throw TypeError("missing argument " + name + " of " + quote(op.name.text));
      return;
    }
    // Parameter::Kind and ArgumentSpec list these in the same order.
    static const std::array<std::string, 3> kinds = {"a tensor", "a number", "a function's name"};
    auto wanted = static_cast<size_t>(declared.kind);
    if (argument.index() - 1 != wanted)
      throw TypeError(name + " must be " + kinds[wanted] + ", not " + kinds[argument.index() - 1]);
    if (const auto *spec = std::get_if<TensorSpec>(&argument))
      bindTensor(declared, *spec, declared.inout);
    const auto *passed = std::get_if<std::string>(&argument);
    if (!passed)
      return;
    ast::Function function = op.name.loc.file->findFunction(*passed);
    if (!function)
      throw ValueError(name + " is " + quote(*passed) +
                       ", which is neither a built-in function nor an fn of the program");
    if (declared.arity && function.arity() != *declared.arity)
      throw ValueError(name + " is called with " + count(*declared.arity, "argument") + ", but " +
                       quote(*passed) + " takes " + std::to_string(function.arity()));
  }

  void bindTensor(const Declaration &declared, const TensorSpec &spec, bool written) {
    const std::string &name = declared.name.text, &variable = declared.type.text;
    checkSpec(name, spec, written);
    if (op.types.contains(variable) && binding.types.emplace(variable, spec.type).second)
      typeOrigins[variable] = quote(name);
    if (DType wanted = typeOf(declared); wanted != spec.type)
      throw TypeError(quote(name) + " is " + nameOfType(spec.type) + ", but must be " +
                      nameOfType(wanted) +
                      (op.types.contains(variable)
                           ? ", which " + variable + " is from " + typeOrigins.at(variable)
                           : ""));
    if (op.integerTypes.contains(variable) && !isInteger(spec.type))
      throw TypeError(quote(name) + " is " + nameOfType(spec.type) +
                      ", but must hold integers, since " + variable + " is a type of subscripts");
    std::vector<Span> spans;
    spans.reserve(spec.shape.size());
    for (int64_t extent : spec.shape)
      spans.push_back({{{Size(extent)}}});
    solver.addTensor(declared, spans);
  }

  DType typeOf(const Declaration &declared) const {
    if (std::optional<DType> fixed = parseDType(declared.type.text))
      return *fixed;
    auto bound = binding.types.find(declared.type.text);
    if (bound == binding.types.end())
      throw TypeError(leftOpen("type", declared.type.text));
    return bound->second;
  }

  /// Whether `sizes` defines an axis of `result` from the axis of `input` at the same place.
  bool isResized(const ast::Shape &result, const ast::Shape &input) const {
    for (size_t axis = 0; result.size() == input.size() && axis < result.size(); ++axis)
      for (const ast::DefinedSize &size : op.definedSizes)
        if (size.name.text == result[axis].first().name &&
            std::ranges::count(size.sources, input[axis].first().name))
          return true;
    return false;
  }

  TensorSpec newOutput(const Declaration &declared, const SizeValues &sizes) const {
    if (auto open = firstOpenSize(declared.shape, sizes))
      throw ValueError(leftOpen("size", *open));
    std::vector<size_t> order;
    std::vector<int64_t> shape = shapeOf(declared, sizes);
    for (bool resized : {false, true})
      for (size_t i = 0; i < op.inputs.size() && order.empty(); ++i)
        if (const auto *spec = std::get_if<TensorSpec>(&call.arguments[i]);
            spec && spec->shape.size() == shape.size() &&
            (resized ? isResized(declared.shape, op.inputs[i].shape)
                     : op.inputs[i].shape == declared.shape))
          order = axisOrder(*spec);
    TensorSpec spec = denseSpec(typeOf(declared), shape, order);
    checkSpec(declared.name.text, spec, true);
    return spec;
  }

  /// The results of a gradient op are always new, and laid out as their own inputs.
  void bindGradients(const SizeValues &sizes) {
    const ast::Op &forward = *op.forward;
    if (std::ranges::any_of(call.outputs, [](const auto &given) { return given.has_value(); }))
      throw TypeError("a gradient takes no 'out'");
    for (const Declaration &result : forward.results)
      newOutput(result, sizes);
    for (size_t slot = forward.inputs.size(); slot < op.inputs.size(); ++slot) {
      const auto *spec = std::get_if<TensorSpec>(&call.arguments[slot]);
      const std::string name = quote(op.inputs[slot].name.text);
      if (spec && !op.inputs[slot].fallback && spec->type != DType::F32)
        throw TypeError(name + " is " + nameOfType(spec->type) +
                        ", but only f32 results can be saved");
      if (spec && isInteger(spec->type))
        throw TypeError(name + " must be None, since integers have no gradient");
    }
    for (const Declaration &result : op.results) {
      auto input = std::ranges::find(forward.inputs, result.name.text, [](const Declaration &each) {
        return ast::gradientName(each.name.text);
      });
      const auto *spec = std::get_if<TensorSpec>(&call.arguments[input - forward.inputs.begin()]);
      if (!spec)
        throw ValueError(quote(input->name.text) + " is omitted, so it has no gradient");
      if (isInteger(spec->type))
        throw TypeError(quote(input->name.text) + " is " + nameOfType(spec->type) +
                        ", and integers have no gradient");
      binding.results.push_back(denseSpec(spec->type, spec->shape, axisOrder(*spec)));
    }
  }

  const ast::Op &op;
  const Call &call;
  Binding binding;
  SymbolTable table;
  SizeSolver solver{op, table, ""};
  std::map<std::string, std::string> typeOrigins;
};

} // namespace

Binding Op::bind(const Call &call) const { return Binder(*node, call).run(); }

Call Op::exampleCall(const std::map<std::string, std::vector<int64_t>> &sizes,
                     const std::map<std::string, DType> &types) const {
  Call call{.types = types};
  SymbolTable table;
  SizeSolver solver(*node, table, "");
  for (const auto &[name, values] : sizes) {
    checkKeyword(*node, name, values.empty() ? 0 : std::ranges::min(values));
    if (!node->sizes.at(name) && values.size() != 1)
      throw ValueError("size " + name + " takes one number, not " + std::to_string(values.size()));
    if (values.size() == 1)
      call.sizes[name] = values[0];
    solver.addKeyword(name, {values.begin(), values.end()});
  }
  SizeValues known = solver.solve();
  for (const std::string &variable : node->types)
    call.types.emplace(variable, node->integerTypes.contains(variable) ? DType::I32 : DType::F16);

  auto specOf = [&](const Declaration &declared) {
    if (auto open = firstOpenSize(declared.shape, known))
      throw ValueError("size " + *open + " of " + quote(declared.name.text) + " is not given");
    std::optional<DType> fixed = parseDType(declared.type.text);
    return denseSpec(fixed ? *fixed : call.types.at(declared.type.text), shapeOf(declared, known));
  };
  for (const Declaration &input : node->inputs) {
    ArgumentSpec &argument = call.arguments.emplace_back();
    if (input.kind == Parameter::Kind::Scalar)
      argument = ScalarSpec{};
    else if (input.kind == Parameter::Kind::Tensor &&
             !(input.fallback && firstOpenSize(input.shape, known)))
      argument = specOf(input);
  }
  for (const Declaration &result : node->results)
    specOf(result);
  return call;
}

} // namespace kgen
