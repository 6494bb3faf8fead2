#include "kgen/Runtime/Workload.h"

#include "PlanCache.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/STLExtras.h"

namespace kgen {
namespace {

Site siteAt(const Destination &destination) {
  Site site = siteFor(parseTargetChoice(destination.target));
  if (destination.model.empty())
    return site;
  site.model = destination.model;
  for (auto [figure, value] : llvm::zip(llvm::make_second_range(CardFigures), destination.card))
    site.target.*figure = value;
  // The newest NVRTC may be too new for the device's driver.
  if (!site.emulated && site.target.backend == Backend::Cuda)
    site.compiler = [target = site.target, wanted = destination.compiler] {
      for (int driverVersion : {0, 12000})
        for (bool ptx : {false, true})
          if (auto found = findNvrtc(target, driverVersion, ptx); found->identity() == wanted)
            return found;
      return findNvrtc(target, /*driverVersion=*/12000);
    };
  return site;
}

CompileOptions withSchedule(const Options &options, const std::string &schedule) {
  CompileOptions settings = compileOptionsOf(options);
  settings.tuned = schedule;
  return settings;
}

} // namespace

Destination Destination::of(Device &device) {
  Site site = Site::of(device);
  std::vector<int> card;
  for (int Card::*figure : llvm::make_second_range(CardFigures))
    card.push_back(site.target.*figure);
  return {(site.emulated ? "emu:" : "") + site.target.name, card, site.model,
          site.compiler()->identity()};
}

std::vector<std::string> Workload::candidates(const std::string &schedule) const {
  return rankSchedules(op, binding, siteAt(destination).target, withSchedule(options, schedule));
}

Pricer Workload::pricer(const std::vector<std::string> &schedules) const {
  return pricerFor(op, binding, siteAt(destination).target, compileOptionsOf(options), schedules);
}

PlanDraft Workload::draft(const std::string &schedule) const {
  return draftPlan(op, binding, siteAt(destination).target, withSchedule(options, schedule));
}

std::shared_ptr<const Plan> Workload::plan(const std::string &schedule, Device *device) const {
  Site site = device ? Site::of(*device) : siteAt(destination);
  return std::make_shared<Plan>(
      op, binding, draftPlan(op, binding, site.target, withSchedule(options, schedule)),
      site.target, *site.compiler(), device);
}

void Workload::storePlan() const { obtainPlan(op, binding, options, siteAt(destination), nullptr); }

std::string Workload::key() const { return tunedKeyOf(op, binding, options, siteAt(destination)); }

std::string Workload::describe() const { return describeCall(op, binding, options); }

} // namespace kgen
