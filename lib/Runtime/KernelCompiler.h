// The compilers that turn generated source into a binary.
#pragma once

#include "kgen/Runtime/Cache.h"
#include "kgen/Target/Launch.h"
#include "kgen/Target/Target.h"

#include <memory>

namespace kgen {

/// An installed compiler. It is not loaded until it first compiles. Safe to share between threads.
class KernelCompiler {
public:
  virtual ~KernelCompiler() = default;
  /// Its version and flags, as cache keys hold them.
  virtual std::string identity() const = 0;
  /// Sets the binary, log and register use of `kernel`, whose source is `source` joined. Throws
  /// ToolchainError.
  virtual void compile(const KernelSource &source, const Target &target, Kernel &kernel) const = 0;
};

/// "12.4" for 12040.
inline std::string spellVersion(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// Each of these throws ToolchainError, saying where it looked.

/// An NVRTC whose cubins a driver of `driverVersion` loads: 12040 is 12.4, and 0 is any. It is the
/// first of the newest major version that knows the chip, or failing that its family. With `ptx`
/// it makes PTX, which later chips run too.
std::shared_ptr<const KernelCompiler> findNvrtc(const Target &target, int driverVersion = 0,
                                                bool ptx = false);
std::shared_ptr<const KernelCompiler> findHiprtc();
/// The host's C++ compiler, making kernels for the emulator.
std::shared_ptr<const KernelCompiler> findHostCompiler();

} // namespace kgen
