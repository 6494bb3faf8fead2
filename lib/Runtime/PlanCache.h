// Gets a plan from disk, from a bundle or from the compiler, under its tuned schedule if it has
// one.
#pragma once

#include "KernelCompiler.h"

#include "kgen/Runtime/Options.h"
#include "kgen/Runtime/Plan.h"

namespace kgen {

/// What a plan is made for.
struct Site {
  static Site of(Device &device);

  Target target;
  bool emulated = false;
  /// Whose tuned results apply; empty for none.
  std::string model;
  /// Throws ToolchainError if there is no compiler.
  std::function<std::shared_ptr<const KernelCompiler>()> compiler;
};

/// A site with no device.
Site siteFor(const TargetChoice &choice);

CompileOptions compileOptionsOf(const Options &options);

/// The specs of a call, and its options but for the target, as text.
std::string describeCall(const Op &op, const Binding &binding, const Options &options);

/// Names the tuned result for a call on a model of GPU.
std::string tunedKeyOf(const Op &op, const Binding &binding, const Options &options,
                       const Site &site);

/// `device` is null for a plan that is only to be inspected.
std::shared_ptr<const Plan> obtainPlan(const Op &op, const Binding &binding, const Options &options,
                                       const Site &site, Device *device);

} // namespace kgen
