#include "kgen/Schedule/Costs.h"

#include <optional>

namespace kgen {

CostConstants CostConstants::of(ChipFamily family) {
  constexpr std::optional<double> Same;
  auto pick = [&](double hopper, std::optional<double> nvidia, std::optional<double> amd,
                  std::optional<double> rdna = std::nullopt) {
    std::array<std::optional<double>, 4> columns = {hopper, nvidia, amd, rdna ? rdna : amd};
    return columns[static_cast<size_t>(family)].value_or(hopper);
  };
  return {
#define KGEN_COST(name, ...) .name = pick(__VA_ARGS__),
#include "kgen/Schedule/Costs.def"
  };
}

const std::map<std::string, double CostConstants::*> &CostConstants::members() {
  static const std::map<std::string, double CostConstants::*> table = {
#define KGEN_COST(name, ...) {#name, &CostConstants::name},
#include "kgen/Schedule/Costs.def"
  };
  return table;
}

} // namespace kgen
