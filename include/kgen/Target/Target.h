// What the compiler knows about each chip.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace kgen {

/// The source language, which also picks the run-time compiler and the driver.
enum class Backend : uint8_t { Cuda, Hip };

/// Chips that share the fitted constants of the cost models.
enum class ChipFamily : uint8_t { Hopper, OtherNvidia, Cdna, Rdna };

/// What differs between the cards of one chip, and between a card and a partition of it. A chip's
/// row has the figures of its commonest card, and the runtime puts in the device's own.
struct Card {
  bool operator==(const Card &) const = default;

  /// SMs, CDNA's compute units, or RDNA's pairs of those.
  int multiprocessors = 1;
  /// Blocks are dealt in turn to this many dies, each with an L2 of its own.
  int dies = 1;
  /// The most blocks in a cluster; 1 where there are no clusters.
  int clusterLimit = 1;
  int sharedBytesPerBlock = 0;
  int l2Bytes = 0;
};

/// Each figure of a card, with the name of the module's attribute that holds it.
constexpr std::array<std::pair<std::string_view, int Card::*>, 5> CardFigures = {{
    {"kg.multiprocessors", &Card::multiprocessors},
    {"kg.dies", &Card::dies},
    {"kg.cluster_limit", &Card::clusterLimit},
    {"kg.shared_bytes", &Card::sharedBytesPerBlock},
    {"kg.l2_bytes", &Card::l2Bytes},
}};

/// Passes read capabilities from here, and never ask for a vendor or a live GPU.
struct Target : Card {
  /// The most blocks of a persistent kernel: one for each multiprocessor, in whole clusters.
  int64_t persistentBlocks(int64_t cluster) const;

  /// As users write it: "sm_90", "gfx942", "gfx90a:sramecc+:xnack-".
  std::string name;
  /// As the run-time compiler wants it: "sm_90a".
  std::string architecture;
  Backend backend = Backend::Cuda;
  /// The first CUDA or ROCm that compiles for it: 12040 is 12.4.
  int oldestToolkit = 0;
  ChipFamily family = ChipFamily::Hopper;
  /// Which rows of the matrix instruction table the chip has: a set of `MatrixUnit` bits.
  unsigned matrixUnits = 0;
  int lanes = 32;
  int threadsPerMultiprocessor = 2048;
  int registersPerMultiprocessor = 65536;
  /// AMD's Infinity Cache, which lies between L2 and DRAM.
  int l3Bytes = 0;
  /// One multiprocessor's part of the DRAM bandwidth, in bytes.
  double bytesPerMicrosecond = 0, bytesPerCycle = 0;
  /// The rate of its matrix instructions, over the one that the cost model has for its family.
  double matrixSpeed = 1;
  /// Copies from global to shared memory that bypass registers.
  bool hasAsyncCopy = false;
  /// A masked load is one instruction. Without that it is a branch, and its registers must be
  /// cleared first.
  bool hasPredicatedLoads = false;
  /// TMA.
  bool hasTensorCopy = false;
  /// Programmatic dependent launch: a kernel may start before the previous one has finished.
  bool hasDependentLaunch = false;
  /// Its fp8 mma.sync cuts sums off after 13 bits of mantissa.
  bool hasShortFp8Sums = false;
  /// Its matrix instructions take subnormal f16 and bf16 operands for zero.
  bool flushesSubnormalOperands = false;
};

/// Generations of tensor cores and matrix cores.
enum MatrixUnit : uint16_t {
  Turing = 1 << 0,
  Mma = 1 << 1,
  MmaFp8 = 1 << 2,
  Wgmma = 1 << 3,
  Cdna2 = 1 << 4,
  Cdna3 = 1 << 5,
  Cdna4 = 1 << 6,
  Rdna3 = 1 << 7,
  Rdna4 = 1 << 8,
};

constexpr const char *DefaultTarget = "sm_90";

/// An NVIDIA chip with no row runs the code of its family's first chip. Throws ValueError for any
/// other name, listing the known targets.
Target lookupTarget(std::string_view name);

} // namespace kgen
