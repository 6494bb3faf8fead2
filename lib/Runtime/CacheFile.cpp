// An entry is, with every number in 8 little-endian bytes:
//
//   "kgen kernel 1\n"
//   registers, shared bytes, spill bytes, scratch bytes
//   key, config, source, log, binary: each as its length and its bytes
//   the XXH3 checksum of all the above
//
// A driver takes a binary with no length and trusts it, so nothing unchecked may leave this file.
#include "CacheFile.h"

#include "Warnings.h"

#include "llvm/ADT/SmallString.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/raw_ostream.h"
#include "llvm/Support/xxhash.h"

#include <array>
#include <unistd.h>

namespace kgen {
namespace {

namespace fs = llvm::sys::fs;

constexpr llvm::StringLiteral Magic = "kgen kernel 1\n";
constexpr std::array Numbers = {&Kernel::registers, &Kernel::sharedBytes, &Kernel::spillBytes,
                                &Kernel::scratchBytes};
constexpr std::array Texts = {&Kernel::key, &Kernel::config, &Kernel::source, &Kernel::log,
                              &Kernel::binary};
constexpr size_t NumberBytes = 8;

std::string encode(const Kernel &kernel) {
  std::string bytes = Magic.str();
  auto put = [&](uint64_t number) {
    bytes.resize(bytes.size() + NumberBytes);
    llvm::support::endian::write64le(&bytes[bytes.size() - NumberBytes], number);
  };
  for (auto field : Numbers)
    put(kernel.*field);
  for (auto field : Texts) {
    put((kernel.*field).size());
    bytes += kernel.*field;
  }
  put(llvm::xxh3_64bits(bytes));
  return bytes;
}

std::optional<Kernel> decode(llvm::StringRef bytes) {
  if (bytes.size() < Magic.size() + NumberBytes || !bytes.starts_with(Magic))
    return std::nullopt;
  llvm::StringRef rest = bytes.drop_back(NumberBytes);
  if (llvm::support::endian::read64le(rest.end()) != llvm::xxh3_64bits(rest))
    return std::nullopt;

  rest = rest.drop_front(Magic.size());
  bool whole = true;
  auto take = [&](size_t size) {
    whole &= size <= rest.size();
    llvm::StringRef part = rest.take_front(size);
    rest = rest.substr(size);
    return part;
  };
  auto takeNumber = [&] {
    llvm::StringRef part = take(NumberBytes);
    return whole ? llvm::support::endian::read64le(part.begin()) : 0;
  };
  Kernel kernel;
  for (auto field : Numbers)
    kernel.*field = static_cast<int>(takeNumber());
  for (auto field : Texts)
    kernel.*field = take(takeNumber()).str();
  if (!whole || !rest.empty())
    return std::nullopt;
  return kernel;
}

/// Where entries of this format are, or "".
std::string entryFolder() {
  std::string root = cacheFolder();
  return root.empty() ? root : root + "/v1";
}

std::string entryPath(const std::string &folder, const std::string &key) {
  return folder + "/" + key + ".kernel";
}

/// An entry is code that this process will run, so a folder open to everyone is not a cache.
bool isTrusted(const std::string &folder) {
  fs::file_status status;
  if (fs::status(folder, status) || !(status.permissions() & fs::others_write))
    return true;
  warnOnce("cache", "the cache " + folder + " is not used, because any user may write to it");
  return false;
}

std::error_code publish(const std::string &folder, const Kernel &kernel) {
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
  file << encode(kernel);
  file.close();
  std::error_code error = file.error();
  file.clear_error();
  if (!error)
    error = fs::rename(path, entryPath(folder, kernel.key));
  if (error)
    unlink(path.c_str());
  return error;
}

} // namespace

std::string cacheFolder() {
  if (const char *folder = std::getenv("KGEN_CACHE_DIR"); folder && *folder)
    return folder;
  // The XDG convention ignores a relative path.
  if (const char *folder = std::getenv("XDG_CACHE_HOME"); folder && *folder == '/')
    return std::string(folder) + "/kgen";
  llvm::SmallString<256> home;
  if (llvm::sys::path::home_directory(home) && !home.empty())
    return std::string(home) + "/.cache/kgen";
  return "";
}

std::optional<Kernel> readEntry(const std::string &key) {
  std::string folder = entryFolder();
  if (folder.empty() || !isTrusted(folder))
    return std::nullopt;
  std::string path = entryPath(folder, key);
  // Volatile means read, not mapped: a mapping faults when the file is cut short under it.
  auto file = llvm::MemoryBuffer::getFile(path, /*IsText=*/false, /*RequiresNullTerminator=*/true,
                                          /*IsVolatile=*/true);
  if (!file)
    return std::nullopt;
  std::optional<Kernel> kernel = decode((*file)->getBuffer());
  if (kernel && kernel->key == key)
    return kernel;
  warnOnce("cache", "the cache entry " + path + " is damaged, and will be rebuilt");
  return std::nullopt;
}

void writeEntry(const Kernel &kernel) {
  constexpr const char *Outcome =
      "; kernels are kept in memory only. KGEN_CACHE_DIR sets the folder";
  std::string folder = entryFolder();
  if (folder.empty())
    return warnOnce("cache", std::string("there is no home folder for the cache") + Outcome);
  if (!isTrusted(folder))
    return;
  if (std::error_code error = publish(folder, kernel))
    warnOnce("cache", "cannot write to the cache " + folder + ": " + error.message() + Outcome);
}

} // namespace kgen
