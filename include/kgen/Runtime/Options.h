// The options of a call, and names, in forms that compare by address.
#pragma once

#include "kgen/Target/Target.h"

#include <optional>
#include <string>
#include <string_view>

namespace kgen {

/// An interned string. It lives as long as the process.
using Symbol = const std::string *;
Symbol intern(std::string_view text);

/// CompileOptions and a target. A field that is unset takes its default.
struct Options {
  /// A chip, or "emu:" and a chip.
  std::optional<std::string> target;
  std::optional<std::string> config;
  std::optional<bool> tf32;
  std::optional<bool> batchInvariant;
  std::optional<bool> fp8FastAccumulate;
  std::optional<int> smMargin;

  /// These options, with the unset ones taken from `outer`.
  Options over(const Options &outer) const;
  auto operator<=>(const Options &) const = default;
};

/// The one lasting copy of `options`. Throws ValueError for an unknown target or a negative margin.
const Options *intern(const Options &options);

/// What the `target` option says.
struct TargetChoice {
  Target target;
  bool emulated = false;
};

/// Throws ValueError, listing the known targets.
TargetChoice parseTargetChoice(std::string_view name);

} // namespace kgen
