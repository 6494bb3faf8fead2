#include "Coverage.h"

#include <algorithm>

namespace kgen::ast {

Coverage::Region Coverage::regionOf(const Expr &access) {
  Region region;
  for (const Expr &subscript : access.operands)
    region.push_back(subscript.kind == Expr::Kind::Integer ? subscript.integer : All);
  return region;
}

void Coverage::write(Region region, Loc loc) {
  region.resize(extents.size(), All);
  auto meet = [](int64_t a, int64_t b) { return a == All || b == All || a == b; };
  for (const auto &[earlier, place] : writes)
    if (std::ranges::equal(earlier, region, meet))
      fail(loc, "this writes elements of " + quote(name) + " that line " +
                    std::to_string(place.line) + " already wrote");
  writes.emplace_back(std::move(region), loc);
}

void Coverage::read(Region region, Loc loc) const {
  if (auto gap = gapIn(std::move(region)))
    fail(loc, *gap + " is read before it is written");
}

void Coverage::requireComplete(Loc loc) const {
  if (auto gap = gapIn({}))
    fail(loc, *gap + " is never written");
}

bool Coverage::findGap(Region &region, size_t axis,
                       const std::vector<const Region *> &candidates) const {
  if (candidates.empty())
    return true;
  if (axis == region.size())
    return false;
  int64_t asked = region[axis];
  std::set<int64_t> values = {asked};
  if (asked == All) {
    // The constants that no write names are all alike, so one stands for them.
    for (const Region *candidate : candidates)
      values.insert((*candidate)[axis]);
    if (values.size() > 1) {
      values.erase(All);
      int64_t other = 0;
      while (values.contains(other))
        ++other;
      if (other < std::max(extents[axis], *values.rbegin()))
        values.insert(other);
    }
  }
  for (int64_t value : values) {
    std::vector<const Region *> remaining;
    for (const Region *candidate : candidates)
      if ((*candidate)[axis] == All || (*candidate)[axis] == value)
        remaining.push_back(candidate);
    region[axis] = value;
    if (findGap(region, axis + 1, remaining))
      return true;
  }
  region[axis] = asked;
  return false;
}

std::optional<std::string> Coverage::gapIn(Region region) const {
  if (writes.empty())
    return quote(name);
  region.resize(extents.size(), All);
  std::vector<const Region *> candidates;
  candidates.reserve(writes.size());
  for (const auto &write : writes)
    candidates.push_back(&write.first);
  if (!findGap(region, 0, candidates))
    return std::nullopt;
  std::string subscripts;
  for (int64_t value : region)
    subscripts += (subscripts.empty() ? "" : ", ") + (value == All ? ":" : std::to_string(value));
  return quote(name + "[" + subscripts + "]");
}

} // namespace kgen::ast
