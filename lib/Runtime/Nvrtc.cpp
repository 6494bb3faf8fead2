// Compiles CUDA source to a cubin. PTX serves only tests: a driver older than NVRTC would refuse
// it.
#include "KernelCompiler.h"
#include "RtcLibrary.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Regex.h"

#include <algorithm>

namespace kgen {
namespace {

struct Flag {
  const char *text;
  /// The first version that has it, as in CUDA_VERSION.
  int since;
};

constexpr std::array<Flag, 6> Flags = {{
    {"--std=c++17", 0},
    // kgen-form-fma has decided where to fuse.
    {"--fmad=false", 0},
    // The default changes the stack limit of the whole process, under other threads' compiles.
    {"--modify-stack-limit=false", 0},
    {"-Xptxas=-v", 0},
    {"--minimal", 12040},
    // A hit in NVRTC's own cache would print no register count.
    {"--no-cache", 12090},
}};

/// The largest number that `pattern` captures in ptxas's report.
int largestInLog(llvm::StringRef log, llvm::StringRef pattern) {
  llvm::Regex regex(pattern);
  llvm::SmallVector<llvm::StringRef, 2> match;
  int largest = 0;
  for (llvm::StringRef line : llvm::split(log, '\n'))
    if (int value = 0; regex.match(line, &match) && llvm::to_integer(match[1], value))
      largest = std::max(largest, value);
  return largest;
}

int majorOf(llvm::StringRef path) {
  int major = 0;
  llvm::to_integer(path.rsplit('.').second, major);
  return major;
}

/// Earlier ones lack instructions that the preludes use.
constexpr int OldestVersion = 12040;

/// The first chip of the family, whose cubins the others run.
Target baseOf(const Target &target) {
  bool hasBase = target.hasDependentLaunch && !target.hasTensorCopy;
  return hasBase ? lookupTarget(target.name.substr(0, target.name.size() - 1) + "0") : target;
}

/// Told without loading the library, by the name of the file that it links to or of the builtins
/// beside it. With neither, it is taken to be recent.
int versionOf(const std::string &path) {
  std::string major = std::to_string(majorOf(path));
  llvm::SmallString<256> real;
  std::ignore = llvm::sys::fs::real_path(path, real);
  std::vector<std::string> files = expandPattern(
      literalPattern(llvm::sys::path::parent_path(path)) + "/libnvrtc-builtins.so." + major + ".*");
  files.emplace(files.begin(), real);
  int minor = 99;
  for (llvm::StringRef file : files)
    if (llvm::to_integer(file.rsplit(".so." + major + ".").second.split('.').first, minor))
      break;
  return majorOf(path) * 1000 + minor * 10;
}

std::string remedyFor(int major) {
  return std::string("; `pip install 'kgen-jit[cu") + (major == 12 ? "12" : "13") +
         "]'` installs one";
}

void requireRecent(const std::string &path, int version) {
  if (version < OldestVersion)
    throw ToolchainError("NVRTC " + spellVersion(version) + " (" + path +
                         ") is too old: kgen needs 12.4 or later" + remedyFor(12));
}

class Nvrtc final : public KernelCompiler {
public:
  Nvrtc(std::string path, bool ptx) : path(std::move(path)), ptx(ptx) {}

  std::string identity() const override {
    std::string text = "nvrtc " + fingerprintOf(path) + (ptx ? " ptx" : "");
    for (const Flag &flag : Flags)
      text.append(" ").append(flag.text);
    return text;
  }

  void compile(const KernelSource &source, const Target &target, Kernel &kernel) const override {
    SharedLibrary library(path);
    int (*getVersion)(int *, int *) = nullptr;
    library.bind(getVersion, "nvrtcVersion");
    int major = 0, minor = 0;
    getVersion(&major, &minor);
    std::string version = std::to_string(major) + "." + std::to_string(minor);
    requireRecent(path, major * 1000 + minor * 10);
    std::string architecture = architectureFor(library, version, target);
    if (ptx)
      architecture.replace(0, 2, "compute");

    // NVRTC asks the loader for its builtins by name, which fails in a folder that only we know.
    std::string builtins =
        literalPattern(llvm::sys::path::parent_path(path)) + "/libnvrtc-builtins.so." + version;
    for (const std::string &found : expandPattern(builtins))
      SharedLibrary preloaded(found);

    std::vector<std::string> flags = {"--gpu-architecture=" + architecture};
    for (const Flag &flag : Flags)
      if (major * 1000 + minor * 10 >= flag.since)
        flags.emplace_back(flag.text);
    RtcLibrary(library, "nvrtc", ptx ? "PTX" : "CUBIN").compile(flags, kernel);
    kernel.registers = largestInLog(kernel.log, "Used ([0-9]+) registers");
    kernel.spillBytes = largestInLog(kernel.log, "([0-9]+) bytes spill stores");
    kernel.scratchBytes = largestInLog(kernel.log, "([0-9]+) bytes stack frame");
  }

private:
  std::string architectureFor(const SharedLibrary &library, const std::string &version,
                              const Target &target) const {
    int (*count)(int *) = nullptr, (*list)(int *) = nullptr;
    library.bind(count, "nvrtcGetNumSupportedArchs");
    library.bind(list, "nvrtcGetSupportedArchs");
    int size = 0;
    count(&size);
    std::vector<int> numbers(size);
    list(numbers.data());
    std::vector<std::string> names;
    names.reserve(numbers.size());
    for (int number : numbers)
      names.push_back("sm_" + std::to_string(number));
    for (const Target &chip : {target, baseOf(target)})
      if (llvm::is_contained(names, llvm::StringRef(chip.architecture).rtrim('a')))
        return chip.architecture;
    int needed = baseOf(target).oldestToolkit;
    throw ToolchainError("NVRTC " + version + " (" + path + ") cannot compile for " + target.name +
                         ", which needs " + spellVersion(needed) + " or later" +
                         remedyFor(needed / 1000));
  }

  std::string path;
  bool ptx;
};

} // namespace

std::shared_ptr<const KernelCompiler> findNvrtc(const Target &target, int driverVersion, bool ptx) {
  const std::vector<std::string> names = {"libnvrtc.so.1[2-9]"};
  std::vector<std::string> found = findLibraries(names);
  int driverMajor = driverVersion / 1000;
  auto meritOf = [&](const std::string &path) {
    int version = versionOf(path);
    return std::tuple(version >= target.oldestToolkit, version >= baseOf(target).oldestToolkit,
                      version >= OldestVersion, majorOf(path));
  };
  const std::string *best = nullptr;
  for (const std::string &path : found)
    if ((driverVersion == 0 || majorOf(path) <= driverMajor) &&
        (!best || meritOf(path) > meritOf(*best)))
      best = &path;
  if (best) {
    requireRecent(*best, versionOf(*best));
    return std::make_shared<Nvrtc>(*best, ptx);
  }

  std::string remedy = remedyFor(driverMajor) + ". kgen ";
  if (found.empty())
    throw ToolchainError("NVRTC was not found" + remedy + describeSearch(names));
  throw ToolchainError("the driver runs CUDA " + std::to_string(driverMajor) +
                       " and cannot load what NVRTC " + std::to_string(majorOf(found.back())) +
                       " (" + found.back() + ") makes, so an older NVRTC is needed" + remedy +
                       describeSearch(names));
}

} // namespace kgen
