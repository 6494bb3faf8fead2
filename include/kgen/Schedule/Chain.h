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

/// Why a complete schedule cannot run a chain, whatever its dynamic sizes.
Refusal refusalOf(const Chain &chain, const Schedule &schedule, const Target &target);

/// The bytes in a row of the boxes that make up a tile `width` elements wide.
int64_t rowBytesFor(int64_t width);
/// A box for each operand, or none at all if TMA cannot load one of them.
SmallVector<Box> operandBoxes(const Chain &chain, const Layout &layout);

} // namespace kgen
