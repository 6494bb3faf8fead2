#include "kgen/Schedule/Problem.h"

using namespace mlir;

namespace kgen {

Layout layoutOf(kg::NestOp nest) {
  Layout layout;
  for (auto tile : nest.getOps<kg::TileOp>())
    layout.push_back({tile.getRole(), Axes(tile.getAxes()), static_cast<int64_t>(tile.getBlocks()),
                      static_cast<int64_t>(tile.getUnroll()),
                      static_cast<int64_t>(tile.getThreads()),
                      static_cast<int64_t>(tile.getVector())});
  return layout;
}

Settings::Settings(Operation *op) {
  auto module = isa<ModuleOp>(op) ? cast<ModuleOp>(op) : op->getParentOfType<ModuleOp>();
  target = kg::targetOf(module);
  costs = CostConstants::of(target.family);
  tf32 = module->hasAttr(kg::Tf32Key);
  batchInvariant = module->hasAttr(kg::BatchInvariantKey);
  fastAccumulate = module->hasAttr(kg::FastAccumulateKey);
}

Problems problemsOf(kg::GroupOp group) {
  Problems problems;
  for (kg::NestOp nest : group.getNests())
    problems.push_back(std::make_unique<Problem>(nest));
  return problems;
}

FailureOr<Schedule> scheduleOf(kg::GroupOp group) {
  Schedule schedule = group.getSchedule() ? group.getScheduleAttr().getValue() : Schedule();
  if (!schedule.kind || group.getNests().empty())
    return group.emitOpError(
        "needs a nest and a complete schedule; run kgen-choose-schedule first");
  return schedule;
}

Kind kindOf(const Problems &problems, size_t index, const Schedule &schedule) {
  Kind kind = schedule.kind.value_or(Kind::Plain);
  Family family = problems[index]->structure.family;
  if (index == 0 || isGemm(kind) || kind == Kind::Plain)
    return kind;
  return family == Family::Map ? Kind::Map : Kind::Plain;
}

void Contest::offer(const Schedule &schedule, double cost) {
  if (wantsAll)
    offers.emplace_back(cost, schedule);
  if (!best || cost < bestCost) {
    best = schedule;
    bestCost = cost;
  }
}

void Contest::refuse(Refusal reason) {
  if (refusal.empty())
    refusal = std::move(reason);
}

} // namespace kgen
