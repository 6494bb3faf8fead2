// Finding and opening the vendors' libraries, none of which kgen links.
#pragma once

#include <string>
#include <vector>

namespace kgen {

/// A shell pattern that matches only `path`.
std::string literalPattern(std::string_view path);

/// The paths that match the shell `pattern`, sorted.
std::vector<std::string> expandPattern(const std::string &pattern);

/// The files in `libraryFolders()` that match one of `names`, best folder first.
std::vector<std::string> findLibraries(const std::vector<std::string> &names);

/// For error messages: "sought <names> in:" and a folder a line.
std::string describeSearch(const std::vector<std::string> &names);

/// The path of a library in this process whose file name starts with `stem`, or "".
std::string findLoadedLibrary(const std::string &stem);

/// Tells one build of a library from another, without loading it and wherever it is installed.
std::string fingerprintOf(const std::string &path);

/// A library that stays open as long as the process.
class SharedLibrary {
public:
  /// Throws ToolchainError.
  explicit SharedLibrary(std::string path);

  /// Null if the library lacks it.
  void *lookup(const char *name) const;

  /// Sets the function pointer `to`. Throws ToolchainError if the library lacks it.
  template <typename Function> void bind(Function *&to, const char *name) const {
    to = reinterpret_cast<Function *>(require(name));
  }

private:
  void *require(const char *name) const;

  std::string path;
  void *handle;
};

} // namespace kgen
