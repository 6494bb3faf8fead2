// Finds and runs the host's C++ compiler.
#include "Binary.h"
#include "Fiber.h"

#include "kgen/Emulator/Emulator.h"
#include "kgen/Support/Error.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/xxhash.h"

#include <cstdlib>
#include <fstream>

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
/// Fills variables that a kernel leaves unset. GCC has it from version 12.
constexpr llvm::StringLiteral PoisonFlag = "-ftrivial-auto-var-init=pattern";

std::string digest(llvm::StringRef bytes) {
  return llvm::utohexstr(llvm::xxh3_64bits(bytes), /*LowerCase=*/true, /*Width=*/16);
}

/// The format's version, then a digest of all that a binary shares with the library.
const std::string &interfaceDigest() {
  static const std::string Digest =
      "kgen-emu-1-" + digest(std::string(Prelude) + std::string(Exports) + Flags.str());
  return Digest;
}

std::string sealOf(llvm::StringRef object) { return interfaceDigest() + digest(object); }

std::string readFile(const std::string &path) {
  auto file = llvm::MemoryBuffer::getFile(path, /*IsText=*/false, /*RequiresNullTerminator=*/false);
  return file ? (*file)->getBuffer().str() : "";
}

std::optional<HostCompiler> compilerNamed(llvm::StringRef name) {
  auto path = llvm::sys::findProgramByName(name);
  llvm::SmallString<128> real;
  if (!path || !llvm::sys::fs::can_execute(*path) || llvm::sys::fs::real_path(*path, real))
    return std::nullopt;
  return HostCompiler{*path, interfaceDigest() + "-" + digest(readFile(real.str().str()))};
}

} // namespace

bool isSealed(std::string_view binary) {
  size_t sealBytes = sealOf("").size();
  return binary.size() > sealBytes &&
         binary.ends_with(sealOf(binary.substr(0, binary.size() - sealBytes)));
}

HostCompiler findHostCompiler() {
  const char *chosen = std::getenv("KGEN_HOST_CXX"), *path = std::getenv("PATH");
  std::string need = "the emulator needs a host C++ compiler, but ";
  if (chosen != nullptr && *chosen != 0) {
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
  llvm::SmallString<128> folder;
  if (std::error_code error = llvm::sys::fs::createUniqueDirectory("kgen-emulator", folder))
    throw ToolchainError("the emulator cannot make a temporary folder (see TMPDIR): " +
                         error.message());
  llvm::scope_exit cleanUp([&] { std::ignore = llvm::sys::fs::remove_directories(folder); });
  std::string source = (folder + "/kernel.cpp").str(), object = (folder + "/kernel.so").str(),
              log = (folder + "/log").str();
  std::ofstream file(source);
  file << "#define KG_LANES " << target.lanes << '\n'
       << Prelude << "#line 1 \"body\"\n"
       << body << "\n#line 1 \"exports\"\n"
       << Exports;
  file.close();
  if (!file)
    throw ToolchainError("the emulator cannot write " + source);

  std::string frameLimit = "-Wframe-larger-than=" + std::to_string(FrameLimit);
  llvm::SmallVector<llvm::StringRef> command = {compiler.path};
  Flags.split(command, ' ');
  command.append({frameLimit, source, "-o", object, PoisonFlag});
  std::string messages;
  auto run = [&] {
    int status = llvm::sys::ExecuteAndWait(compiler.path, command, std::nullopt,
                                           {llvm::StringRef(), log, log}, 0, 0, &messages);
    messages += readFile(log);
    // The two compilers spell differently the flag that would make this warning an error.
    return status == 0 && !llvm::StringRef(messages).contains("-Wframe-larger-than");
  };
  bool built = run();
  if (!built && llvm::StringRef(messages).contains(PoisonFlag)) {
    command.pop_back();
    messages.clear();
    built = run();
  }
  std::string binary = readFile(object);
  if (!built || binary.empty())
    throw ToolchainError(compiler.path + " failed to compile a kernel for the emulator:\n" +
                         messages.substr(0, 4000));
  return binary + sealOf(binary);
}

} // namespace kgen::emulator
