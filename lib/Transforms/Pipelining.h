// The two ways to overlap a tile program's loads with its matrix instructions.
#pragma once

#include "kgen/Dialect/Tile.h"
#include "kgen/Schedule/Gemm.h"

namespace kgen {

/// A program as `kgen-select-mma` leaves it: a loop that stages its operands and multiplies them.
struct SerialProgram {
  /// Empty for any other program.
  static std::optional<SerialProgram> match(tile::ProgramOp program);

  const MatrixInstruction &instruction() {
    return *MatrixInstruction::named(slices[0].getInstructionAttr().strref());
  }

  tile::ProgramOp program;
  tile::LoopOp loop;
  SmallVector<tile::StageOp> stages;
  /// One for each slice of a K step.
  SmallVector<tile::MmaOp> slices;
  tile::StoreOp store;
  Gemm gemm;
};

/// Every warp loads, with cp.async or through registers, some steps ahead of what it multiplies.
void pipelineInSoftware(SerialProgram serial, const Schedule &schedule);

/// A producer starts TMA loads as stages fall empty, and consumers run wgmma as they fill.
void specializeWarps(SerialProgram serial, const Schedule &schedule);
/// Gives `store` a buffer for each tensor map that the nest stores through.
void stageStores(mlir::ImplicitLocOpBuilder &b, tile::StoreOp store, int64_t warps);

/// Either of those, for a chain. Fails if the program is not as `kgen-select-mma` leaves it.
mlir::LogicalResult pipelineChain(tile::ProgramOp program, const Schedule &schedule);

} // namespace kgen
