// An op compiled for one signature: its kernels, and how to launch them.
#pragma once

#include "kgen/Compiler/Compiler.h"
#include "kgen/Runtime/Device.h"

namespace kgen {

/// Empty if the tensor has no element. Throws ValueError if it does not fit in memory.
ByteRange byteRangeOf(const TensorSpec &tensor);

/// Immutable, and safe to run from several threads at once.
class Plan {
public:
  /// Takes the kernels of `draft` from the cache, compiling in parallel those that it lacks, and
  /// loads them on `device`. With no device the plan can be inspected but not run.
  Plan(const Op &op, Binding binding, PlanDraft draft, const Target &target,
       const KernelCompiler &compiler, Device *device);

  const Binding &binding() const { return bound; }
  const std::string &config() const { return schedule; }
  /// These are empty for a plan that has a device: many of those are kept.
  std::string ir() const { return describe ? describe(Description::Ir) : ""; }
  std::string explain() const { return describe ? describe(Description::Explanation) : ""; }
  const std::vector<std::shared_ptr<const Kernel>> &kernels() const { return compiled; }
  int64_t workspaceBytes() const { return scratchBytes; }
  Device *device() const { return runner; }

  /// Enqueues the kernels on `stream`. The spans are indexed by slot: parameters, then results.
  /// `workspace` must be this call's alone until the kernels end. Throws ValueError or TypeError,
  /// before any launch, for a scalar that does not fit and for tensors that overlap.
  void run(std::span<void *const> tensors, std::span<const Scalar> scalars, void *workspace,
           void *stream) const;
  /// Throws what `run` would for these arguments, and launches nothing.
  void check(std::span<void *const> tensors, std::span<const Scalar> scalars) const;

private:
  const TensorSpec *specAt(size_t slot) const;
  const std::string &nameAt(size_t slot) const;
  void checkOverlaps(std::span<void *const> tensors) const;
  void checkScalars(std::span<const Scalar> scalars) const;

  Op op;
  Binding bound;
  std::string schedule;
  std::function<std::string(Description)> describe;
  int64_t scratchBytes;
  std::vector<std::pair<int, int>> inPlace;
  Device *runner;

  std::vector<std::shared_ptr<const Kernel>> compiled;
  std::vector<Launch> launches;
  std::vector<const void *> loaded;

  std::vector<Access> accesses;
  /// The pairs of slots that must not overlap; the first of each is written.
  std::vector<std::pair<int, int>> hazards;
  std::vector<ScalarArgument> integerScalars;
};

} // namespace kgen
