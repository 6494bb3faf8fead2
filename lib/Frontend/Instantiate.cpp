// Makes an op's function, its symbols and its tensors.
#include "kgen/Frontend/Instantiate.h"

#include "AxisOrder.h"
#include "Instantiator.h"

#include "kgen/Gradient/Gradient.h"

#include <numeric>

using namespace mlir;

namespace kgen {

TensorView TensorView::segment(int index) const {
  TensorView part = *this;
  for (TensorView &twin : part.twins)
    twin = twin.segment(index);
  for (Dim &dim : part.dims)
    for (Span &span : dim.spans) {
      if (index < 0 || span.segments.size() == 1)
        continue;
      for (int before = 0; before < index; ++before)
        part.offset.push_back(product(span.segments[before]) * span.stride);
      span.segments = {span.segments[index]};
    }
  return part;
}

size_t TensorView::segmentCount() const {
  size_t segments = 1;
  for (const Span &span : spans())
    segments = std::max(segments, span.segments.size());
  return segments;
}

std::vector<Span> TensorView::spans() const {
  std::vector<Span> all;
  for (const Dim &dim : dims)
    llvm::append_range(all, dim.spans);
  return all;
}

std::optional<DType> Frame::findType(const std::string &name) const {
  auto bound = types.find(name);
  return bound == types.end() ? parseDType(name) : bound->second;
}

DType Frame::requireType(const ast::Name &name) const {
  std::optional<DType> type = findType(name.text);
  if (!type)
    ast::fail(name.loc, leftOpen("type", name.text));
  return *type;
}

const std::vector<Size> &Frame::requireSize(const ast::Name &name) const {
  if (!sizes.contains(name.text))
    ast::fail(name.loc, leftOpen("size", name.text));
  return sizes.at(name.text);
}

TensorView Frame::shapeOf(const ast::Declaration &declared) const {
  TensorView view;
  view.type = findType(declared.type.text).value_or(DType::F32);
  for (const ast::Dim &dim : declared.shape)
    view.dims.push_back({expand(dim, sizes), dim.star});
  return view;
}

TensorView Frame::omitted(const ast::Declaration &declared, const ast::Expr *constant) const {
  bool open = firstOpenSize(declared.shape, sizes).has_value();
  TensorView view = open ? TensorView() : shapeOf(declared);
  std::optional<DType> type = findType(declared.type.text);
  view.type = type.value_or(DType::F32);
  view.constant = constant;
  view.typeIsOpen = !type;
  view.shapeIsOpen = open;
  return view;
}

Location Instantiator::locate(ast::Loc loc) {
  return FileLineColLoc::get(builder.getContext(), loc.file->path, loc.line, loc.column);
}

kg::SizeAttr Instantiator::attributeOf(const Size &size) {
  SmallVector<StringAttr> symbols;
  for (const std::string &name : size.symbols)
    symbols.push_back(builder.getStringAttr(name));
  return kg::SizeAttr::get(builder.getContext(), size.factor, symbols);
}

std::vector<std::vector<TensorView::Axis>> Instantiator::subscriptsOf(const TensorView &view) {
  std::vector<std::vector<Axis>> subscripts;
  for (const TensorView::Dim &dim : view.dims) {
    if (dim.star || dim.spans[0].segments.size() > 1) {
      std::vector<Axis> &group = subscripts.emplace_back();
      for (const Span &span : dim.spans)
        group.push_back({table.combine("sum", span.lengths()), span.stride});
      continue;
    }
    auto first = std::ssize(subscripts);
    Size stride = dim.spans[0].stride;
    for (const Size &extent : llvm::reverse(dim.spans[0].segments[0])) {
      subscripts.insert(subscripts.begin() + first, {Axis{extent, stride}});
      stride = stride * extent;
    }
  }
  return subscripts;
}

kg::TensorType Instantiator::typeOf(const TensorView &view, int64_t alignment) {
  SmallVector<kg::SizeAttr> shape, strides;
  for (const std::vector<Axis> &group : subscriptsOf(view))
    for (const auto &[extent, stride] : group) {
      shape.push_back(attributeOf(extent));
      strides.push_back(attributeOf(stride));
      if (stride == 1)
        for (const std::string &symbol : extent.symbols)
          widths[symbol].insert(16 / bytesOf(view.type));
    }
  MLIRContext *context = builder.getContext();
  return kg::TensorType::get(context, kg::toType(context, view.type), shape, strides, alignment);
}

std::pair<kg::TensorType, ArrayAttr> Instantiator::layoutOf(const TensorView &view) {
  SmallVector<Attribute> terms;
  int64_t start = 0;
  for (const Size &term : view.offset) {
    start = checkedSum(start, term.value);
    if (term != 0)
      terms.push_back(attributeOf(term));
  }
  auto rootType = cast<kg::TensorType>(view.root.getType());
  return {typeOf(view, std::gcd(rootType.getAlignment(), start % 16 * bytesOf(view.type))),
          builder.getArrayAttr(terms)};
}

void Instantiator::markTwins(Operation *access, const TensorView &view) {
  for (const TensorView &twin : view.twins) {
    auto [type, offset] = layoutOf(twin);
    IntegerAttr argument = builder.getI64IntegerAttr(cast<BlockArgument>(twin.root).getArgNumber());
    access->setAttr(twin.mark, builder.getDictionaryAttr({{"argument", argument},
                                                          {"offset", offset},
                                                          {"type", TypeAttr::get(type)}}));
  }
}

Value Instantiator::valueOf(const TensorView &view, ast::Loc loc) {
  auto [type, offset] = layoutOf(view);
  if (offset.empty() && type == view.root.getType())
    return view.root;
  Value &known = views[{view.root, offset, type}];
  if (!known) {
    OpBuilder before(nest);
    known = kg::ViewOp::create(before, locate(loc), type, view.root, offset);
  }
  return known;
}

void Instantiator::allocate(TensorView &view, const ast::Name &name) {
  Size stride;
  for (TensorView::Dim &dim : llvm::reverse(view.dims))
    for (Span &span : llvm::reverse(dim.spans)) {
      span.stride = stride;
      stride = stride * table.combine(name.text + ".size", span.lengths());
    }
  checkedProduct(stride.value, bytesOf(view.type));
  OpBuilder before(nest ? nest.getOperation() : function.front().getTerminator());
  view.root = kg::AllocOp::create(before, locate(name.loc), typeOf(view, 16), name.text);
}

void Instantiator::track(Frame &frame, const std::string &name) {
  const TensorView &view = frame.tensors.at(name);
  size_t segments = view.segmentCount();
  for (size_t segment = 0; segment < segments; ++segment) {
    std::vector<int64_t> known;
    for (const std::vector<Axis> &group : subscriptsOf(view.segment(static_cast<int>(segment))))
      known.push_back(group.size() == 1 ? group[0].extent.value : ast::Coverage::Unknown);
    frame.coverage[name].emplace_back(name + (segments > 1 ? "." + std::to_string(segment) : ""),
                                      known);
  }
}

Value Instantiator::addArgument(const ast::Name &name, size_t slot, Type type) {
  unsigned position = function.getNumArguments();
  DictionaryAttr attributes = builder.getDictionaryAttr(
      {{kg::NameKey, builder.getStringAttr(name.text)},
       {kg::SlotKey, builder.getI64IntegerAttr(static_cast<int64_t>(slot))}});
  (void)function.insertArgument(position, type, attributes, locate(name.loc));
  return function.getArgument(position);
}

void Instantiator::addTensor(Frame &frame, const ast::Declaration &declared, size_t slot,
                             const TensorSpec &spec) {
  const std::string &name = declared.name.text;
  TensorView view = frame.shapeOf(declared);
  std::vector<Span *> spans;
  for (TensorView::Dim &dim : view.dims)
    for (Span &span : dim.spans)
      spans.push_back(&span);

  // `dense` is the stride that the next axis has if it leaves no gap.
  bool isResult = slot >= frame.op.inputs.size(), empty = llvm::is_contained(spec.shape, 0);
  Size dense;
  for (size_t axis : axisOrder(spec)) {
    Size extent = table.combine(name + ".size" + std::to_string(axis), spans[axis]->lengths());
    Size &stride = spans[axis]->stride;
    int64_t actual = spec.strides[axis];
    // A dynamic axis that is broadcast stays so at extent 1, to share a kernel with larger ones.
    bool broadcast = extent.value > 1 || (!extent.isStatic() && !isResult && !declared.inout);
    if (actual == 0 && broadcast && !empty) {
      stride = 0;
      continue;
    }
    if (empty || extent.value == 1 || actual == dense.value) {
      stride = dense;
    } else if (actual == 1 || frame.op.dynamic.empty()) {
      stride = actual;
    } else {
      stride = table.fresh(name + ".stride" + std::to_string(axis), actual);
      widths[stride.symbols[0]].insert(16 / bytesOf(spec.type));
    }
    dense = stride * extent;
  }

  view.root = addArgument(declared.name, slot, typeOf(view, spec.alignment));
  if (isResult || declared.inout)
    function.setArgAttr(function.getNumArguments() - 1, isResult ? kg::OutputKey : kg::InoutKey,
                        builder.getUnitAttr());
  frame.tensors[name] = std::move(view);
}

void Instantiator::addParameter(Frame &frame, size_t slot, const Binding &binding) {
  const ast::Declaration &declared = frame.op.inputs[slot];
  const ArgumentSpec &argument = binding.arguments[slot];
  const std::string &name = declared.name.text;
  if (declared.kind == Parameter::Kind::Scalar) {
    Type type = kg::toType(builder.getContext(), binding.scalarTypes[slot]);
    frame.scalars[name] = {frame.requireType(declared.type),
                           addArgument(declared.name, slot, type)};
  } else if (const auto *spec = std::get_if<TensorSpec>(&argument)) {
    addTensor(frame, declared, slot, *spec);
  } else if (const auto *passed = std::get_if<std::string>(&argument)) {
    frame.functions[name] = declared.name.loc.file->findFunction(*passed);
  } else {
    passArgument(frame, frame, declared, std::nullopt);
  }
}

void Instantiator::declareSymbols() {
  SmallVector<NamedAttribute> symbols;
  for (const auto &[name, value] : table.values()) {
    const auto &candidates = widths[name];
    auto width = llvm::find_if(candidates, [&](int64_t number) { return value % number == 0; });
    symbols.emplace_back(name, kg::SymbolAttr::get(builder.getContext(), value,
                                                   width == candidates.end() ? 1 : *width));
  }
  function->setAttr(kg::SymbolsKey, builder.getDictionaryAttr(symbols));
}

void Instantiator::emitBody(Frame &frame) {
  // A result is written once, so one that is added to is made in temporaries and then copied.
  std::vector<std::pair<ast::Name, TensorView>> homes;
  for (const ast::Declaration &result : frame.op.results) {
    track(frame, result.name.text);
    TensorView &view = frame.tensors.at(result.name.text);
    if (llvm::any_of(frame.op.body, [&](const auto &statement) {
          const auto *write = std::get_if<ast::Assignment>(&statement);
          return write && write->adds && write->target.name == result.name.text;
        }))
      homes.emplace_back(result.name,
                         std::exchange(view, allocateLike(view, view.type, result.name)));
  }
  for (const auto &statement : frame.op.body)
    std::visit([&](const auto &kind) { emit(frame, kind); }, statement);
  for (const auto &[name, home] : homes)
    copy(frame, frame.tensors.at(name.text), home, name.loc);
  for (const auto &[name, segments] : frame.coverage) {
    auto result = llvm::find_if(frame.op.results,
                                [&](const ast::Declaration &r) { return r.name.text == name; });
    for (const ast::Coverage &segment : segments)
      segment.requireComplete(result == frame.op.results.end() ? frame.op.name.loc
                                                               : result->name.loc);
  }
}

Frame Instantiator::forwardFrame(const Frame &gradient) {
  Frame frame{.op = *gradient.op.forward,
              .sizes = gradient.sizes,
              .types = gradient.types,
              .scalars = gradient.scalars,
              .functions = gradient.functions};
  auto addTwin = [&](const std::string &name, const std::string &twin, StringRef mark) {
    if (auto found = gradient.tensors.find(twin);
        found != gradient.tensors.end() && found->second.root)
      frame.tensors[name].twins.emplace_back(found->second).mark = mark;
  };
  for (const ast::Declaration &input : frame.op.inputs) {
    const std::string &name = input.name.text;
    if (input.kind != Parameter::Kind::Tensor)
      continue;
    frame.tensors[name] = gradient.tensors.at(name);
    addTwin(name, ast::gradientName(name), GradientKey);
    for (const TensorView &twin : frame.tensors[name].twins)
      function.setArgAttr(cast<BlockArgument>(twin.root).getArgNumber(), GradientKey,
                          builder.getUnitAttr());
  }
  for (const ast::Declaration &result : frame.op.results) {
    const std::string &name = result.name.text;
    allocate(frame.tensors[name] = frame.shapeOf(result), result.name);
    addTwin(name, ast::gradientName(name), GradientKey);
    addTwin(name, name, SavedKey);
  }
  return frame;
}

OwningOpRef<ModuleOp> Instantiator::run(const ast::Op &op, const Binding &binding) {
  Location loc = locate(op.name.loc);
  isGradient = op.forward != nullptr;
  OwningOpRef<ModuleOp> module = ModuleOp::create(loc);
  builder.setInsertionPointToEnd(module->getBody());
  function = func::FuncOp::create(builder, loc, op.name.text, builder.getFunctionType({}, {}));
  builder.setInsertionPointToEnd(function.addEntryBlock());
  func::ReturnOp::create(builder, loc);

  Frame frame{.op = op, .types = binding.types};
  for (const auto &[name, values] : binding.sizes) {
    std::vector<Size> &sizes = frame.sizes[name];
    for (int64_t value : values) {
      std::string symbol = op.sizes.at(name) ? name + "." + std::to_string(sizes.size()) : name;
      sizes.push_back(llvm::is_contained(op.dynamicSizes, name) ? table.fresh(symbol, value)
                                                                : Size(value));
    }
  }
  for (size_t slot = 0; slot < op.inputs.size(); ++slot)
    addParameter(frame, slot, binding);
  for (size_t i = 0; i < op.results.size(); ++i)
    addTensor(frame, op.results[i], op.inputs.size() + i, binding.results[i]);
  Frame body = op.forward ? forwardFrame(frame) : std::move(frame);
  emitBody(body);

  // The statements that were left out for being empty may have been a tensor's only users.
  for (Operation &tensor : llvm::make_early_inc_range(llvm::reverse(function.front())))
    if (isa<kg::ViewOp, kg::AllocOp>(tensor) && tensor.use_empty())
      tensor.erase();
  declareSymbols();
  return module;
}

OwningOpRef<ModuleOp> instantiate(MLIRContext &context, const Op &op, const Binding &binding) {
  context.loadDialect<kg::KgDialect, func::FuncDialect>();
  return Instantiator(context).run(op.definition(), binding);
}

} // namespace kgen
