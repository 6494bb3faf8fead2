#include "kgen/Lowering/Evaluator.h"

#include "kgen/Lowering/Scalars.h"
#include "kgen/Schedule/Reduce.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

#include <limits>

using namespace mlir;

namespace kgen {
namespace {

/// The coordinate of `point` that gives `axis` its value.
const Coordinate *ownerOf(Value axis, const Point &point) {
  for (const Coordinate &coordinate : llvm::reverse(point))
    if (llvm::is_contained(coordinate.axes, axis))
      return &coordinate;
  return nullptr;
}

intptr_t identityOf(Value value) { return reinterpret_cast<intptr_t>(value.getAsOpaquePointer()); }

bool isInNest(Value value) {
  return value.getDefiningOp() && isa<kg::NestOp>(value.getDefiningOp()->getParentOp());
}

} // namespace

Point extend(Point point, Coordinate coordinate) {
  point.push_back(std::move(coordinate));
  return point;
}

SmallVector<Value> operandsOf(ArrayRef<Operation *> ops) {
  SmallVector<Value> operands;
  for (Operation *op : ops)
    llvm::append_range(operands, op->getOperands());
  return operands;
}

Reducer Evaluator::reducerOf(Operation *op) {
  if (auto reduce = dyn_cast<kg::ReduceOp>(op))
    return {b, reduce.getKind(), reduce.getValue().getType(), hazardsOf(reduce, ranges)};
  auto merge = cast<kg::MergeOp>(op);
  // A mean may be merged from the state of a variance.
  return {b,
          merge.getFields().size() >= 3 ? kg::Reduction::Var : merge.getKind(),
          Access::of(op)->type().getElementType(),
          {merge.getGaps(), merge.getOverflow(), merge.getFields().size() == 4}};
}

Value Evaluator::at(Value value, const Point &point) {
  Operation *op = value.getDefiningOp();
  if (!op)
    return kernel.argument(value);

  std::vector<intptr_t> key = {identityOf(value)};
  const Coordinate *previous = nullptr;
  for (Value axis : free.of(value)) {
    const Coordinate *owner = ownerOf(axis, point);
    key.push_back(owner == previous);
    if (owner == std::exchange(previous, owner))
      continue;
    key.insert(key.end(), {identityOf(owner->at.base), owner->at.offset, identityOf(owner->live)});
    llvm::append_range(key, llvm::map_range(owner->axes, identityOf));
  }
  if (auto found = computed.find(key); found != computed.end() && b.isInScope(found->second))
    return found->second;
  auto source = provided.find(value);
  Value result = source != provided.end() ? source->second(point) : compute(op, point);
  return computed[std::move(key)] = result;
}

Value Evaluator::compute(Operation *op, const Point &point) {
  return TypeSwitch<Operation *, Value>(op)
      .Case([&](kg::AxisOp axis) { return Value(positionAlong(axis, point)); })
      .Case([&](kg::ExtentOp extent) { return Value(kernel.size(extent.getSize())); })
      .Case([&](kg::LoadOp access) { return load(access, point); })
      .Case([&](kg::ReduceOp reduce) { return reduceSerially(reduce, point); })
      .Case([&](kg::NeededOp needed) { return at(needed.getValue(), point); })
      .Case([&](kg::MergeOp merge) { return mergeSerially(merge, point); })
      .Default([&](Operation *) {
        return applyScalarOp(
            b, op, llvm::map_to_vector(op->getOperands(), [&](Value v) { return at(v, point); }),
            ranges);
      });
}

Index Evaluator::positionAlong(Value axis, const Point &point) {
  if (extentOf(axis).is(1))
    return b.index(0);
  const Coordinate &owner = *ownerOf(axis, point);
  ArrayRef<Value> axes = owner.axes;
  size_t place = llvm::find(axes, axis) - axes.begin();
  Index position = owner.at / kernel.extent(axes.drop_front(place + 1));
  return extentOf(b.getContext(), axes.take_front(place)).is(1) ? position
                                                                : position % kernel.extent(axis);
}

Evaluator::Place Evaluator::locate(Value tensor, ValueRange subscripts, const Point &point) {
  auto type = cast<kg::TensorType>(tensor.getType());
  Place place{kernel.argument(tensor), b.index(0), b.boolean(true), b.boolean(true)};
  DenseMap<Value, kg::SizeAttr> strides;
  for (auto [subscript, stride, extent] :
       llvm::zip(subscripts, type.getStrides(), type.getShape())) {
    if (subscript.getDefiningOp<kg::AxisOp>() && strides.try_emplace(subscript, stride).second)
      continue;
    Value position = at(subscript, point);
    if (!position.getType().isIndex()) {
      // Compared in 64 bits, since a narrower index could wrap into range.
      Value limit = b.pure<arith::IndexCastOp>(b.getI64Type(), kernel.size(extent));
      Value wide = narrow(b, position, b.getI64Type());
      place.found =
          b.both(place.found, b.pure<arith::CmpIOp>(arith::CmpIPredicate::ult, wide, limit));
      position = b.pure<arith::IndexCastOp>(b.getIndexType(), position);
    }
    place.offset = place.offset + b.index(position) * kernel.size(stride);
    for (Value axis : free.of(subscript))
      place.live = b.both(place.live, ownerOf(axis, point)->live);
  }

  auto zero = kg::SizeAttr::get(b.getContext(), 0);
  for (const Coordinate &coordinate : point) {
    bool touched = false, moves = false;
    auto strideAlong = [&](Value axis) {
      bool own = strides.contains(axis) && ownerOf(axis, point) == &coordinate;
      return own ? strides[axis] : zero;
    };
    for (Value axis : coordinate.axes)
      touched |= strides.contains(axis) && ownerOf(axis, point) == &coordinate;
    for (const Run &run : runsOf(b.getContext(), coordinate.axes, strideAlong)) {
      if (run.stride.is(0))
        continue;
      Index position = coordinate.at / kernel.size(run.inner);
      position = run.outermost ? position : position % kernel.size(run.extent);
      place.offset = place.offset + position * kernel.size(run.stride);
      moves = true;
    }
    if (moves || (touched && coordinate.mayBeEmpty))
      place.live = b.both(place.live, coordinate.live);
  }
  place.live = b.both(place.live, place.found);
  return place;
}

Evaluator::Place Evaluator::locatePartial(Value field, ValueRange subscripts, const Point &point,
                                          Index partial) {
  Place place = locate(field, subscripts, point);
  place.offset = place.offset +
                 partial * kernel.size(cast<kg::TensorType>(field.getType()).getStrides().back());
  return place;
}

Value Evaluator::load(kg::LoadOp op, const Point &point) {
  Place place = locate(op.getTensor(), op.getSubscripts(), point);
  Value element = b.loadInvariant(place.pointer, place.offset, place.live);
  if (forgotten.contains(op) && element.getType().getIntOrFloatBitWidth() < 32)
    element = b.pure<simt::OpaqueOp>(element);
  Value value = widen(b, element);
  if (!value.getType().isF32() || op.getPadded())
    return value;
  return b.select(place.found, value,
                  b.number(value.getType(), std::numeric_limits<double>::quiet_NaN()));
}

void Evaluator::store(ArrayRef<Operation *> stores, ArrayRef<Point> points, Value allowed) {
  evaluate(loadsOf(operandsOf(stores)), points);
  SmallVector<std::pair<Value, Place>> writes;
  for (const Point &point : points) {
    Value live = allowed;
    for (const Coordinate &coordinate : point)
      live = b.both(live, coordinate.live);
    for (Operation *op : stores) {
      auto store = cast<kg::StoreOp>(op);
      Place place = locate(store.getTensor(), store.getSubscripts(), point);
      place.live = b.both(live, place.found);
      writes.emplace_back(
          narrow(b, at(store.getValue(), point), store.getTensor().getType().getElementType()),
          place);
    }
  }
  for (auto &[value, place] : writes)
    b.store(value, place.pointer, place.offset, place.live);
}

SmallVector<Value> Evaluator::frontier(ValueRange roots, function_ref<bool(Value)> wanted) {
  llvm::SetVector<Value> seen(roots.begin(), roots.end());
  SmallVector<Value> found;
  for (size_t i = 0; i < seen.size(); ++i) {
    Value value = seen[i];
    if (!isInNest(value))
      continue;
    if (wanted(value))
      found.push_back(value);
    else if (!isa<kg::ReduceOp, kg::MergeOp, kg::ScanOp>(value.getDefiningOp()))
      seen.insert_range(value.getDefiningOp()->getOperands());
  }
  return found;
}

SmallVector<Value> Evaluator::loadsOf(ValueRange roots, bool independentOnly) {
  return frontier(roots, [&](Value value) {
    return value.getDefiningOp<kg::LoadOp>() &&
           llvm::none_of(sliceOf(value.getDefiningOp()), [&](Operation *op) {
             auto load = dyn_cast<kg::LoadOp>(op);
             return isa<kg::ReduceOp, kg::MergeOp, kg::ScanOp>(op) ||
                    (load && independentOnly && !kernel.isIndependent(load.getTensor()));
           });
  });
}

SmallVector<Value> Evaluator::invariantsOf(ValueRange roots, ArrayRef<Value> axes) {
  return frontier(roots, [&](Value value) { return intersect(free.of(value), axes).empty(); });
}

void Evaluator::evaluate(ArrayRef<Value> values, ArrayRef<Point> points) {
  for (const Point &point : points)
    for (Value value : values)
      at(value, point);
}

void Evaluator::prefetchToL2(ValueRange roots, ArrayRef<Point> points) {
  constexpr int64_t SectorBytes = 32, MostSharers = 8;
  Axes all;
  for (const Coordinate &coordinate : points.front())
    all = unite(all, coordinate.axes);
  for (Value value : loadsOf(roots)) {
    Access access = *Access::of(value);
    // Prefetches bypass L1, so those of many blocks for one small operand would queue at L2.
    Axes shared = subtract(all, access.axes());
    if (access.isIrregular() || shared.size() >= access.axes().size() ||
        extentOf(b.getContext(), shared).getFactor() > MostSharers)
      continue;
    int64_t perSector = SectorBytes / access.type().getElementBytes();
    for (const Point &point : points) {
      Place place = locate(access.tensor, access.subscripts, point);
      if (prefetched.insert({place.pointer, place.offset.base, place.offset.offset / perSector})
              .second)
        b.emit<simt::PrefetchOp>(b.advance(place.pointer, place.offset), place.live);
    }
  }
}

void Evaluator::forgetAlong(kg::NestOp nest, ArrayRef<Value> axes) {
  DenseSet<Value> costly;
  for (Operation &op : *nest.getBody()) {
    if (op.getNumResults() != 1 || intersect(free.of(op.getResult(0)), axes).empty())
      continue;
    Value value = op.getResult(0);
    if (isCostly(&op) ||
        llvm::any_of(op.getOperands(), [&](Value v) { return costly.contains(v); })) {
      costly.insert(value);
      continue;
    }
    auto first = computed.lower_bound({identityOf(value)});
    auto last = computed.lower_bound({identityOf(value) + 1});
    if (first != last)
      forgotten.insert(value);
    computed.erase(first, last);
  }
}

Index Evaluator::clampedBound(Value bound, ArrayRef<Value> axes, const Point &point) {
  Value extent = b.pure<arith::IndexCastOp>(b.getI64Type(), kernel.extent(axes));
  Value clamped = b.pure<arith::MaxSIOp>(b.pure<arith::MinSIOp>(at(bound, point), extent),
                                         b.number(b.getI64Type(), 0));
  return b.index(b.pure<arith::IndexCastOp>(b.getIndexType(), clamped));
}

Index Evaluator::limitOf(kg::ReduceOp reduce, ArrayRef<Value> axes, const Point &point) {
  Value bound = axes.empty() ? Value() : boundAlong(reduce, axes.front());
  return bound ? clampedBound(bound, axes.front(), point) * kernel.extent(axes.drop_front())
               : kernel.extent(axes);
}

Index Evaluator::beginningOf(kg::ReduceOp reduce, ArrayRef<Value> axes, const Point &point) {
  Value start = axes.empty() ? Value() : startAlong(reduce, axes.front());
  if (!start)
    return b.index(0);
  return minimum(clampedBound(start, axes.front(), point),
                 clampedBound(boundAlong(reduce, axes.front()), axes.front(), point)) *
         kernel.extent(axes.drop_front());
}

void Evaluator::applyBounds(kg::ReduceOp reduce, Point &point, size_t coordinate) {
  Value live = point[coordinate].live;
  for (auto [place, axis] : llvm::enumerate(point[coordinate].axes)) {
    if (Value bound = boundAlong(reduce, axis); bound && place > 0)
      live = b.both(live, isBelow(bound, axis, point));
    if (Value start = startAlong(reduce, axis); start && place > 0)
      live = b.both(live, clampedBound(start, axis, point) < positionAlong(axis, point) + 1);
  }
  point[coordinate].live = live;
}

State Evaluator::elementOf(kg::ReduceOp reduce, const Reducer &reducer, const Point &point) {
  return reducer.element(at(reduce.getValue(), point), [&] {
    Index position = b.index(0);
    for (Value axis : reduce.getAxes())
      position = position * kernel.extent(axis) + positionAlong(axis, point);
    return b.pure<arith::IndexCastOp>(b.getI32Type(), position);
  });
}

State Evaluator::fold(const Reducer &reducer, Index count, Index lane, int64_t lanes,
                      function_ref<State(Index, Value &)> fetch, int64_t mostUnrolled) {
  constexpr int64_t Batch = 8;
  using States = SmallVector<std::pair<State, Value>>;
  // A batch is fetched before any of it is used.
  auto fetchAll = [&](Index from, int64_t steps) {
    States states;
    for (int64_t i = 0; i < steps; ++i) {
      Value live = from + i * lanes < count;
      State state = fetch(from + i * lanes, live);
      states.emplace_back(state, live);
    }
    return states;
  };
  auto absorb = [&](const Reducer &own, State accumulator, const States &states, Value first) {
    Value typical =
        std::ssize(states) >= Batch ? own.typicalOf([&](size_t i) { return states[i]; }) : Value();
    for (const auto &[state, live] : states)
      accumulator =
          own.absorb(accumulator, state, live, std::exchange(first, b.boolean(false)), typical);
    return accumulator;
  };
  if (count.isConstant() && count.offset <= mostUnrolled * lanes) {
    States states = fetchAll(lane, llvm::divideCeilSigned(count.offset, lanes));
    auto step = [&](const Reducer &own) {
      return own.seal(absorb(own, own.emptyAccumulator(), states, b.boolean(true)));
    };
    // One state has no deviation. In a lone thread, branches would hold up other points' loads.
    return states.size() <= 1 ? step(reducer) : reducer.guard(step, lanes > 1);
  }
  bool isLong = reducer.isLong(count.isConstant() ? count / lanes : count);
  auto step = [&](const Reducer &own) {
    int64_t batch = &own == &reducer ? Batch : 1;
    return own.seal(State(b.loop(lane, count, b.index(batch * lanes), own.emptyAccumulator(),
                                 [&](Index from, ValueRange carried) {
                                   State next = absorb(own, State(carried), fetchAll(from, batch),
                                                       b.equal(from, lane));
                                   return Builder::Values(isLong ? own.recenter(next) : next);
                                 })));
  };
  return reducer.guard(step, true);
}

Value Evaluator::reduceSerially(kg::ReduceOp op, const Point &point) {
  Axes axes(op.getAxes());
  std::stable_partition(axes.begin(), axes.end(),
                        [&](Value axis) { return boundAlong(op, axis) != nullptr; });
  evaluate(invariantsOf(op.getValue(), axes), point);
  Reducer reducer = reducerOf(op);
  Index beginning = beginningOf(op, axes, point);
  State state = fold(
      reducer, limitOf(op, axes, point) - beginning, b.index(0), 1,
      [&](Index position, Value &live) {
        Point inner = extend(point, {axes, position + beginning, live, true});
        applyBounds(op, inner, point.size());
        live = inner.back().live;
        return elementOf(op, reducer, inner);
      },
      op->hasAttr(kg::UnrolledKey) ? kg::MostUnrolled : UsuallyUnrolled);
  return reducer.result(state, op.getKind());
}

Value Evaluator::mergeSerially(kg::MergeOp op, const Point &point) {
  Reducer reducer = reducerOf(op);
  Index partials = kernel.size(Access::of(op.getOperation())->type().getShape().back());
  // The partials are few, and unrolled whole so that those of neighbouring points load as vectors.
  auto step = [&](const Reducer &own) {
    State accumulator = own.emptyAccumulator();
    for (int64_t partial = 0; partial < partials.offset; ++partial) {
      State state;
      for (Value field : op.getFields()) {
        Place place = locatePartial(field, op.getSubscripts(), point, b.index(partial));
        state.push_back(b.loadInvariant(place.pointer, place.offset, place.live));
      }
      accumulator = own.absorb(accumulator, state, b.boolean(true), b.boolean(partial == 0));
    }
    return own.seal(accumulator);
  };
  return reducer.result(reducer.guard(step, false), op.getKind());
}

} // namespace kgen
