// Schedules for chains of GEMMs.
//
// They are spelled as the second GEMM's: a block has BM rows and all BN columns, and takes BK keys
// in each step. SK splits the keys between blocks. Warps divide only the rows, so that scores never
// leave their lane on the way from one GEMM to the next.
#pragma once

#include "kgen/Schedule/Box.h"

namespace kgen {

void offerChain(Problem &problem, const Settings &settings, const Schedule &given,
                Contest &contest);

/// Null unless the target has an instruction of this kind whose results can be its next operand.
const MatrixInstruction *chainInstructionFor(Kind kind, Type element, const Target &target);
bool canRunChains(const Target &target, Type element);

/// Has all five `GemmDim`s.
Layout chainLayout(Problem &problem, const Schedule &schedule);
/// `NDim` or `DDim`.
GemmDim dimOf(const Chain &chain, const Chain::Link &link);

/// What a block holds under a schedule whose kind the target has.
struct ChainBlock {
  ChainBlock(const Chain &chain, const Schedule &schedule, const Target &target);

  /// The columns of the first GEMMs' operands, and those of the second ones' results.
  int64_t resident = 0, sums = 0;
  /// For one thread: its accumulators, all the registers that it needs, and those that it can have.
  int64_t accumulators, registers, room;
  /// On wgmma, whether there are the registers to map one step's scores while the second GEMMs of
  /// the step before run.
  bool overlaps = false;
  /// On wgmma, 2 if there is the shared memory to load the next tile's rows during this one.
  int64_t residentStages = 1;
  int64_t sharedBytes;
};

/// Why a complete schedule cannot run a chain, whatever its dynamic sizes.
Refusal refusalOf(const Chain &chain, const Schedule &schedule, const Target &target);

/// The bytes in a row of the boxes that make up a tile `width` elements wide.
int64_t rowBytesFor(int64_t width);
/// A box for each operand, or none at all if TMA cannot load one of them.
SmallVector<Box> operandBoxes(const Chain &chain, const Layout &layout);

} // namespace kgen
