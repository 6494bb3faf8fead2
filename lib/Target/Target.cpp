// The table of chips.
#include "kgen/Target/Target.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringRef.h"

#include <array>

namespace kgen {
namespace {

struct Chip {
  llvm::StringLiteral name;
  ChipFamily family;
  unsigned matrixUnits;
  int multiprocessors, dies, threads, sharedKiB, l2MiB;
};

using enum ChipFamily;
constexpr unsigned Ada = Mma | MmaFp8;
constexpr std::array<Chip, 12> Chips = {{
    {"sm_80", OtherNvidia, Mma, 108, 1, 2048, 163, 40},
    {"sm_86", OtherNvidia, Mma, 82, 1, 1536, 99, 6},
    {"sm_87", OtherNvidia, Mma, 16, 1, 1536, 163, 4},
    {"sm_89", OtherNvidia, Ada, 128, 1, 1536, 99, 72},
    {"sm_90", Hopper, Ada | Wgmma, 132, 1, 2048, 227, 50},
    {"sm_100", OtherNvidia, Ada, 148, 1, 2048, 227, 126},
    {"sm_103", OtherNvidia, Ada, 148, 1, 2048, 227, 126},
    {"sm_110", OtherNvidia, Ada, 20, 1, 1536, 227, 32},
    {"sm_120", OtherNvidia, Ada, 170, 1, 1536, 99, 96},
    {"sm_121", OtherNvidia, Ada, 48, 1, 1536, 99, 24},
    {"gfx90a", Cdna, Cdna2, 104, 1, 2048, 64, 8},
    {"gfx942", Cdna, Cdna3, 304, 8, 2048, 64, 32},
}};

/// Whether `features` is what ROCm puts after an architecture, such as "sramecc+:xnack-".
bool areRocmFeatures(llvm::StringRef features) {
  for (llvm::StringRef known : {"sramecc", "xnack"}) {
    auto [first, rest] = features.split(':');
    if (first.consume_front(known) && (first == "+" || first == "-"))
      features = rest;
  }
  return features.empty();
}

} // namespace

Target lookupTarget(std::string_view name) {
  auto [chipName, features] = llvm::StringRef(name).split(':');
  const auto *chip = llvm::find_if(Chips, [&](const Chip &row) { return row.name == chipName; });
  bool hip = chipName.starts_with("gfx");
  if (chip == Chips.end() || name.ends_with(':') ||
      !(hip ? areRocmFeatures(features) : features.empty())) {
    std::string message = "unknown target '" + std::string(name) + "'; the targets are";
    for (const Chip &row : Chips)
      message += (&row == Chips.begin() ? " " : ", ") + row.name.str();
    throw ValueError(message);
  }

  int generation = 0;
  if (!hip)
    chipName.drop_front(3).getAsInteger(10, generation);
  bool wgmma = (chip->matrixUnits & Wgmma) != 0;
  return {.name = std::string(name),
          .architecture = std::string(name) + (wgmma ? "a" : ""),
          .backend = hip ? Backend::Hip : Backend::Cuda,
          .family = chip->family,
          .matrixUnits = chip->matrixUnits,
          .lanes = hip ? 64 : 32,
          .multiprocessors = chip->multiprocessors,
          .dies = chip->dies,
          .threadsPerMultiprocessor = chip->threads,
          .registersPerMultiprocessor = hip ? 131072 : 65536,
          .sharedBytesPerBlock = chip->sharedKiB << 10,
          .l2Bytes = int64_t{chip->l2MiB} << 20,
          .clusterLimit = generation >= 90 ? 8 : 1,
          .hasAsyncCopy = !hip,
          .hasPredicatedLoads = !hip,
          .hasTensorCopy = wgmma,
          .hasDependentLaunch = generation >= 90};
}

} // namespace kgen
