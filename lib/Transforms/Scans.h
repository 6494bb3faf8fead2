// The first step of fusion.
#pragma once

#include "kgen/Analysis/Axes.h"

namespace kgen {

/// Replaces the reductions that are many prefixes or suffixes of one row by `kg.scan`s. The nest
/// may gain temporaries that it both writes and reads, as after a cut.
void formScans(kg::NestOp nest);

} // namespace kgen
