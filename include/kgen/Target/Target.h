// What the compiler knows about each chip.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kgen {

/// The source language, which also picks the run-time compiler and the driver.
enum class Backend : uint8_t { Cuda, Hip };

/// Chips that share the fitted constants of the cost models.
enum class ChipFamily : uint8_t { Hopper, OtherNvidia, Cdna };

/// Passes read capabilities from here, and never ask for a vendor or a live GPU.
struct Target {
  /// As users write it: "sm_90", "gfx942", "gfx90a:sramecc+:xnack-".
  std::string name;
  /// As the run-time compiler wants it: "sm_90a".
  std::string architecture;
  Backend backend = Backend::Cuda;
  ChipFamily family = ChipFamily::Hopper;
  /// Which rows of the matrix instruction table the chip has: a set of `MatrixUnit` bits.
  unsigned matrixUnits = 0;
  int lanes = 32;
  /// Those of the commonest card; the runtime puts in the device's own count.
  int multiprocessors = 1;
  /// Blocks are dealt in turn to this many dies, each with an L2 of its own.
  int dies = 1;
  int threadsPerMultiprocessor = 2048;
  int registersPerMultiprocessor = 65536;
  int sharedBytesPerBlock = 0;
  int64_t l2Bytes = 0;
  /// The most blocks in a cluster; 1 where there are no clusters.
  int clusterLimit = 1;
  /// Copies from global to shared memory that bypass registers.
  bool hasAsyncCopy = false;
  /// A masked load is one instruction. Without that it is a branch, and its registers must be
  /// cleared first.
  bool hasPredicatedLoads = false;
  /// TMA.
  bool hasTensorCopy = false;
  /// Programmatic dependent launch: a kernel may start before the previous one has finished.
  bool hasDependentLaunch = false;
};

/// Generations of tensor cores and matrix cores.
enum MatrixUnit : uint8_t { Mma = 1, MmaFp8 = 2, Wgmma = 4, Cdna2 = 8, Cdna3 = 16 };

constexpr const char *DefaultTarget = "sm_90";

/// Throws ValueError, listing the known targets.
Target lookupTarget(std::string_view name);

} // namespace kgen
