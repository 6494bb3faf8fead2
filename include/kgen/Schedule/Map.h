// Schedules for nests with no major reduction, and the plain last resort.
//
// The threads of the grid are numbered consecutively across blocks, and take the layout's tiles in
// row-major order, so a block may span several rows.
#pragma once

#include "kgen/Schedule/Problem.h"

namespace kgen {

constexpr int64_t PlainThreads = 128;

void offerMap(const Problems &problems, const Settings &settings, const Schedule &given,
              Contest &contest);

Layout mapLayout(Problem &problem, const Schedule &schedule);
/// One thread for each point at which some store writes, with a dimension for each different
/// domain.
Layout plainLayout(Problem &problem);

/// The threads that a map or plain layout needs in this call.
int64_t threadCountOf(const Layout &layout, Kind kind);

} // namespace kgen
