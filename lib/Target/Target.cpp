// The table of chips.
#include "kgen/Target/Target.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"

#include <array>

namespace kgen {
namespace {

enum Trait : uint8_t { ShortFp8Sums = 1, FlushesSubnormals = 2 };

/// The figures are those of the card in the row's comment.
struct Chip {
  llvm::StringLiteral name;
  int toolkit;
  ChipFamily family;
  unsigned matrixUnits;
  double matrixSpeed;
  int multiprocessors, dies, threads, sharedKiB, l2MiB, l3MiB, gigabytesPerSecond, megahertz;
  unsigned traits = 0;
};

using enum ChipFamily;
constexpr unsigned Ada = Mma | MmaFp8;
// clang-format off
constexpr std::array<Chip, 16> Chips = {{
  // name     toolkit family       units and speed   SMs dies threads shared L2 L3  GB/s  MHz
  {"sm_75",   12040, OtherNvidia, Turing,      0.5,  40, 1, 1024,  64,   4,   0,  320, 1590}, // T4
  {"sm_80",   12040, OtherNvidia, Mma,           1, 108, 1, 2048, 163,  40,   0, 2039, 1410}, // A100
  {"sm_86",   12040, OtherNvidia, Mma,           1,  82, 1, 1536,  99,   6,   0,  936, 1695}, // RTX 3090
  {"sm_87",   12040, OtherNvidia, Mma,           1,  16, 1, 1536, 163,   4,   0,  205, 1300}, // AGX Orin
  {"sm_89",   12040, OtherNvidia, Ada,           1, 128, 1, 1536,  99,  72,   0, 1008, 2520, ShortFp8Sums}, // RTX 4090
  {"sm_90",   12040, Hopper,      Ada | Wgmma,   1, 132, 1, 2048, 227,  50,   0, 3350, 1755}, // H100 SXM
  {"sm_100",  12080, OtherNvidia, Ada,           1, 148, 1, 2048, 227, 126,   0, 7700, 1965}, // B200
  {"sm_103",  12090, OtherNvidia, Ada,           1, 148, 1, 2048, 227, 126,   0, 7700, 1965}, // B300
  {"sm_110",  13000, OtherNvidia, Ada,           1,  20, 1, 1536, 227,  32,   0,  273, 1570}, // AGX Thor
  {"sm_120",  12080, OtherNvidia, Ada,           1, 170, 1, 1536,  99,  96,   0, 1792, 2410}, // RTX 5090
  {"sm_121",  12090, OtherNvidia, Ada,           1,  48, 1, 1536,  99,  24,   0,  273, 2400}, // GB10
  {"gfx90a",   6000, Cdna,        Cdna2,       0.5, 104, 1, 2048,  64,   8,   0, 1638, 1700, FlushesSubnormals}, // MI210
  {"gfx942",   6000, Cdna,        Cdna3,         1, 304, 8, 2048,  64,  32, 256, 5300, 2100}, // MI300X
  {"gfx950",   7000, Cdna,        Cdna4,         2, 256, 8, 2048, 160,  32, 256, 8000, 2400}, // MI355X
  {"gfx1100",  6000, Rdna,        Rdna3,       0.5,  48, 1, 2048,  64,   6,  96,  960, 2500}, // RX 7900 XTX
  {"gfx1201",  6030, Rdna,        Rdna4,         1,  32, 1, 2048,  64,   8,  64,  640, 2970}, // RX 9070 XT
}};
// clang-format on

/// Whether `features` is what ROCm puts after an architecture, such as "sramecc+:xnack-".
bool areRocmFeatures(llvm::StringRef features) {
  for (llvm::StringRef known : {"sramecc", "xnack"}) {
    auto [first, rest] = features.split(':');
    if (first.consume_front(known) && (first == "+" || first == "-"))
      features = rest;
  }
  return features.empty();
}

/// 86 for "sm_86", and 0 for any other kind of name.
int capabilityOf(llvm::StringRef name) {
  uint8_t number = 0;
  return name.consume_front("sm_") && !name.starts_with("0") && llvm::to_integer(name, number, 10)
             ? number
             : 0;
}

Target targetFrom(const Chip &chip, std::string_view name) {
  int capability = capabilityOf(chip.name);
  Target target;
  target.name = name;
  target.backend = capability ? Backend::Cuda : Backend::Hip;
  target.hasTensorCopy = (chip.matrixUnits & Wgmma) != 0;
  target.architecture = capability ? chip.name.str() + (target.hasTensorCopy ? "a" : "") : name;
  target.oldestToolkit = chip.toolkit;
  target.family = chip.family;
  target.matrixUnits = chip.matrixUnits;
  target.matrixSpeed = chip.matrixSpeed;
  target.lanes = chip.family == Cdna ? 64 : 32;
  target.multiprocessors = chip.multiprocessors;
  target.dies = chip.dies;
  target.clusterLimit = capability >= 90 ? 8 : 1;
  target.threadsPerMultiprocessor = chip.threads;
  target.registersPerMultiprocessor = 65536 * (chip.family == Rdna ? 3 : capability ? 1 : 2);
  target.sharedBytesPerBlock = chip.sharedKiB << 10;
  target.l2Bytes = chip.l2MiB << 20;
  target.l3Bytes = chip.l3MiB << 20;
  target.bytesPerMicrosecond = 1e3 * chip.gigabytesPerSecond / chip.multiprocessors;
  target.bytesPerCycle = target.bytesPerMicrosecond / chip.megahertz;
  target.hasAsyncCopy = capability >= 80;
  target.hasPredicatedLoads = capability != 0;
  target.hasDependentLaunch = capability >= 90;
  target.hasShortFp8Sums = (chip.traits & ShortFp8Sums) != 0;
  target.flushesSubnormalOperands = (chip.traits & FlushesSubnormals) != 0;
  return target;
}

} // namespace

int64_t Target::persistentBlocks(int64_t cluster) const {
  return std::max<int64_t>(multiprocessors / cluster, 1) * cluster;
}

Target lookupTarget(std::string_view name) {
  auto [chipName, features] = llvm::StringRef(name).split(':');
  for (const Chip &chip : Chips)
    if (chip.name == llvm::StringRef(name) ||
        (chip.name == chipName && chipName.starts_with("gfx") && !name.ends_with(':') &&
         areRocmFeatures(features)))
      return targetFrom(chip, name);

  // A cubin runs on the later chips of its major version, unless it has instructions like wgmma.
  int capability = capabilityOf(name);
  auto family = llvm::make_filter_range(Chips, [&](const Chip &chip) {
    return capability >= 10 && capabilityOf(chip.name) / 10 == capability / 10;
  });
  if (!family.empty() && capabilityOf(family.begin()->name) < capability &&
      (family.begin()->matrixUnits & Wgmma) == 0) {
    Target target = targetFrom(*family.begin(), name);
    for (const Chip &chip : family)
      target.sharedBytesPerBlock = std::min(target.sharedBytesPerBlock, chip.sharedKiB << 10);
    return target;
  }
  throw ValueError(
      "unknown target '" + std::string(name) + "'; the targets are " +
      llvm::join(llvm::map_range(Chips, [](const Chip &chip) { return chip.name; }), ", "));
}

} // namespace kgen
