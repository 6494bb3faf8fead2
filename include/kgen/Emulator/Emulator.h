// Runs a GPU kernel's body on the CPU, and checks what a GPU would let pass. Everything here may be
// called from several threads at once.
#pragma once

#include "kgen/Target/Launch.h"
#include "kgen/Target/Target.h"

#include <memory>
#include <stdexcept>

namespace kgen::emulator {

/// A kernel or launch that a GPU would refuse, hang on, or run with undefined results. `what()`
/// reads "block B, thread T: cause". The two are -1, and left out, where none is to blame.
struct Fault : std::runtime_error {
  Fault(const std::string &cause, int64_t block = -1, int thread = -1);
  int64_t block;
  int thread;
};

struct HostCompiler {
  std::string path;
  /// For cache keys: a digest of the compiler, its flags and the emulator's prelude.
  std::string identity;
};

/// Takes KGEN_HOST_CXX, or else the first of c++, g++ and clang++ on PATH, and does not run it.
/// Throws ToolchainError, saying where it looked.
HostCompiler findHostCompiler();

/// Turns a `KernelSource::body` into the bytes of a shared object. Throws ToolchainError with the
/// compiler's messages.
std::string compile(const HostCompiler &compiler, std::string_view body, const Target &target);

/// The memory of one tensor, or the workspace.
struct Buffer {
  /// The first element, which `Address::offset` counts from.
  void *base = nullptr;
  /// The bytes [begin, end) from `base` may be touched. Negative strides make `begin` negative.
  int64_t begin = 0, end = 0;
  bool writable = true;
};

/// One parameter or result. A scalar sets `real` if it is passed as f32, and otherwise `integer`.
struct Slot {
  Buffer buffer;
  double real = 0;
  int64_t integer = 0;
};

/// What the arguments of a call's launches refer to.
struct Memory {
  std::vector<Slot> slots;
  Buffer workspace;
};

/// Fills a buffer with bytes that read as NaN. Do it to the workspace before a call's first launch.
void poison(const Buffer &buffer);

struct RunOptions {
  /// Picks the order of blocks and threads. KGEN_EMULATOR_SEED is added to it.
  uint64_t seed = 0;
  /// Fills in the Statistics. KGEN_BANK_CONFLICTS=1 does too, and prints them for each launch.
  bool countBankConflicts = false;
  /// A cluster whose threads together start more loop iterations is taken to hang.
  int64_t iterationLimit = int64_t{1} << 30;
};

struct Statistics {
  /// Loads and stores of shared memory, one for each warp that executes one.
  int64_t sharedAccesses = 0;
  /// The extra passes that they take because lanes want different words of one bank.
  int64_t bankConflicts = 0;
};

struct Module;

/// A loaded kernel. Copies share it.
class Kernel {
public:
  /// Takes what `compile` returned. Throws ToolchainError if it is damaged or from another build.
  Kernel(std::string_view binary, Target target);

  /// Returns when the last block has finished. Throws Fault.
  Statistics run(const Launch &launch, int sharedBytes, const Memory &memory,
                 const RunOptions &options = {}) const;

private:
  std::shared_ptr<const Module> module;
  Target target;
};

} // namespace kgen::emulator
