#include "StepValues.h"

#include "kgen/Analysis/Subscripts.h"
#include "kgen/Lowering/Scalars.h"

#include <numeric>

using namespace mlir;

namespace kgen {

constexpr int64_t Quad = 4;

SmallVector<Value> StepValues::loadsOf(Value value, Value given) {
  llvm::SetVector<Value> reached;
  reached.insert(value);
  SmallVector<Value> loads;
  for (size_t i = 0; i < reached.size(); ++i) {
    Operation *op = reached[i].getDefiningOp();
    if (!op || reached[i] == given || isa<kg::ReduceOp>(op))
      continue;
    if (isa<kg::LoadOp>(op) && !(given && llvm::is_contained(sliceOf(op), given.getDefiningOp())))
      loads.push_back(reached[i]);
    else
      reached.insert_range(op->getOperands());
  }
  return loads;
}

Site StepValues::coarsen(Value load, Site site) {
  auto [grain, isNew] = grains.try_emplace(load);
  for (size_t i = 0; i < site.own.size(); ++i) {
    const Dim &dim = tile.layout[MDim + i];
    if (isNew) {
      int64_t plateau = plateauOf(load, dim.axes, free);
      grain->second[i] = plateau == 0 ? 0 : std::gcd(plateau, dim.tile() & -dim.tile());
    }
    int64_t length = grain->second[i];
    site.own[i] = length ? site.own[i] / length * length : b.index(0);
    site.fixed[i] = length ? site.fixed[i] / length * length : 0;
  }
  return site;
}

Point StepValues::pointOf(const Site &site, Index step) {
  Index term = tile.firstTermOf(step) + site.own[2] + site.fixed[2];
  const Axes &k = tile.layout[KDim].axes;
  return {tile.along(kernel, BatchDim, b.index(0)),
          tile.along(kernel, MDim, site.own[0] + site.fixed[0]),
          tile.along(kernel, NDim, site.own[1] + site.fixed[1]),
          {k, term, term < kernel.extent(k), true}};
}

void StepValues::expect(Value value, Value given, ArrayRef<Site> sites) {
  for (Value load : loadsOf(value, given))
    for (const Site &each : sites) {
      Site coarse = coarsen(load, each);
      if (coarse.own[1].isConstant() && coarse.own[2].isConstant())
        expected.try_emplace(keyOf(load, coarse), coarse);
    }
}

void StepValues::finishWith(Value value, std::function<Value(Value)> function) {
  unfinished = value, finish = std::move(function);
  SmallVector<Value> loads = loadsOf(value, {});
  SmallVector<Operation *> rest =
      sliceOf(value.getDefiningOp(), [&](Value each) { return llvm::is_contained(loads, each); });
  if (loads.size() == 1 && loads[0].getType() == value.getType() &&
      llvm::none_of(rest, llvm::IsaPred<kg::AxisOp>))
    finishedLoad = loads[0];
}

Value StepValues::finishedAt(const Site &where) {
  Value early =
      finishedLoad ? held.lookup(keyOf(finishedLoad, coarsen(finishedLoad, where))) : Value();
  return early ? early : finish(at(unfinished, where));
}

Builder::Values StepValues::loadFrom(Index first) {
  Builder::Values loaded;
  for (const auto &[key, coarse] : expected) {
    Point point = pointOf(coarse, first + kernel.thread % Quad);
    // A mask would wait for the load, and so would widening. What lies past an end is never used.
    for (Coordinate &each : point)
      if (!matchPattern(each.live, m_One()))
        each = {each.axes, b.index(b.select(each.live, each.at, b.index(0))), b.boolean(true)};
    Value value = loader.at(std::get<0>(key), point);
    auto widened = value.getDefiningOp<simt::WidenOp>();
    loaded.push_back(widened ? widened.getElement() : value);
  }
  return loaded;
}

Builder::Values StepValues::start(Index first) {
  constexpr size_t MostAhead = 20;
  expected.remove_if([&](const std::pair<Key, Site> &entry) {
    Value load = std::get<0>(entry.first);
    return grains[load][2] == 0 && loader.at(load, pointOf(entry.second, first));
  });
  if (expected.size() > MostAhead)
    expected.clear();
  Builder::Values carried = loadFrom(first);
  for (const auto &[key, coarse] : expected)
    carried.push_back(b.number(std::get<0>(key).getType(), 0));
  return carried;
}

Builder::Values StepValues::enter(Index current, ValueRange carried) {
  step = current;
  evaluator.emplace(kernel, free);
  prepared.clear();
  held.clear();
  if (expected.empty())
    return {};
  Builder::Values next = b.replaceIf(b.isZero(step % Quad), carried, [&] {
    Builder::Values arrived;
    for (auto [entry, element] : llvm::zip(expected, carried)) {
      Value &value = arrived.emplace_back(widen(b, element));
      // A real copy frees the register for the next load. Otherwise the loop would end in a move
      // that waits for that.
      if (value == element)
        value = b.emit<simt::ShuffleXorOp>(value, 0);
      if (std::get<0>(entry.first) != finishedLoad)
        continue;
      Evaluator own(kernel, free);
      own.provide(finishedLoad, [&](const Point &) { return value; });
      value = finish(own.at(unfinished, pointOf(entry.second, step)));
    }
    Builder::Values both = loadFrom(step + Quad);
    both.append(arrived);
    return both;
  });
  Index lane = kernel.thread % kernel.lanes / Quad * Quad + step % Quad;
  for (auto [entry, value] : llvm::zip(expected, ArrayRef(next).drop_front(expected.size())))
    held[entry.first] = b.emit<simt::ShuffleOp>(value, lane);
  return next;
}

Value StepValues::at(Value value, const Site &where, Value given, Value givenValue) {
  site = where, known = givenValue;
  if (prepared.insert(value).second) {
    if (given)
      evaluator->provide(given, [this](const Point &) { return known; });
    for (Value load : loadsOf(value, given))
      evaluator->provide(load, [this, load](const Point &) {
        Site coarse = coarsen(load, site);
        Value early = held.lookup(keyOf(load, coarse));
        return early ? early : loader.at(load, pointOf(coarse, step));
      });
  }
  return evaluator->at(value, pointOf(site, step));
}

} // namespace kgen
