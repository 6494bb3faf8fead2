#include "Shares.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace kgen::gradient {
namespace {

ArrayRef<kg::SizeAttr> shapeOf(Value tensor) {
  return cast<kg::TensorType>(tensor.getType()).getShape();
}

SmallVector<Place> everywhere(Value tensor) { return SmallVector<Place>(shapeOf(tensor).size()); }

bool meet(ArrayRef<Place> a, ArrayRef<Place> b) {
  return llvm::all_of(llvm::zip(a, b), [](auto pair) {
    auto [mine, theirs] = pair;
    return !mine || !theirs || mine == theirs;
  });
}

/// Splits `places` along the short axes at which some share has a constant.
SmallVector<SmallVector<Place>> unroll(ArrayRef<Share> shares, Value target,
                                       ArrayRef<Place> places) {
  constexpr int64_t MostCopies = 8;
  SmallVector<SmallVector<Place>> copies = {SmallVector<Place>(places)};
  for (auto [axis, extent] : llvm::enumerate(shapeOf(target))) {
    if (places[axis] || !extent.isStatic() ||
        extent.getFactor() > MostCopies / std::ssize(copies) ||
        llvm::none_of(shares, [&](const Share &share) { return share.places[axis].has_value(); }))
      continue;
    SmallVector<SmallVector<Place>> split;
    for (const SmallVector<Place> &copy : copies)
      for (int64_t i = 0; i < extent.getFactor(); ++i)
        split.emplace_back(copy)[axis] = i;
    copies = std::move(split);
  }
  return copies;
}

Value read(NestBuilder &nest, const Share &share, ArrayRef<Value> subscripts) {
  SmallVector<Value> own, conditions;
  for (auto [place, subscript] : llvm::zip(share.places, subscripts))
    if (!place)
      own.push_back(subscript);
    else if (subscript.getDefiningOp<kg::AxisOp>())
      conditions.push_back(nest.equal(subscript, nest.index(*place)));
  Value value = nest.load(share.temporary, own);
  for (Value condition : conditions)
    value = nest.onlyIf(condition, value);
  return value;
}

} // namespace

SmallVector<Place> placesOf(ValueRange subscripts) {
  return llvm::map_to_vector(subscripts, [](Value each) { return getConstantIntValue(each); });
}

void Shares::add(NestBuilder &nest, Value view, ValueRange subscripts, Value gradient) {
  SmallVector<Place> places = placesOf(subscripts);
  Axes axes;
  for (auto [place, subscript, extent] : llvm::zip(places, subscripts, shapeOf(view))) {
    if (place)
      continue;
    if (subscript.getDefiningOp<kg::AxisOp>() && !llvm::is_contained(axes, subscript)) {
      axes.push_back(subscript);
      continue;
    }
    // A gather or a diagonal. Each element sums what was read from it, which needs no atomics.
    Value row = axes.emplace_back(nest.axis("row", extent));
    bool wide = subscript.getType().isInteger(64) || countOf(row) > INT32_MAX;
    unsigned bits = wide ? 64 : 32;
    Value position = nest.toInteger(row, bits);
    gradient = nest.onlyIf(nest.equal(position, nest.toInteger(subscript, bits)), gradient);
  }
  gradient = nest.sum(gradient, subtract(nest.free.of(subscripts), axes));
  Value temporary = views.allocate(
      nameOfTensor(view) + ".share", gradient.getType(),
      llvm::map_to_vector(axes, [](Value axis) { return extentOf(axis); }), nest.loc);
  nest.store(gradient, temporary, axes);
  byRoot[kg::rootOf(view)][view].push_back({temporary, places});
}

SmallVector<Share> Shares::collect(Value view, ArrayRef<Place> places) {
  Value root = kg::rootOf(view);
  SmallVector<Share> found;
  ByView others;
  for (const auto &[read, shares] : byRoot[root])
    if (read == view)
      found =
          llvm::filter_to_vector(shares, [&](const Share &s) { return meet(s.places, places); });
    else if (!views.areDisjoint(read, view))
      others[read] = shares;
  if (!others.empty())
    found.push_back({views.alias(accumulate(others, root), view), everywhere(view)});
  return found;
}

bool Shares::write(ArrayRef<Share> shares, Value target, ArrayRef<Place> places, Value plus) {
  NestBuilder nest(views.addNest(target.getLoc()));
  SmallVector<Value> axes = nest.axesOf(target);
  SmallVector<SmallVector<Place>> copies = unroll(shares, target, places);
  for (ArrayRef<Place> copy : copies) {
    SmallVector<Value> subscripts;
    for (auto [place, axis] : llvm::zip(copy, axes))
      subscripts.push_back(place ? nest.index(*place) : axis);
    Value total = plus ? nest.load(plus, subscripts) : Value();
    for (const Share &share : shares) {
      if (!meet(share.places, copy))
        continue;
      Value term = read(nest, share, subscripts);
      total = total ? nest.add(total, term) : term;
    }
    nest.store(total ? total : nest.real(0), target, subscripts);
  }
  return copies.size() > 1;
}

bool Shares::isPartition(const ByView &parts, Value root) const {
  SmallVector<Value> seen;
  int64_t volume = 0;
  for (Value view : llvm::make_first_range(parts)) {
    if (!llvm::all_of(seen, [&](Value other) { return views.areDisjoint(view, other); }))
      return false;
    seen.push_back(view);
    volume += views.volumeOf(view);
  }
  return volume == views.volumeOf(root);
}

Value Shares::accumulate(const ByView &parts, Value root) {
  auto volume = kg::SizeAttr::get(root.getContext(), 1);
  for (kg::SizeAttr extent : shapeOf(root))
    volume = volume * extent;
  Value total = views.allocate(nameOfTensor(root) + ".total", Float32Type::get(root.getContext()),
                               volume, root.getLoc());
  bool adds = !isPartition(parts, root);
  if (adds) {
    total.getDefiningOp()->setAttr(kg::InoutKey, UnitAttr::get(root.getContext()));
    write({}, total, everywhere(total));
  }
  for (const auto &[view, shares] : parts) {
    Value part = views.alias(total, view);
    write(shares, part, everywhere(part), adds ? part : Value());
  }
  return total;
}

void Shares::finish(Value argument) {
  ByView &parts = byRoot[argument];
  if (!isPartition(parts, argument))
    parts.remove_if([](const auto &part) { return part.second.empty(); });
  if (parts.empty()) {
    write({}, argument, everywhere(argument));
  } else if (isPartition(parts, argument)) {
    for (const auto &[view, shares] : parts)
      write(shares, view, everywhere(view));
  } else {
    write({}, argument, everywhere(argument), views.alias(accumulate(parts, argument), argument));
  }
}

} // namespace kgen::gradient
