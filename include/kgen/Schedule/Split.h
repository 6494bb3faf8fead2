// Splits reductions between two launches.
#pragma once

#include "kgen/Schedule/Problem.h"

namespace kgen {

/// Leaves in the nest only `reductions`, each saving the given number of partials per kept point.
/// The rest moves to a new group after it, together with the group's other nests, and merges the
/// partials. The partials of a point are contiguous if many threads are to merge them, and else far
/// apart.
void splitBetweenLaunches(Problem &problem, ArrayRef<kg::ReduceOp> reductions, int64_t partials,
                          bool sideBySide);

/// The same for a chain. The new group has no `kg.merge`: short reductions over the partials join
/// them, by the rule that joins the steps of the chain's loop.
void splitChain(Problem &problem, int64_t partials);

/// The variance whose state holds that of `mean` too, if `ops` have one.
Operation *varianceBeside(Operation *mean, ArrayRef<Operation *> ops);

} // namespace kgen
