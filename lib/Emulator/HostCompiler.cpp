// Finds and runs the host's C++ compiler.
#include "Binary.h"
#include "Fiber.h"

#include "kgen/Emulator/Emulator.h"
#include "kgen/Support/Error.h"
#include "kgen/Support/Paths.h"
#include "kgen/Support/Process.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Errno.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/xxhash.h"

#include <csignal>
#include <cstdlib>
#include <fstream>

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

namespace kgen::emulator {
namespace {

constexpr std::string_view Prelude = "#define KG_DEVICE inline\n"
#include "common.h.inc"
// The host's spelling takes the place of a back end's.
#include "interface.h.inc"

#include "host.h.inc"

#include "convert.h.inc"
    ;
constexpr std::string_view Exports =
#include "exports.h.inc"
    ;

/// Compiling takes longer than running for most kernels, hence -O0. Without the standard libraries
/// the link is quick too, and the sanitizers' handlers are the prelude's.
constexpr llvm::StringLiteral Flags =
    "-std=c++17 -O0 -pipe -shared -fPIC -nostdlib -fvisibility=hidden -fwrapv -fno-strict-aliasing "
    "-ffp-contract=off -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables "
    "-fno-stack-protector -fsanitize=integer-divide-by-zero,bounds -Wno-unknown-pragmas";
/// The first fills variables that a kernel leaves unset; GCC has it from version 12. The second
/// reports the size of each function's frame; Clang has it from version 13.
constexpr std::array<llvm::StringLiteral, 2> NewerFlags = {"-ftrivial-auto-var-init=pattern",
                                                           "-fstack-usage"};

/// Runs a command in the folder $0. The compiler's own temporary files go there by a name that
/// holds no odd character. The status goes to a file, since a program that ignores SIGCHLD, or
/// reaps every child, leaves none to wait for.
constexpr const char *Script =
    R"(cd "$0" && { exec </dev/null >log 2>&1; TMPDIR=. "$@"; echo $? >status; })";

std::string digest(llvm::StringRef bytes) {
  return llvm::utohexstr(llvm::xxh3_64bits(bytes), /*LowerCase=*/true, /*Width=*/16);
}

/// The format's version, then a digest of all that a binary shares with the library.
const std::string &interfaceDigest() {
  static const std::string Digest =
      "kgen-emu-2-" + digest(std::string(Prelude) + std::string(Exports) + Flags.str());
  return Digest;
}

std::string sealOf(llvm::StringRef object) { return interfaceDigest() + digest(object); }

std::string readFile(const std::string &path) {
  auto file = llvm::MemoryBuffer::getFile(path, /*IsText=*/false, /*RequiresNullTerminator=*/false);
  return file ? (*file)->getBuffer().str() : "";
}

/// Whether `command` succeeded. Its output is left in the file "log" of `folder`.
bool runIn(const std::string &folder, std::vector<std::string> command) {
  command.insert(command.begin(), {"sh", "-c", Script, folder});
  std::vector<char *> words(command.size() + 1);
  llvm::transform(command, words.begin(), [](std::string &word) { return word.data(); });
  // The shell and the compiler wait for children of their own.
  sigset_t signals;
  posix_spawnattr_t settings;
  posix_spawnattr_init(&settings);
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&settings, &signals);
  sigaddset(&signals, SIGCHLD);
  posix_spawnattr_setsigdefault(&settings, &signals);
  posix_spawnattr_setflags(&settings, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  pid_t child = 0;
  int error = posix_spawn(&child, "/bin/sh", nullptr, &settings, words.data(), environ);
  posix_spawnattr_destroy(&settings);
  if (error != 0)
    throw ToolchainError("the emulator cannot start its compiler through /bin/sh: " +
                         std::generic_category().message(error));
  {
    Idle idle;
    llvm::sys::RetryAfterSignal(-1, waitpid, child, nullptr, 0);
  }
  return readFile(folder + "/status") == "0\n";
}

/// No function of a kernel recurses, so their frames together bound the stack that it needs.
uint64_t frameBytesIn(const std::string &folder) {
  uint64_t total = 0;
  std::error_code error;
  // Compilers name the report differently. A line is a function, its bytes and a remark.
  for (llvm::sys::fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    std::string report = file->path().ends_with(".su") ? readFile(file->path()) : "";
    for (llvm::StringRef line : llvm::split(report, '\n'))
      if (uint64_t bytes = 0; llvm::to_integer(line.rsplit('\t').first.rsplit('\t').second, bytes))
        total += bytes;
  }
  return total == 0 ? FrameLimit : total;
}

std::optional<HostCompiler> compilerNamed(llvm::StringRef name) {
  auto path = llvm::sys::findProgramByName(name);
  llvm::SmallString<128> real;
  if (!path || !llvm::sys::fs::can_execute(*path) || llvm::sys::fs::real_path(*path, real))
    return std::nullopt;
  return HostCompiler{*path, interfaceDigest() + "-" + digest(readFile(real.str().str()))};
}

} // namespace

std::optional<size_t> frameBytesOf(std::string_view binary) {
  llvm::StringRef sealed = llvm::StringRef(binary).take_front(binary.size() - sealOf("").size());
  size_t bytes = 0;
  if (!binary.ends_with(sealOf(sealed)) || sealed.rsplit(' ').second.getAsInteger(10, bytes))
    return std::nullopt;
  return bytes;
}

HostCompiler findHostCompiler() {
  std::string chosen = pathFromEnvironment("KGEN_HOST_CXX");
  const char *path = std::getenv("PATH");
  std::string need = "the emulator needs a host C++ compiler, but ";
  if (!chosen.empty()) {
    if (auto compiler = compilerNamed(chosen))
      return *compiler;
    throw ToolchainError(need + "KGEN_HOST_CXX names '" + chosen + "', which is not a program");
  }
  for (const char *name : {"c++", "g++", "clang++"})
    if (auto compiler = compilerNamed(name))
      return *compiler;
  throw ToolchainError(need + "there is no c++, g++ or clang++ on PATH (" +
                       (path != nullptr ? path : "") + "); install one, or set KGEN_HOST_CXX");
}

std::string compile(const HostCompiler &compiler, std::string_view body, const Target &target) {
  auto absolute = [](llvm::StringRef path) {
    llvm::SmallString<128> whole = path;
    std::ignore = llvm::sys::fs::make_absolute(whole);
    return std::string(whole);
  };
  std::string folder = absolute(temporaryFolder()) + "/kgen-emulator-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr)
    throw ToolchainError("the emulator cannot make a temporary folder (see TMPDIR): " +
                         std::generic_category().message(errno));
  llvm::scope_exit cleanUp([&] { std::ignore = llvm::sys::fs::remove_directories(folder); });
  std::string source = folder + "/kernel.cpp";
  std::ofstream file(source);
  file << "#define KG_LANES " << target.lanes << '\n'
       << Prelude << "#line 1 \"body\"\n"
       << body << "\n#line 1 \"exports\"\n"
       << Exports;
  file.close();
  if (!file)
    throw ToolchainError("the emulator cannot write " + source);

  std::vector<std::string> command = {absolute(compiler.path), "kernel.cpp", "-o", "kernel.so",
                                      "-Wframe-larger-than=" + std::to_string(FrameLimit)};
  for (llvm::StringRef flag : llvm::split(Flags, ' '))
    command.push_back(flag.str());
  command.insert(command.end(), NewerFlags.begin(), NewerFlags.end());
  bool built = false;
  std::string messages;
  auto mentions = [&](llvm::StringRef flag) { return llvm::StringRef(messages).contains(flag); };
  auto isRefused = [&](llvm::StringRef word) {
    return llvm::is_contained(NewerFlags, word) && mentions(word);
  };
  do {
    built = runIn(folder, command);
    messages = readFile(folder + "/log");
  } while (!built && std::erase_if(command, isRefused) != 0);
  std::string binary = readFile(folder + "/kernel.so");
  // The two compilers spell differently the flag that would make this warning an error.
  if (!built || mentions("-Wframe-larger-than") || binary.empty())
    throw ToolchainError(compiler.path + " failed to compile a kernel for the emulator:\n" +
                         messages.substr(0, 4000));
  binary += " " + std::to_string(frameBytesIn(folder));
  return binary + sealOf(binary);
}

} // namespace kgen::emulator
