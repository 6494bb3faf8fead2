// Schedules for GEMMs.
//
// A block computes a BM x BN tile, BK elements of K at a time. GEMMs with the same first operand
// share the tile: each has an equal part of its columns, so one thread ends up with all their
// accumulators at the same (m, n), and an epilogue that combines them needs no exchange.
#pragma once

#include "kgen/Schedule/Problem.h"
#include "kgen/Target/MatrixInstruction.h"

namespace kgen {

void offerGemm(const Problems &problems, const Settings &settings, const Schedule &given,
               Contest &contest);

/// Null for `fma`, and where the target has no such instruction for the operands' types.
const MatrixInstruction *instructionFor(const Gemm &gemm, const Settings &settings,
                                        const Schedule &schedule);

/// Whether the target's tensor cores take the operands as they are, in 16 bits or fewer.
bool hasNarrowInstruction(const Gemm &gemm, const Target &target);

/// Whether TMA can load an operand for some tile, with the sum running over `depth` in that order.
bool isFetchable(const Access &operand, ArrayRef<Value> rows, ArrayRef<Value> depth);

/// The dimensions of a GEMM's layout, in order.
enum GemmDim : uint8_t { BatchDim, MDim, NDim, KDim };
Layout gemmLayout(Problem &problem, const Schedule &schedule);

/// Output tiles times the split-K count in this call, with whole clusters along M.
int64_t tileCountOf(const Layout &layout, const Schedule &schedule);

/// The sizes that follow from a schedule of kind `fma`, `mma` or `mfma`. Every warp both loads and
/// multiplies.
struct WarpGemm {
  WarpGemm(const Gemm &gemm, const Settings &settings, const Schedule &schedule);

  Refusal refusal;
  MatrixInstruction instruction;
  /// The instruction's rows run along N, so that a lane's results are neighbours in the output.
  bool swapped = false;
  /// The instruction's extent along M and N, and the warps along each. Further warps only load.
  int64_t stepM = 0, stepN = 0, warpsM = 1, warpsN = 1;
  /// Tiles in shared memory, and whether the next is prefetched while this one is multiplied.
  int64_t buffers = 1;
  bool prefetches = true;
  int64_t sharedBytes = 0;
};

/// The sizes that follow from a schedule of kind `wgmma`. Warps are specialized: one loads with
/// TMA, and warpgroups of four multiply.
struct WarpgroupGemm {
  WarpgroupGemm(const MatrixInstruction &instruction, const Settings &settings,
                const Schedule &schedule);

  /// Each warp stores through two buffers of 16 rows by up to 128 bytes.
  static constexpr int64_t StagingBytes = 2048, BarrierBytes = 1024;

  Refusal refusal;
  int64_t groups = 0, rowsPerGroup = 0;
  /// Bytes of K in one row of a box, which is also the width of the swizzle.
  int64_t swizzle = 0;
  /// The tensor cores' fp8 accumulators are added to f32 ones after every K step.
  bool promotes = false;
  int64_t accumulators = 0, stageBytes = 0, fixedBytes = 0;
};

} // namespace kgen
