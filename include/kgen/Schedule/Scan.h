// Schedules for the nests that have a `kg.scan`.
//
// In `rows`, TX threads scan each row together, and a block has TY such teams. In `columns`, each
// of a block's TX threads scans a vector of neighbouring rows by itself. Either takes U vectors in
// a step, and each segment of the axis has blocks of its own.
#pragma once

#include "kgen/Schedule/Problem.h"

namespace kgen {

/// Whether the data that `value` is made from calls for `columns`, in a scan along `axis`.
bool scansColumns(Value value, Value axis, const Settings &settings);

void offerScan(Problem &problem, const Settings &settings, const Schedule &given, Contest &contest);

/// A parallel dimension, and the swept one.
Layout scanLayout(Problem &problem, const Schedule &schedule);

/// In this call.
int64_t segmentCountOf(kg::ScanOp scan);

} // namespace kgen
