// The cache on disk: one file an entry, written aside and renamed into place, with no locks.
// Every fault is a warning.
#pragma once

#include "kgen/Runtime/Cache.h"

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringRef.h"

#include <optional>

namespace kgen {

/// The cache's folders: what was compiled here, what came in bundles, and tuned results.
constexpr const char *LocalShelf = "v1", *BundledShelf = "bundled-v1", *TunedShelf = "tuned-v1";

/// Hands the bytes of a file, if there is one, to `accept`, which says whether they are sound.
bool readCacheFile(const char *shelf, const std::string &name,
                   llvm::function_ref<bool(llvm::StringRef)> accept);
/// Writes to the local shelf, which it keeps near its size cap.
void writeCacheFile(const std::string &name, const std::string &bytes);

/// The entry for `key`, if there is a sound one.
std::optional<Kernel> readEntry(const std::string &key);
void writeEntry(const Kernel &kernel);

} // namespace kgen
