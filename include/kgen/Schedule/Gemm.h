// Schedules for GEMMs.
//
// A block computes a BM x BN tile, BK elements of K at a time. GEMMs with the same first operand
// share the tile: each has an equal part of its columns, so one thread ends up with all their
// accumulators at the same (m, n), and an epilogue that combines them needs no exchange.
#pragma once

#include "kgen/Analysis/Packed.h"
#include "kgen/Schedule/Problem.h"
#include "kgen/Target/MatrixInstruction.h"

namespace kgen {

void offerGemm(const Problems &problems, const Settings &settings, const Schedule &given,
               Contest &contest);

/// `axes` in the order in which an operand's largest load has them in memory.
Axes orderFor(Value operand, ArrayRef<Value> axes);
Refusal checkShared(int64_t bytes, const Target &target);

/// For a kind that uses tensor cores.
MatrixInstruction::Form formOf(Kind kind);
/// Null where the target has no such instruction for the operands' types.
const MatrixInstruction *instructionFor(const Gemm &gemm, const Settings &settings,
                                        const Schedule &schedule);

/// Whether the target's tensor cores take operands of these types. f32 may be taken as tf32.
bool hasInstruction(DType a, DType b, const Target &target);
/// Whether they take the operands as they are, in 16 bits or fewer.
bool hasNarrowInstruction(const Gemm &gemm, const Target &target);

/// Whether TMA can load an operand for some tile, with the sum running over `depth` in that order.
bool isFetchable(const Access &operand, ArrayRef<Value> rows, ArrayRef<Value> depth);

/// Whether an operand's largest load is contiguous along `rows`, and so not along K.
bool runsAlong(Value operand, ArrayRef<Value> rows);

/// Whether an operand is a plain load of `element`s, in aligned runs of 16 bytes along `axes`.
bool isCopyable(Value operand, Type element, ArrayRef<Value> axes);

/// Whether a tensor lists an operand's rows, and cp.async can load those along `depth`, which has
/// the axes of the sum in some order.
bool isGathered(const Gemm &gemm, Value operand, ArrayRef<Value> depth);

/// The dimensions of a GEMM's layout, in order. Only a chain has the last.
enum GemmDim : uint8_t { BatchDim, MDim, NDim, KDim, DDim };
inline kg::Role roleOf(GemmDim dim) {
  return std::array{kg::Role::Batch, kg::Role::M, kg::Role::N, kg::Role::K, kg::Role::D}[dim];
}
inline GemmDim dimOf(kg::Role role) {
  return static_cast<GemmDim>(static_cast<int>(role) - static_cast<int>(kg::Role::Batch));
}
Layout gemmLayout(Problem &problem, const Schedule &schedule);

/// Output tiles times the split-K count in this call, with whole clusters along M.
int64_t tileCountOf(const Layout &layout, const Schedule &schedule);

/// Where the batch ends, if its later entries are not needed and the nest has its kernel to itself.
Value batchBoundOf(Problem &problem);

/// The warps, of all tiles, that have a part of one row.
int64_t partialsPerRow(const Gemm &gemm, const Settings &settings, const Schedule &schedule);

/// Every matrix instruction leaves a block of this size in one warp, for a `kg.pool` to reduce.
constexpr int64_t PooledRows = 16, PooledColumns = 2;
inline bool canPool(const Schedule &schedule) {
  return hasField(schedule.kind.value_or(Kind::Plain), Field::ES) && schedule[Field::SK] == 1;
}

/// The sizes that follow from a schedule of kind `fma`, `mma`, `mfma` or `wmma`. Every warp both
/// loads and multiplies.
struct WarpGemm {
  WarpGemm(const MatrixInstruction &instruction, const Gemm &gemm, const Settings &settings,
           const Schedule &schedule);

  /// Whether shared memory holds an operand's tile contiguous along M or N, given whether global
  /// memory does. FMAs read runs of rows, ldmatrix transposes 16-bit elements, and tf32 can be read
  /// a word at a time. All others need runs along K.
  bool isTransposed(bool inGlobalMemory) const;

  const MatrixInstruction &instruction;
  Refusal refusal;
  /// Along M and N: the warps, and the instructions of each for one sum. Further warps only load.
  std::array<int64_t, 2> warps = {1, 1}, repeats = {1, 1};
  /// The terms in a K step, and the instructions along K that one read of fragments feeds.
  int64_t depth = 0, parts = 1;
  /// Tiles in shared memory, and whether the next is prefetched while this one is multiplied.
  int64_t buffers = 1;
  bool prefetches = true;
  /// Each instruction starts from zero, since its fp8 sums are short or need their group's scales.
  bool promotes = false;
  int64_t accumulators = 0, sharedBytes = 0;
};

/// The sizes that follow from a schedule of kind `wgmma`. Warps are specialized: one loads with
/// TMA, and warpgroups of four multiply.
struct WarpgroupGemm {
  /// What all the schedules of a GEMM share, and is slow to find.
  struct Needs {
    explicit Needs(const Gemm &gemm);
    std::optional<Packed> packed;
    /// Whether its codes are looked up in a table.
    bool looksUp = false;
    /// False for a packed operand whose results TMA cannot store, which leaves room for a stage.
    bool stagesStores = true;
  };
  WarpgroupGemm(const MatrixInstruction &instruction, const Gemm &gemm, const Needs &needs,
                const Settings &settings, const Schedule &schedule);
  WarpgroupGemm(const MatrixInstruction &instruction, const Gemm &gemm, const Settings &settings,
                const Schedule &schedule)
      : WarpgroupGemm(instruction, gemm, Needs(gemm), settings, schedule) {}

  /// Each warp stores through two buffers of 16 rows by up to 128 bytes.
  static constexpr int64_t StagingBytes = 2048, BarrierBytes = 1024;
  /// The producer keeps the address of each gathered row in registers.
  static constexpr int64_t MostGathered = 256;

  Refusal refusal;
  int64_t groups = 0, rowsPerGroup = 0;
  /// Bytes of K in one row of a box, which is also the width of the swizzle.
  int64_t swizzle = 0;
  /// The tensor cores' accumulators are added to others after every K step, since their fp8 sums
  /// are short or need their group's scales.
  bool promotes = false;
  /// If there is no room for two sets of all its accumulators, a warpgroup multiplies and promotes
  /// its rows in so many slabs of 64.
  int64_t slabs = 1;
  /// The first operand is packed. Each group of terms in a step then has accumulators
  /// of its own.
  bool decodes = false;
  int64_t partials = 1, firstBytes = 0, tableBytes = 0;
  /// Registers for accumulators and decoded fragments, and the most that there can be.
  int64_t accumulators = 0, room = 0;
  int64_t stageBytes = 0, fixedBytes = 0;
};

/// What a producer does besides starting TMA loads.
enum class Chore : uint8_t { None, FindsKeys, Gathers };

/// With `groups` consumer warpgroups, the registers that each of the producer's threads keeps. They
/// all start with an even share: 168 for 384 threads, 128 for 512, and 96 for 640.
inline int64_t producerRegisters(int64_t groups, Chore chore) {
  return groups > 2 && chore != Chore::Gathers ? 32
                                               : std::array{24, 40, 56}[static_cast<size_t>(chore)];
}
inline int64_t consumerRegisters(int64_t groups, Chore chore) {
  int64_t share = 512 / (groups + 1) / 8 * 8;
  return (share * (groups + 1) - producerRegisters(groups, chore)) / groups / 8 * 8;
}

} // namespace kgen
