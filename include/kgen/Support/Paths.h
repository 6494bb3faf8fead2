// Paths that the environment gives.
#pragma once

#include <string>

namespace kgen {

/// The variable's value, with a leading `~` or `~user` expanded. Empty if it is not set.
std::string pathFromEnvironment(const char *variable);

/// `TMPDIR` or the system's folder. It may hold '%', which LLVM's makers of temporary files take
/// for a place to put a random digit.
std::string temporaryFolder();

} // namespace kgen
