// The cache's files, for the tools that look after them. docs/cache.md gives their formats.
#pragma once

#include "kgen/Runtime/Cache.h"
#include "kgen/Target/Launch.h"

#include <optional>

namespace kgen {

/// All that running a plan takes, but for its kernels' binaries.
struct StoredPlan {
  struct Step {
    /// Names the kernel's entry.
    std::string key;
    Launch launch;
  };

  /// Its name in this cache, and in a bundle. The second holds no version of kgen or a compiler.
  std::string key, portableKey;
  /// The op's name and text, and the call's specs and options.
  std::string op, text, call;
  std::string target, compiler, config;
  int64_t workspaceBytes = 0;
  std::vector<std::pair<int, int>> inPlace;
  std::vector<Step> steps;
};

/// These two give nothing for bytes that are damaged or in another format.
std::optional<Kernel> decodeKernel(std::string_view bytes);
std::optional<StoredPlan> decodePlan(std::string_view bytes);
std::string encodePlan(const StoredPlan &plan);

/// KGEN_CACHE_SIZE in bytes, or the default.
int64_t cacheSizeCap();
/// A number of bytes, which K, M, G or T may follow.
std::optional<int64_t> parseByteCount(std::string_view text);
/// Removes the least recently used entries that were compiled here until the rest fit in `bytes`,
/// and the files that dead writers left. Returns how many entries went.
int64_t trimCache(int64_t bytes);

} // namespace kgen
