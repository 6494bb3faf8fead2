// What another process needs to make the same op.
#pragma once

#include "kgen/Frontend/Program.h"

namespace kgen {

struct Origin {
  /// The path and text of the program's file, then of all that it imports.
  std::vector<std::pair<std::string, std::string>> files;
  std::string name;
  /// Empty, unless the op is the gradient of the one called `name`.
  std::vector<std::string> wrt, saved;
};

Origin originOf(const Op &op);

} // namespace kgen
