#include "SharedLibrary.h"

#include "kgen/Runtime/Environment.h"
#include "kgen/Support/Error.h"
#include "kgen/Support/Paths.h"
#include "kgen/Support/Process.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/xxhash.h"

#include <dlfcn.h>
#include <fstream>
#include <glob.h>
#include <link.h>
#include <mutex>

namespace kgen {
namespace {

std::vector<std::string> defaultFolders() {
  std::vector<std::string> folders;
  if (const char *path = std::getenv("LD_LIBRARY_PATH"))
    for (llvm::StringRef folder : llvm::split(path, ':'))
      if (!folder.empty())
        folders.push_back(folder.str());
  for (auto [variable, folder] : {std::pair{"CUDA_HOME", "/lib64"},
                                  {"CUDA_PATH", "/lib64"},
                                  {"ROCM_PATH", "/lib"},
                                  {"CONDA_PREFIX", "/lib"}})
    if (std::string root = pathFromEnvironment(variable); !root.empty())
      folders.push_back(literalPattern(root) + folder);
  folders.insert(folders.end(), {"/usr/local/cuda/lib64", "/usr/local/cuda-*/lib64",
                                 "/opt/cuda/lib64", "/opt/rocm/lib", "/opt/rocm-*/lib",
                                 "/usr/local/lib", "/usr/lib/*-linux-gnu", "/usr/lib64"});
  return folders;
}

struct SearchPath {
  std::mutex mutex;
  std::vector<std::string> folders = defaultFolders();
};

SearchPath &searchPath() {
  static auto *instance = new SearchPath;
  return *instance;
}

} // namespace

std::vector<std::string> libraryFolders() {
  Lock lock(searchPath().mutex);
  return searchPath().folders;
}

void setLibraryFolders(std::vector<std::string> folders) {
  Lock lock(searchPath().mutex);
  searchPath().folders = std::move(folders);
}

std::string literalPattern(std::string_view path) {
  std::string pattern;
  for (char letter : path)
    pattern += llvm::StringRef("*?[").contains(letter) ? std::string{'[', letter, ']'}
                                                       : std::string{letter};
  return pattern;
}

std::vector<std::string> expandPattern(const std::string &pattern) {
  glob_t matches{};
  std::vector<std::string> paths;
  if (glob(pattern.c_str(), GLOB_NOESCAPE, nullptr, &matches) == 0)
    paths.assign(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  globfree(&matches);
  return paths;
}

std::vector<std::string> findLibraries(const std::vector<std::string> &names) {
  std::vector<std::string> found;
  for (const std::string &folder : libraryFolders())
    for (const std::string &name : names)
      for (std::string &path : expandPattern((llvm::Twine(folder) + "/" + name).str()))
        if (llvm::sys::fs::is_regular_file(path))
          found.push_back(std::move(path));
  return found;
}

std::string describeSearch(const std::vector<std::string> &names) {
  return "sought " + llvm::join(names, " or ") + " in:\n  " + llvm::join(libraryFolders(), "\n  ");
}

std::string findLoadedLibrary(const std::string &stem) {
  struct Query {
    const std::string &stem;
    std::string path;
  } query{stem, ""};
  dl_iterate_phdr(
      [](dl_phdr_info *library, size_t, void *state) {
        auto &wanted = *static_cast<Query *>(state);
        if (!llvm::sys::path::filename(library->dlpi_name).starts_with(wanted.stem))
          return 0;
        wanted.path = library->dlpi_name;
        return 1;
      },
      &query);
  return query.path;
}

std::string fingerprintOf(const std::string &path) {
  // A file's name may give only the major version. Its start holds the linker's build id and the
  // address of every export, which change with any release.
  std::string start(size_t{64} << 10, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  uint64_t size = 0;
  if (std::error_code error = llvm::sys::fs::file_size(path, size))
    throw ToolchainError("cannot read " + path + ": " + error.message());
  return std::to_string(size) + "-" + llvm::utohexstr(llvm::xxh3_64bits(start));
}

SharedLibrary::SharedLibrary(std::string file)
    : path(std::move(file)), handle(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (!handle)
    throw ToolchainError("cannot load " + path + ": " + dlerror());
}

void *SharedLibrary::lookup(const char *name) const { return dlsym(handle, name); }

void *SharedLibrary::require(const char *name) const {
  if (void *symbol = lookup(name))
    return symbol;
  throw ToolchainError(path + " is too old for kgen: it lacks " + name);
}

} // namespace kgen
