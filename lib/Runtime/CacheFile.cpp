#include "CacheFile.h"

#include "Warnings.h"

#include "kgen/Runtime/CacheEntries.h"
#include "kgen/Support/Paths.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallString.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/raw_ostream.h"
#include "llvm/Support/xxhash.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace kgen {
namespace {

namespace fs = llvm::sys::fs;

constexpr int64_t DefaultCap = int64_t{2} << 30;
/// The folder is measured about this many times while a cap's worth of entries is written.
constexpr int64_t ScansPerCap = 32;

/// Empty if there is no cache.
std::string folderOf(const char *shelf) {
  std::string root = cacheFolder();
  return root.empty() ? root : root + "/" + shelf;
}

/// An entry is code that this process will run, so a folder open to everyone is not a cache.
bool isTrusted(const std::string &folder) {
  fs::file_status status;
  if (fs::status(folder, status) || !(status.permissions() & fs::others_write))
    return true;
  warnOnce("cache", "the cache " + folder + " is not used, because any user may write to it");
  return false;
}

std::error_code publish(const std::string &folder, const std::string &name,
                        const std::string &bytes) {
  if (std::error_code error = fs::create_directories(folder, true, fs::owner_all))
    return error;
  int descriptor = -1;
  llvm::SmallString<256> aside;
  // The name is drawn apart from the folder, whose own name may hold '%'.
  fs::createUniquePath(llvm::Twine(getpid()) + "-%%%%%%%%%%%%.partial", aside, false);
  std::string path = folder + "/" + aside.c_str();
  if (std::error_code error = fs::openFileForWrite(path, descriptor, fs::CD_CreateNew, fs::OF_None,
                                                   fs::all_read | fs::owner_write))
    return error;
  // There is no sync: after a power cut, the checksum tells a torn entry.
  llvm::raw_fd_ostream file(descriptor, /*shouldClose=*/true);
  file << bytes;
  file.close();
  std::error_code error = file.error();
  file.clear_error();
  if (!error)
    error = fs::rename(path, folder + "/" + name);
  if (error)
    unlink(path.c_str());
  return error;
}

} // namespace

std::string cacheFolder() {
  if (std::string folder = pathFromEnvironment("KGEN_CACHE_DIR"); !folder.empty())
    return folder;
  // The XDG convention ignores a relative path.
  if (std::string folder = pathFromEnvironment("XDG_CACHE_HOME"); folder.starts_with('/'))
    return folder + "/kgen";
  llvm::SmallString<256> home;
  if (llvm::sys::path::home_directory(home) && !home.empty())
    return std::string(home) + "/.cache/kgen";
  return "";
}

std::optional<int64_t> parseByteCount(std::string_view text) {
  std::string lower = llvm::StringRef(text).trim().lower();
  llvm::StringRef digits = lower;
  if (!digits.consume_back("ib"))
    digits.consume_back("b");
  size_t unit =
      digits.empty() ? llvm::StringRef::npos : llvm::StringRef("kmgt").find(digits.back());
  double number = 0;
  bool hasUnit = unit != llvm::StringRef::npos;
  if (digits.drop_back(hasUnit).rtrim().getAsDouble(number))
    return std::nullopt;
  number *= static_cast<double>(hasUnit ? int64_t{1} << (10 * (unit + 1)) : 1);
  return number >= 0 && number < 0x1p62 ? std::optional(static_cast<int64_t>(number))
                                        : std::nullopt;
}

int64_t cacheSizeCap() {
  const char *text = std::getenv("KGEN_CACHE_SIZE");
  if (!text || !*text)
    return DefaultCap;
  std::optional<int64_t> bytes = parseByteCount(text);
  if (!bytes)
    warnOnce("cache size", std::string("KGEN_CACHE_SIZE is '") + text +
                               "', not a size such as 500M, so the cap is 2G");
  return bytes.value_or(DefaultCap);
}

int64_t trimCache(int64_t bytes) {
  std::string folder = folderOf(LocalShelf);
  if (folder.empty())
    return 0;
  std::vector<std::tuple<llvm::sys::TimePoint<>, int64_t, std::string>> entries;
  int64_t total = 0, removed = 0;
  auto abandoned = std::chrono::system_clock::now() - std::chrono::hours(1);
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    llvm::StringRef extension = llvm::sys::path::extension(at->path());
    auto status = at->status();
    if (!status)
      continue;
    if (extension == ".partial" && status->getLastModificationTime() < abandoned)
      unlink(at->path().c_str());
    if (extension != ".kernel" && extension != ".plan")
      continue;
    auto size = static_cast<int64_t>(status->getSize());
    entries.emplace_back(status->getLastModificationTime(), size, at->path());
    total += size;
  }
  llvm::sort(entries);
  for (const auto &[used, size, path] : entries)
    if (total > bytes && unlink(path.c_str()) == 0) {
      total -= size;
      ++removed;
    }
  return removed;
}

bool readCacheFile(const char *shelf, const std::string &name,
                   llvm::function_ref<bool(llvm::StringRef)> accept) {
  std::string folder = folderOf(shelf);
  if (folder.empty() || !isTrusted(folder))
    return false;
  std::string path = folder + "/" + name;
  // Volatile means read, not mapped: a mapping faults when the file is cut short under it.
  auto file = llvm::MemoryBuffer::getFile(path, /*IsText=*/false, /*RequiresNullTerminator=*/true,
                                          /*IsVolatile=*/true);
  if (!file)
    return false;
  bool isLocal = llvm::StringRef(shelf) == LocalShelf;
  if (!accept((*file)->getBuffer())) {
    warnOnce("cache", "the cache entry " + path + " is damaged, and " +
                          (isLocal ? "will be rebuilt" : "is not used"));
    return false;
  }
  // Eviction goes by this time, since many file systems keep no time of access.
  if (isLocal)
    utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return true;
}

void writeCacheFile(const std::string &name, const std::string &bytes) {
  constexpr const char *Outcome =
      "; kernels are kept in memory only. KGEN_CACHE_DIR sets the folder";
  std::string folder = folderOf(LocalShelf);
  if (folder.empty())
    return warnOnce("cache", std::string("there is no home folder for the cache") + Outcome);
  if (!isTrusted(folder))
    return;
  if (std::error_code error = publish(folder, name, bytes))
    return warnOnce("cache",
                    "cannot write to the cache " + folder + ": " + error.message() + Outcome);
  // Measuring the folder at every write would be slow, and processes share no count. So a write
  // measures it at random, with odds in proportion to the entry's size.
  int64_t cap = cacheSizeCap();
  if (llvm::xxh3_64bits(name) % (cap / ScansPerCap + 1) < bytes.size())
    trimCache(cap);
}

} // namespace kgen
