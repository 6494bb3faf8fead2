#include "kgen/Support/Paths.h"

#include "llvm/ADT/SmallString.h"
#include "llvm/Support/FileSystem.h"

#include <cstdlib>

namespace kgen {

std::string pathFromEnvironment(const char *variable) {
  const char *value = std::getenv(variable);
  llvm::SmallString<256> path;
  llvm::sys::fs::expand_tilde(value ? value : "", path);
  return std::string(path);
}

std::string temporaryFolder() {
  for (const char *variable : {"TMPDIR", "TMP", "TEMP", "TEMPDIR"})
    if (std::string folder = pathFromEnvironment(variable); !folder.empty())
      return folder;
  return "/tmp";
}

} // namespace kgen
