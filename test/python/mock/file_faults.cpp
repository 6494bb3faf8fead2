// Preloaded, it makes files under KGEN_CACHE_DIR fail as they do on a network or a full disk.
// FAULT is "stale", "full", "read-only", or "stop", which stops the process in mid-write.
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <fcntl.h>

namespace {

bool is(const char *fault) { return std::strcmp(std::getenv("FAULT"), fault) == 0; }
bool isInCache(const char *path) {
  return std::strstr(path, std::getenv("KGEN_CACHE_DIR")) == path;
}
int failWith(int error) { return errno = error, -1; }

template <typename... Arguments> int next(const char *name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

} // namespace

extern "C" {

int faultyOpen(const char *path, int flags, int mode) __asm__("open");
int faultyOpen64(const char *path, int flags, int mode) __asm__("open64");

int faultyOpen(const char *path, int flags, int mode) {
  bool creates = (flags & O_CREAT) != 0;
  if (isInCache(path) && is("stale") && !creates)
    return failWith(ESTALE);
  if (isInCache(path) && is("read-only") && creates)
    return failWith(EROFS);
  if (isInCache(path) && is("full") && creates)
    return next("open", "/dev/full", O_WRONLY, 0);
  return next("open", path, flags, mode);
}

int faultyOpen64(const char *path, int flags, int mode) { return faultyOpen(path, flags, mode); }

int unlink(const char *path) noexcept {
  return isInCache(path) && is("stale") ? failWith(EBUSY) : next("unlink", path);
}

int flock(int, int) noexcept { return failWith(ENOLCK); }

int rename(const char *from, const char *to) noexcept {
  if (isInCache(from) && is("stop"))
    std::raise(SIGSTOP);
  return next("rename", from, to);
}

} // extern "C"
