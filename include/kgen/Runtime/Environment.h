// What the embedding program may tell the runtime about its surroundings.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace kgen {

/// The folders searched for NVRTC, HIPRTC and the HIP runtime, in order; they may hold `*`. At
/// first: those that the environment names, then the usual install places.
std::vector<std::string> libraryFolders();
void setLibraryFolders(std::vector<std::string> folders);

struct Warning {
  std::string message;
  /// It is about a slow plan.
  bool isPerformance = false;
};

/// Takes over warnings, which otherwise go to standard error. `handler` is called on any thread.
void setWarningHandler(std::function<void(const Warning &)> handler);

/// A digest of the sources that this build of kgen was made from.
const char *buildId();

/// Forgets the plans and kernels held in memory, the statistics and which warnings were given, as
/// a new process would. Kernels that were loaded on a device stay there.
void resetRuntime();

} // namespace kgen
