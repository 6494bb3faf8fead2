// Compiled kernels, and the cache that keeps them in memory and on disk.
#pragma once

#include <cstdint>
#include <string>

namespace kgen {

/// One cache entry.
struct Kernel {
  std::string key;
  std::string config;
  std::string source;
  /// A cubin, an AMD code object or, for the emulator, a shared object.
  std::string binary;
  /// What the run-time compiler printed.
  std::string log;
  /// Per thread; 0 on the emulator.
  int registers = 0;
  int sharedBytes = 0;
  /// Per thread.
  int spillBytes = 0;
  /// Local memory per thread, spills included.
  int scratchBytes = 0;
};

/// Counts of kernels, in this process.
struct CacheStats {
  int64_t compiles = 0;
  int64_t diskHits = 0;
  int64_t memoryHits = 0;
};

CacheStats cacheStats();

/// KGEN_CACHE_DIR, or "kgen" in the user's XDG cache folder. Empty if the user has no home.
std::string cacheFolder();

} // namespace kgen
