// Expands a call of an op in place.
#include "Instantiator.h"

#include "kgen/Support/Error.h"

using namespace mlir;

namespace kgen {
namespace {

using ast::quote;
using Argument = ast::CallStatement::Argument;

TensorView viewOf(const Frame &frame, const ast::Expr &name) {
  return frame.tensors.at(name.name).segment(name.segment);
}

/// The coverage of the segments that `name` stands for; none for an input or a call's result.
MutableArrayRef<ast::Coverage> coverageOf(Frame &frame, const ast::Expr &name) {
  auto found = frame.coverage.find(name.name);
  if (found == frame.coverage.end())
    return {};
  MutableArrayRef<ast::Coverage> segments = found->second;
  return name.segment < 0 ? segments : segments.slice(name.segment, 1);
}

/// A callee's result as the caller subscripts it.
TensorView regroup(TensorView view, const std::vector<bool> &starAxes) {
  std::vector<TensorView::Dim> dims;
  for (const TensorView::Dim &dim : view.dims) {
    if (!dim.star) {
      dims.push_back(dim);
      continue;
    }
    auto next = dim.spans.begin();
    for (bool star : starAxes) {
      auto width = star ? std::ssize(dim.spans) - std::ssize(starAxes) + 1 : 1;
      dims.push_back({{next, next + width}, star});
      next += width;
    }
  }
  view.dims = std::move(dims);
  view.rounds = false;
  return view;
}

} // namespace

std::vector<Span> Instantiator::pair(const TensorView &given, const ast::Declaration &declared,
                                     ast::Pairing pairing) {
  if (pairing == ast::Pairing::Direct)
    return given.spans();
  std::vector<std::vector<Span>> groups;
  for (const TensorView::Dim &dim : given.dims) {
    if (dim.star || dim.spans[0].segments.size() > 1) {
      groups.push_back(dim.spans);
      continue;
    }
    for (const std::vector<Axis> &group : subscriptsOf({.dims = {dim}}))
      groups.push_back({Span{{{group[0].extent}}, group[0].stride}});
  }

  std::vector<Span> spans;
  if (pairing == ast::Pairing::Split) {
    for (const std::vector<Span> &group : groups)
      llvm::append_range(spans, group);
    return spans;
  }
  auto next = groups.begin();
  for (const ast::Dim &dim : declared.shape) {
    llvm::append_range(spans, *next++);
    for (size_t i = 1; dim.segments.size() == 1 && i < dim.segments[0].size(); ++i) {
      Span &outer = spans.back();
      const Span &inner = (*next++)[0];
      Size extent = table.combine("sum", inner.lengths());
      if (outer.segments.size() > 1 || (product(outer.segments[0]).value > 1 &&
                                        outer.stride.value != (inner.stride * extent).value))
        throw ValueError("the strides of the tensor given for " + quote(declared.name.text) +
                         " do not let its axes merge into " + ast::spell(dim));
      outer.segments[0].push_back(extent);
      outer.stride = inner.stride;
    }
  }
  return spans;
}

TensorView Instantiator::reinterpret(const Frame &callee, const ast::Declaration &declared,
                                     const TensorView &given, ast::Pairing pairing) {
  TensorView view = given;
  view.dims = callee.shapeOf(declared).dims;
  std::vector<Span> spans = pair(given, declared, pairing);
  auto next = spans.begin();
  for (TensorView::Dim &dim : view.dims)
    for (Span &span : dim.spans)
      span.stride = next++->stride;
  for (TensorView &twin : view.twins)
    twin = reinterpret(callee, declared, twin, pairing);
  return view;
}

void Instantiator::bindSignature(Frame &callee, Frame &frame, const ast::CallStatement &call) {
  const ast::Op &op = callee.op;
  SizeSolver solver(op, table, op.name.text + ".");
  for (const Argument &size : call.sizes)
    solver.addKeyword(size.keyword.text,
                      size.value.name.empty()
                          ? std::vector<Size>{size.value.integer}
                          : frame.requireSize({size.value.name, size.value.loc}));
  for (const Argument &type : call.types)
    callee.types[type.keyword.text] = frame.requireType({type.value.name, type.value.loc});

  // Returns the type that the tensor should have.
  auto add = [&](const ast::Declaration &declared, const Argument &argument) {
    TensorView given = viewOf(frame, argument.value);
    if (!given.shapeIsOpen)
      solver.addTensor(declared, pair(given, declared, argument.pairing));
    if (op.types.contains(declared.type.text) && !given.typeIsOpen)
      callee.types.emplace(declared.type.text, given.type);
    return callee.findType(declared.type.text).value_or(given.type);
  };
  // Omitted tensors go last: they fit any type, and bind only those that are still open.
  for (bool omitted : {false, true})
    for (auto [declared, argument] : llvm::zip(op.inputs, call.arguments)) {
      if (!argument || declared.kind != Parameter::Kind::Tensor)
        continue;
      const TensorView &given = frame.tensors.at(argument->value.name);
      if ((given.constant != nullptr) != omitted)
        continue;
      if (DType wanted = add(declared, *argument); wanted != given.type && !omitted)
        ast::fail(argument->value.loc, quote(declared.name.text) + " of " + quote(op.name.text) +
                                           " must be " + std::string(nameOf(wanted)) + ", but " +
                                           quote(argument->value.name) + " is " +
                                           std::string(nameOf(given.type)));
    }
  for (auto [declared, target] : llvm::zip(op.results, call.targets))
    if (frame.tensors.contains(target.value.name))
      add(declared, target);
  callee.sizes = solver.solve();

  for (const ast::Declaration &result : op.results) {
    if (auto open = firstOpenSize(result.shape, callee.sizes))
      throw ValueError(leftOpen("size", *open));
    if (!callee.findType(result.type.text))
      throw ValueError(leftOpen("type", result.type.text));
  }
}

void Instantiator::passArgument(Frame &callee, Frame &frame, const ast::Declaration &parameter,
                                const std::optional<Argument> &argument) {
  const std::string &name = parameter.name.text;
  const ast::Expr &value = argument ? argument->value : *parameter.fallback;
  switch (parameter.kind) {
  case Parameter::Kind::Scalar:
    callee.scalars[name] = {callee.requireType(parameter.type), {}, &value, &frame};
    return;
  case Parameter::Kind::Function:
    if (!argument)
      callee.functions[name] = parameter.name.loc.file->findFunction(value.name);
    else
      callee.functions[name] = value.function ? value.function : frame.functions.at(value.name);
    return;
  case Parameter::Kind::Tensor:
    if (!argument) {
      callee.tensors[name] = callee.omitted(parameter, &value);
      return;
    }
    for (const ast::Coverage &segment : coverageOf(frame, value))
      segment.read({}, value.loc);
    TensorView given = viewOf(frame, value);
    callee.tensors[name] = given.constant
                               ? callee.omitted(parameter, given.constant)
                               : reinterpret(callee, parameter, given, argument->pairing);
  }
}

void Instantiator::emit(Frame &frame, const ast::CallStatement &call) {
  spend(call.callee.loc);
  Frame callee{.op = *call.op, .caller = &frame};
  try {
    bindSignature(callee, frame, call);
  } catch (const ValueError &error) {
    ast::fail(call.callee.loc, "in this call of " + quote(call.callee.text) + ", " + error.what());
  }
  for (auto [parameter, argument] : llvm::zip(callee.op.inputs, call.arguments))
    passArgument(callee, frame, parameter, argument);

  // A result goes straight to its target, unless the types differ or the callee also reads that.
  std::vector<std::tuple<TensorView, TensorView, ast::Loc>> copies;
  for (auto [declared, target] : llvm::zip(callee.op.results, call.targets)) {
    const ast::Expr &name = target.value;
    TensorView result = callee.shapeOf(declared);
    if (!frame.tensors.contains(name.name)) {
      allocate(result, {name.name, name.loc});
      frame.tensors[name.name] = regroup(result, target.starAxes);
    } else {
      TensorView home = reinterpret(callee, declared, viewOf(frame, name), target.pairing);
      const ast::Declaration *input = frame.op.findInput(name.name);
      auto sharesMemory = [&](const auto &entry) { return entry.second.root == home.root; };
      if (home.type == result.type && !(input && llvm::any_of(callee.tensors, sharesMemory))) {
        result = home;
      } else {
        allocate(result, declared.name);
        copies.emplace_back(result, home, name.loc);
      }
      for (ast::Coverage &segment : coverageOf(frame, name))
        segment.write({}, name.loc);
    }
    result.rounds = true;
    callee.tensors[declared.name.text] = result;
  }
  emitBody(callee);
  for (const auto &[from, to, loc] : copies)
    copy(frame, from, to, loc);
}

void Instantiator::copy(const Frame &frame, const TensorView &from, const TensorView &to,
                        ast::Loc loc) {
  for (int segment = 0; std::cmp_less(segment, from.segmentCount()); ++segment) {
    TensorView source = from.segment(segment), target = to.segment(segment);
    beginNest(frame, loc);
    SmallVector<Value> subscripts = newAxes(source, loc);
    Value element = kg::LoadOp::create(builder, locate(loc), valueOf(source, loc), subscripts);
    store(scalar.asStored(element, source.type), target, subscripts, loc);
    endNest(target);
  }
}

} // namespace kgen
