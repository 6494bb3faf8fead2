// The part of `kg.group`'s verifier that checks a chain's tile programs against the chain.
#pragma once

#include "kgen/Schedule/Problem.h"

namespace kgen {

mlir::LogicalResult verifyChainPrograms(Problem &problem);

} // namespace kgen
