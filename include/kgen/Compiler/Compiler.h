// From a bound op to launches and source text. Nothing here needs MLIR, a GPU or a vendor library.
#pragma once

#include "kgen/Frontend/Program.h"
#include "kgen/Target/Launch.h"
#include "kgen/Target/Target.h"

#include <functional>

namespace kgen {

struct CostConstants;

struct CompileOptions {
  /// Schedule fields that override the clause and the cost model; one part per group, joined by
  /// "+".
  std::string config;
  /// Lets f32 GEMMs run on tensor cores as tf32.
  bool tf32 = false;
  /// Keeps the order of each row's sums independent of the number of rows.
  bool batchInvariant = false;
  /// Accumulates fp8 GEMMs in the tensor cores alone, which keep fewer bits than f32.
  bool fp8FastAccumulate = false;
  /// Multiprocessors that schedules leave out of their plans.
  int smMargin = 0;
  /// A tuned result, which ranks below the config and the clause. It may lack its later parts.
  std::string tuned;
};

/// A kernel that is scheduled but not yet generated, so that a cache hit costs no code generation.
struct KernelDraft {
  /// Op, types, layouts, compiled-in sizes, target and schedule, in letters, digits, '_', '-' and
  /// '.'; at most 180 of them.
  std::string label;
  /// Text that, with the target and kgen's build, decides the source. It holds no dynamic size.
  std::string identity;
  /// This kernel's part of the config string.
  std::string config;
  Launch launch;
  /// Runs the rest of the pipeline. Safe to call on any thread, beside other kernels' calls.
  std::function<KernelSource()> generate;
  /// Its cache entry's name, for a draft that comes from a stored plan and has no `identity`.
  std::string key;
};

enum class Description : uint8_t { Ir, Explanation };

struct PlanDraft {
  /// In launch order. No kernel has an empty grid.
  std::vector<KernelDraft> kernels;
  std::string config;
  /// Prints the scheduled IR, or what each kernel does and what would make it faster.
  std::function<std::string(Description)> describe;
  /// Empty unless the plan is several times slower than it need be.
  std::string warning;
  /// Scratch memory for one call, aligned to 256 bytes. It need not be cleared.
  int64_t workspaceBytes = 0;
  /// The slots (result, parameter) that may be the very same view of memory.
  std::vector<std::pair<int, int>> inPlace;
};

/// The target without the multiprocessors that `smMargin` leaves free.
Target usablePartOf(Target target, const CompileOptions &options);

/// Runs the pipeline as far as tiling. Throws CompileError, or ValueError for a bad config.
/// Safe to call from several threads.
PlanDraft draftPlan(const Op &op, const Binding &binding, const Target &target,
                    const CompileOptions &options);

/// The schedules that the cost model considers for the first kernel that `options.tuned` has no
/// part for, the cheapest first. Empty if there is no such kernel.
std::vector<std::string> rankSchedules(const Op &op, const Binding &binding, const Target &target,
                                       const CompileOptions &options);

/// The cost model as a function of its constants, for fitting them. It gives the cost of each of
/// some complete schedules of the first kernel: infinity if it is refused, and 0 for a kind with no
/// model. Only costs of one kind compare.
using Pricer = std::function<std::vector<double>(const CostConstants &)>;
Pricer pricerFor(const Op &op, const Binding &binding, const Target &target,
                 const CompileOptions &options, const std::vector<std::string> &schedules);

} // namespace kgen
