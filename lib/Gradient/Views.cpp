#include "Views.h"

using namespace mlir;

namespace kgen::gradient {
namespace {

kg::TensorType typeOf(Value tensor) { return cast<kg::TensorType>(tensor.getType()); }

ArrayAttr offsetOf(Value tensor) {
  auto view = tensor.getDefiningOp<kg::ViewOp>();
  return view ? view.getOffset() : ArrayAttr::get(tensor.getContext(), {});
}

} // namespace

StringRef nameOfTensor(Value tensor) {
  Value root = kg::rootOf(tensor);
  if (auto alloc = root.getDefiningOp<kg::AllocOp>())
    return alloc.getName();
  auto argument = cast<BlockArgument>(root);
  auto function = cast<func::FuncOp>(argument.getOwner()->getParentOp());
  auto name = function.getArgAttrOfType<StringAttr>(argument.getArgNumber(), kg::NameKey);
  return name ? name.getValue() : "argument";
}

Views::Views(func::FuncOp function)
    : function(function), symbols(function), builder(function.getContext()) {
  // An empty nest holds the place; it is dropped with the statements that nothing needs.
  builder.setInsertionPointToStart(&function.front());
  auto first = kg::NestOp::create(builder, function.getLoc());
  for (Operation &op : llvm::make_early_inc_range(function.front()))
    if (isa<kg::AllocOp, kg::ViewOp>(op))
      op.moveBefore(first);
  builder.setInsertionPoint(first);
}

Value Views::allocate(const Twine &name, Type element, ArrayRef<kg::SizeAttr> shape, Location loc) {
  return kg::AllocOp::create(builder, loc, kg::TensorType::getDense(element, shape), name.str());
}

Value Views::markOf(Operation *access, StringRef key) {
  auto mark = access->getAttrOfType<DictionaryAttr>(key);
  if (!mark)
    return {};
  Value &known = marked[mark];
  if (known)
    return known;
  Value root = function.getArgument(mark.getAs<IntegerAttr>("argument").getInt());
  Type type = mark.getAs<TypeAttr>("type").getValue();
  auto offset = mark.getAs<ArrayAttr>("offset");
  if (offset.empty() && type == root.getType())
    return known = root;
  return known = kg::ViewOp::create(builder, access->getLoc(), type, root, offset);
}

Value Views::alias(Value root, Value like) {
  kg::TensorType layout = typeOf(like), memory = typeOf(root);
  ArrayAttr offset = offsetOf(like);
  auto type = kg::TensorType::get(
      root.getContext(), memory.getElementType(), layout.getShape(), layout.getStrides(),
      offset.empty() ? memory.getAlignment() : memory.getElementBytes());
  return kg::ViewOp::create(builder, like.getLoc(), type, root, offset);
}

kg::NestOp Views::addNest(Location loc) {
  OpBuilder atEnd(function.front().getTerminator());
  return kg::NestOp::create(atEnd, loc);
}

int64_t Views::volumeOf(Value tensor) const {
  int64_t volume = 1;
  for (kg::SizeAttr extent : typeOf(tensor).getShape())
    volume *= symbols.valueOf(extent);
  return volume;
}

std::optional<std::pair<int64_t, int64_t>> Views::residuesOf(Value tensor, int64_t period) const {
  int64_t first = 0;
  for (kg::SizeAttr term : offsetOf(tensor).getAsRange<kg::SizeAttr>())
    first += symbols.valueOf(term);
  first %= period;
  int64_t last = first;
  for (auto [extent, stride] : llvm::zip(typeOf(tensor).getShape(), typeOf(tensor).getStrides()))
    last += (symbols.valueOf(extent) - 1) * (symbols.valueOf(stride) % period);
  return last < period ? std::optional(std::pair(first, last)) : std::nullopt;
}

bool Views::areDisjoint(Value a, Value b) const {
  if (volumeOf(a) == 0 || volumeOf(b) == 0)
    return true;
  // Segments of one axis interleave: each recurs with the stride of the next axis out.
  SmallVector<int64_t> periods = {INT64_MAX};
  for (kg::SizeAttr stride : typeOf(a).getStrides())
    periods.push_back(std::max<int64_t>(symbols.valueOf(stride), 1));
  return llvm::any_of(periods, [&](int64_t period) {
    auto mine = residuesOf(a, period), theirs = residuesOf(b, period);
    return mine && theirs && (mine->second < theirs->first || theirs->second < mine->first);
  });
}

} // namespace kgen::gradient
