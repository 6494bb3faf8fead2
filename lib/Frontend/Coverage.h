// Which elements of an output or temporary have been written.
#pragma once

#include "Ast.h"

namespace kgen::ast {

/// The checker and the instantiator both use this: the first knows only the constant extents, and
/// so finds only what is wrong at every size.
class Coverage {
public:
  /// For each subscript, a constant or All. An empty region is the whole tensor.
  using Region = std::vector<int64_t>;
  static constexpr int64_t All = -1, Unknown = -1;

  static Region regionOf(const Expr &access);

  /// `extents` has one entry per subscript, which may be Unknown.
  Coverage(std::string name, std::vector<int64_t> extents)
      : name(std::move(name)), extents(std::move(extents)) {}

  /// Each of these throws CompileError at `loc` if the access breaks the rules.
  void write(Region region, Loc loc);
  void read(Region region, Loc loc) const;
  void requireComplete(Loc loc) const;

private:
  /// Narrows `region`, from `axis` on, to a part that none of `candidates` holds.
  bool findGap(Region &region, size_t axis, const std::vector<const Region *> &candidates) const;
  std::optional<std::string> gapIn(Region region) const;

  std::string name;
  std::vector<int64_t> extents;
  std::vector<std::pair<Region, Loc>> writes;
};

} // namespace kgen::ast
