// Loads a compiled kernel and starts its launches.
#include "Binary.h"
#include "Machine.h"

#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

namespace kgen::emulator {

struct Module {
  std::unique_ptr<void, int (*)(void *)> library;
  const kg_exports *exports;
  size_t frameBytes;
};

namespace {

std::string placeOf(int64_t block, int thread) {
  return block < 0 ? "" : concat("block ", block, ", thread ", thread, ": ");
}

/// dlopen takes a path that it has seen for the library that it has loaded, and file descriptors
/// get reused. So each load spells the path in its own way.
std::string freshPathTo(int descriptor) {
  static std::atomic<uint64_t> loads = 0;
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = ++loads; bits != 0; bits /= 2)
    path += bits % 2 == 0 ? "./" : ".//";
  return path + std::to_string(descriptor);
}

ToolchainError refuse(const std::string &cause) {
  return ToolchainError("the emulator cannot load a kernel: " + cause);
}

void *openLibrary(std::string_view binary) {
  // A file in memory works where temporary folders forbid execution.
  int descriptor = memfd_create("kgen-kernel", MFD_CLOEXEC);
  if (descriptor < 0)
    throw refuse(std::generic_category().message(errno));
  bool written = write(descriptor, binary.data(), binary.size()) == std::ssize(binary);
  void *library =
      written ? dlopen(freshPathTo(descriptor).c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  close(descriptor);
  if (library == nullptr)
    throw refuse(written ? dlerror() : "there is no memory for its file");
  return library;
}

uint64_t numberFromEnvironment(const char *name) {
  const char *text = std::getenv(name);
  if (text == nullptr)
    return 0;
  char *end = nullptr;
  uint64_t number = std::strtoull(text, &end, 10);
  if (*end != 0)
    throw ValueError(concat(name, " must be a whole number, not '", text, "'"));
  return number;
}

} // namespace

Fault::Fault(const std::string &cause, int64_t block, int thread)
    : std::runtime_error(placeOf(block, thread) + cause), block(block), thread(thread) {}

Kernel::Kernel(std::string_view binary, Target target) : target(std::move(target)) {
  Busy busy;
  std::optional<size_t> frameBytes = frameBytesOf(binary);
  if (!frameBytes)
    throw refuse("it is damaged, or another version of kgen made it");
  Module loaded = {.library = {openLibrary(binary), dlclose}, .frameBytes = *frameBytes};
  loaded.exports = static_cast<const kg_exports *>(dlsym(loaded.library.get(), "kgen_exports"));
  if (loaded.exports == nullptr || loaded.exports->lanes != this->target.lanes)
    throw refuse("it was not compiled for " + this->target.name);
  *loaded.exports->services = &services();
  module = std::make_shared<Module>(std::move(loaded));
}

Statistics Kernel::run(const Launch &launch, int sharedBytes, const Memory &memory,
                       const RunOptions &options) const {
  bool print = numberFromEnvironment("KGEN_BANK_CONFLICTS") != 0;
  RunOptions settings = options;
  settings.seed += numberFromEnvironment("KGEN_EMULATOR_SEED");
  settings.countBankConflicts |= print;
  Statistics statistics =
      Machine(*module->exports, module->frameBytes, target, launch, sharedBytes, memory, settings)
          .run();
  if (print)
    std::fputs(concat("kgen: ", statistics.bankConflicts, " bank conflicts in ",
                      statistics.sharedAccesses, " shared-memory accesses\n")
                   .c_str(),
               stderr);
  return statistics;
}

} // namespace kgen::emulator
