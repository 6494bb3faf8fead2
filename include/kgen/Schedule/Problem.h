// What a schedule is chosen for, and the layout that it gives.
//
// A layout is a list of dimensions. Each flattens some axes, and writes a flat position in the
// mixed-radix digits (step, block, unroll, thread, vector). Take 320 channels in groups of 20 by
// 1024 pixels, as `V8_U4_TX40_TY8_SP32_CL1_columns`:
//
//   swept [pixel]           blocks 32, unroll 4, threads 8     1024 = 32 * 4 * 8, so one step
//   slab  [group, channel]  threads 40, vector 8               320 = 40 * 8, so one block
//
// Thread 41 of block 2 is (1, 1): it has pixels 65, 73, 81 and 89, and channels 8 to 15. Nothing
// needs to be a power of two, and a vector may straddle two groups of channels.
#pragma once

#include "kgen/Analysis/Structure.h"
#include "kgen/Schedule/Costs.h"
#include "kgen/Target/Schedule.h"
#include "kgen/Target/Target.h"

namespace kgen {

/// A `kg.tile` op as plain data.
struct Dim {
  int64_t tile() const { return unroll * threads * vector; }
  /// Blocks along it in this call.
  int64_t blockCount() const { return blocks ? blocks : llvm::divideCeil(countOf(axes), tile()); }

  kg::Role role = kg::Role::Parallel;
  Axes axes;
  int64_t blocks = 0, unroll = 1, threads = 1, vector = 1;
};

using Layout = SmallVector<Dim, 4>;

/// The `kg.tile` ops of a nest.
Layout layoutOf(kg::NestOp nest);

/// Attributes of a module: a tuned result, and an array in which `kgen-choose-schedule` is to rank
/// the schedules for the first kernel that the result has no part for.
constexpr llvm::StringLiteral TunedKey = "kg.tuned", CandidatesKey = "kg.candidates";

/// What the attributes of the module around an op ask for.
struct Settings {
  explicit Settings(Operation *op);

  Target target;
  CostConstants costs;
  bool tf32, batchInvariant, fastAccumulate;
};

/// About how many instructions a scalar op takes. A reduction counts for one element.
int instructionsFor(Operation *op);
/// Whether an op's result is worth keeping in a register rather than computing again.
bool isCostly(Operation *op);

/// A nest with what is known about it.
struct Problem {
  explicit Problem(kg::NestOp nest) : nest(nest), structure(Structure::of(nest, free)) {}

  kg::NestOp nest;
  FreeAxes free;
  Structure structure;
};

/// The nests of a group, of which the first decides the family.
using Problems = std::vector<std::unique_ptr<Problem>>;
Problems problemsOf(kg::GroupOp group);

/// The schedule of a group; failure, with an error, if it has none.
mlir::FailureOr<Schedule> scheduleOf(kg::GroupOp group);

/// The kind of schedule that the group's `index`th nest runs under.
Kind kindOf(const Problems &problems, size_t index, const Schedule &schedule);

/// Completes the verifiers of `kg.nest` and `kg.group`.
void registerAnalysisVerifier(mlir::DialectRegistry &registry);

/// Keeps the cheapest schedule offered, or else the first refusal.
class Contest {
public:
  void offer(const Schedule &schedule, double cost);
  void refuse(Refusal reason);

  /// Set by a caller that wants every candidate, not just those that could win.
  bool wantsAll = false;
  /// With `wantsAll`, every offer and its cost.
  std::vector<std::pair<double, Schedule>> offers;
  std::optional<Schedule> best;
  double bestCost = 0;
  Refusal refusal;
};

} // namespace kgen
