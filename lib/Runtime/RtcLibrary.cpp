#include "RtcLibrary.h"

#include "kgen/Support/Error.h"
#include "kgen/Support/Paths.h"

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/raw_ostream.h"

#include <cstdlib>
#include <memory>

#include <fcntl.h>

namespace kgen {
namespace {

/// Keeps source that did not compile where the user can read it, and says where.
std::string saveSource(const std::string &source) {
  std::string path = temporaryFolder() + "/kgen-failed-XXXXXX.cu";
  int descriptor = mkostemps(path.data(), /*suffixlen=*/3, O_CLOEXEC);
  if (descriptor < 0)
    return "";
  llvm::raw_fd_ostream file(descriptor, /*shouldClose=*/true);
  file << source;
  file.close();
  file.clear_error();
  return "\nThe source is in " + path;
}

} // namespace

RtcLibrary::RtcLibrary(const SharedLibrary &library, const std::string &prefix,
                       const std::string &product)
    : name(llvm::StringRef(prefix).upper()) {
  library.bind(create, (prefix + "CreateProgram").c_str());
  library.bind(build, (prefix + "CompileProgram").c_str());
  library.bind(destroy, (prefix + "DestroyProgram").c_str());
  library.bind(logSize, (prefix + "GetProgramLogSize").c_str());
  library.bind(log, (prefix + "GetProgramLog").c_str());
  library.bind(binarySize, (prefix + "Get" + product + "Size").c_str());
  library.bind(binary, (prefix + "Get" + product).c_str());
  library.bind(errorString, (prefix + "GetErrorString").c_str());
}

void RtcLibrary::compile(std::vector<std::string> flags, Kernel &kernel,
                         std::string_view dispensable) const {
  auto check = [&](int status) {
    if (status != 0)
      throw ToolchainError(name + " failed on " + kernel.key + " with " + errorString(status) +
                           "\n" + kernel.log + saveSource(kernel.source));
  };
  void *program = nullptr;
  check(create(&program, kernel.source.c_str(), "kernel.cu", 0, nullptr, nullptr));
  std::unique_ptr<void *, decltype(destroy)> owner(&program, destroy);

  std::vector<const char *> words;
  words.reserve(flags.size());
  for (const std::string &flag : flags)
    words.push_back(flag.c_str());
  int status = build(program, static_cast<int>(words.size()), words.data());

  size_t size = 0;
  if (logSize(program, &size) == 0 && size != 0) {
    std::vector<char> text(size + 1);
    if (log(program, text.data()) == 0)
      kernel.log = text.data();
  }
  if (status != 0 && llvm::StringRef(kernel.log).contains(dispensable) &&
      std::erase(flags, dispensable) != 0) {
    kernel.log.clear();
    return compile(std::move(flags), kernel);
  }
  check(status);
  check(binarySize(program, &size));
  kernel.binary.resize(size);
  check(binary(program, kernel.binary.data()));
}

} // namespace kgen
