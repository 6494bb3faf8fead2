// One call of an op, as a tuner needs it: its candidate schedules, and a plan for any of them.
#pragma once

#include "kgen/Runtime/Options.h"
#include "kgen/Runtime/Plan.h"

namespace kgen {

/// A device, described so that a process which never opens it can compile for it.
struct Destination {
  static Destination of(Device &device);

  /// A chip, or "emu:" and a chip.
  std::string target;
  /// The first of its `CardFigures`; the chip's row gives the others. With no device, this and the
  /// two texts are empty.
  std::vector<int> card;
  std::string model, compiler;
};

/// A `schedule` here takes the place of a tuned result. The cost model chooses for the kernels
/// after its last part.
struct Workload {
  /// The schedules for the kernel after those of `schedule`, the likeliest first.
  std::vector<std::string> candidates(const std::string &schedule) const;
  Pricer pricer(const std::vector<std::string> &schedules) const;
  PlanDraft draft(const std::string &schedule) const;
  /// Its kernels go to the cache, but the plan does not. `device` may be null.
  std::shared_ptr<const Plan> plan(const std::string &schedule, Device *device) const;
  /// Puts in the cache the plan that a call would now get.
  void storePlan() const;

  /// The name of its tuned result, and its specs and options as text.
  std::string key() const;
  std::string describe() const;

  Op op;
  Binding binding;
  Options options;
  Destination destination;
};

/// Makes every op plan its calls anew, so that they see the latest tuned results.
void forgetPlans();

} // namespace kgen
