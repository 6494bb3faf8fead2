// The fitted constants of the cost models, for one chip family.
#pragma once

#include "kgen/Target/Target.h"

#include <map>

namespace kgen {

struct CostConstants {
  static CostConstants of(ChipFamily family);
  /// Every constant, by its name.
  static const std::map<std::string, double CostConstants::*> &members();

#define KGEN_COST(name, ...) double name = 0;
#include "kgen/Schedule/Costs.def"
};

} // namespace kgen
