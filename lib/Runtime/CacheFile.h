// The cache on disk: one file an entry, written aside and renamed into place, with no locks.
#pragma once

#include "kgen/Runtime/Cache.h"

#include <optional>

namespace kgen {

/// The entry for `key`, if there is a sound one. A fault is a warning.
std::optional<Kernel> readEntry(const std::string &key);

/// A fault is a warning.
void writeEntry(const Kernel &kernel);

} // namespace kgen
