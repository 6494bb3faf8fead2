// What lets a process fork or exit while other threads are in kgen.
#pragma once

#include <mutex>

namespace kgen {

/// While any thread is busy, a fork waits; so does `stopOtherThreads`. A thread must be busy to
/// hold a lock or to use MLIR or a vendor's compiler, whose state a child would otherwise inherit
/// half changed. Sections nest. One must never wait for the GIL.
class Busy {
public:
  Busy();
  Busy(const Busy &) = delete;
  ~Busy();
};

/// Suspends the thread's `Busy` sections, for a long stretch that holds no lock and changes no
/// shared state. A wait for another thread, which may be unable to become busy, needs one.
class Idle {
public:
  Idle();
  Idle(const Idle &) = delete;
  ~Idle();

private:
  int suspended;
};

/// A lock that no forked child finds held.
class Lock {
public:
  explicit Lock(std::mutex &mutex) : lock(mutex) {}

private:
  Busy busy;
  std::scoped_lock<std::mutex> lock;
};

/// Waits until no other thread is busy, and lets none become so again. Static destructors may then
/// run.
void stopOtherThreads();

} // namespace kgen
