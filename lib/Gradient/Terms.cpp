#include "Terms.h"

#include "kgen/Analysis/Subscripts.h"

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

/// Whether each element that `places` name has a term, as far as the axes from `axis` on tell.
bool cover(ArrayRef<Term> terms, ArrayRef<kg::SizeAttr> shape, ArrayRef<Place> places,
           size_t axis = 0) {
  if (terms.empty() || axis == shape.size())
    return !terms.empty();
  auto coverAt = [&](Place place) {
    auto reaches = [&](const Term &term) {
      return !term.places[axis] || term.places[axis] == place;
    };
    return cover(llvm::filter_to_vector(terms, reaches), shape, places, axis + 1);
  };
  if (places[axis] || !shape[axis].isStatic() || shape[axis].getFactor() > std::ssize(terms) ||
      llvm::none_of(terms, [&](const Term &term) { return term.places[axis].has_value(); }))
    return coverAt(places[axis]);
  return llvm::all_of(llvm::seq(shape[axis].getFactor()), coverAt);
}

/// Splits `places` along the short axes at which some term has a constant.
SmallVector<SmallVector<Place>> unroll(ArrayRef<Term> terms, Value target, ArrayRef<Place> places) {
  constexpr int64_t MostCopies = 8;
  SmallVector<SmallVector<Place>> copies = {SmallVector<Place>(places)};
  for (auto [axis, extent] : llvm::enumerate(shapeOf(target))) {
    if (places[axis] || !extent.isStatic() ||
        extent.getFactor() > MostCopies / std::ssize(copies) ||
        llvm::none_of(terms, [&](const Term &term) { return term.places[axis].has_value(); }))
      continue;
    SmallVector<SmallVector<Place>> split;
    for (const SmallVector<Place> &copy : copies)
      for (int64_t i = 0; i < extent.getFactor(); ++i)
        split.emplace_back(copy)[axis] = i;
    copies = std::move(split);
  }
  return copies;
}

Value read(NestBuilder &nest, const Term &term, ArrayRef<Value> subscripts) {
  SmallVector<Value> own, conditions;
  for (auto [place, subscript] : llvm::zip(term.places, subscripts))
    if (!place)
      own.push_back(subscript);
    else if (subscript.getDefiningOp<kg::AxisOp>())
      conditions.push_back(nest.equal(subscript, nest.index(*place)));
  Value value = nest.load(term.temporary, own);
  for (Value condition : conditions)
    value = nest.onlyIf(condition, value);
  return value;
}

} // namespace

SmallVector<Place> placesOf(ValueRange subscripts) {
  return llvm::map_to_vector(subscripts, [](Value each) {
    return each.getType().isIndex() ? getConstantIntValue(each) : Place();
  });
}

Guard guardOf(ArrayRef<Term> terms, Value view, ArrayRef<Place> places) {
  auto unguarded =
      llvm::filter_to_vector(terms, [](const Term &term) { return term.guard == Guard::None; });
  if (cover(unguarded, shapeOf(view), places))
    return Guard::None;
  Guard guard = cover(terms, shapeOf(view), places) ? Guard::None : Guard::Mask;
  for (const Term &term : terms)
    guard = std::max(guard, term.guard);
  return guard;
}

void Terms::add(NestBuilder &nest, Value view, ValueRange subscripts, Gradient added) {
  auto [gradient, guard] = added;
  SmallVector<Place> places = placesOf(subscripts);
  SmallVector<Value> own;
  SmallVector<kg::SizeAttr> shape;
  bool scatters = false;
  for (auto [place, subscript, extent] : llvm::zip(places, subscripts, shapeOf(view))) {
    if (place)
      continue;
    bool isAxis = subscript.getType().isIndex(), isDiagonal = llvm::is_contained(own, subscript);
    own.push_back(isAxis && isDiagonal
                      ? nest.toInteger(subscript, countOf(subscript) > INT32_MAX ? 64 : 32)
                      : subscript);
    shape.push_back(isAxis && !isDiagonal ? extentOf(subscript) : extent);
    scatters |= !isAxis || isDiagonal;
  }
  Value temporary =
      views.allocate(nameOfTensor(view) + ".term", gradient.getType(), shape, nest.loc);
  // After a gather, a window or a diagonal, each element sums what was read from it.
  kg::StoreOp store = nest.store(gradient, temporary, own);
  if (store && scatters) {
    store.setSums(true);
    foldOperandsOf(store);
  }
  if (scatters && !(store && reachAll(store.getSubscripts(), temporary, nest.free)))
    guard = Guard::Mask;
  byRoot[kg::rootOf(view)][view].push_back({temporary, places, guard});
}

SmallVector<Term> Terms::collect(Value view, ArrayRef<Place> places) {
  Value root = kg::rootOf(view);
  SmallVector<Term> found;
  ByView others;
  for (const auto &[read, terms] : byRoot[root])
    if (read == view)
      found = llvm::filter_to_vector(terms, [&](const Term &s) { return meet(s.places, places); });
    else if (!views.areDisjoint(read, view))
      others[read] = terms;
  if (others.empty())
    return found;
  Guard guard = Guard::None;
  int64_t unread = views.volumeOf(view);
  for (const auto &[read, terms] : others) {
    guard = std::max(guard, guardOf(terms, read, everywhere(read)));
    unread -= views.volumeOf(read);
  }
  if (unread > 0)
    guard = Guard::Mask;
  found.push_back({views.alias(accumulate(others, root), view), everywhere(view), guard});
  return found;
}

bool Terms::write(ArrayRef<Term> terms, Value target, ArrayRef<Place> places, Value plus) {
  NestBuilder nest(views.addNest(target.getLoc()));
  SmallVector<Value> axes = nest.axesOf(target);
  SmallVector<SmallVector<Place>> copies = unroll(terms, target, places);
  for (ArrayRef<Place> copy : copies) {
    SmallVector<Value> subscripts;
    for (auto [place, axis] : llvm::zip(copy, axes))
      subscripts.push_back(place ? nest.index(*place) : axis);
    Value total = plus ? nest.load(plus, subscripts) : Value();
    for (const Term &term : terms) {
      if (!meet(term.places, copy))
        continue;
      Value value = read(nest, term, subscripts);
      total = total ? nest.add(total, value) : value;
    }
    nest.store(total ? total : nest.real(0), target, subscripts);
  }
  return copies.size() > 1;
}

bool Terms::isPartition(const ByView &parts, Value root) const {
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

Value Terms::accumulate(const ByView &parts, Value root) {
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
  for (const auto &[view, terms] : parts) {
    Value part = views.alias(total, view);
    write(terms, part, everywhere(part), adds ? part : Value());
  }
  return total;
}

void Terms::finish(Value argument) {
  ByView &parts = byRoot[argument];
  if (!isPartition(parts, argument))
    parts.remove_if([](const auto &part) { return part.second.empty(); });
  if (parts.empty()) {
    write({}, argument, everywhere(argument));
  } else if (isPartition(parts, argument)) {
    for (const auto &[view, terms] : parts)
      write(terms, view, everywhere(view));
  } else {
    write({}, argument, everywhere(argument), views.alias(accumulate(parts, argument), argument));
  }
}

} // namespace kgen::gradient
