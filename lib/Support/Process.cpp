#include "kgen/Support/Process.h"

#include <utility>

#include <pthread.h>

namespace kgen {
namespace {

/// Busy threads are its readers. Writers come first, or a few threads could put a fork off for
/// ever.
constexpr pthread_rwlock_t OpenGate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t gate = OpenGate;
/// How many sections this thread is in. Having closed the gate counts as one.
thread_local int depth = 0;

void leave() {
  if (--depth == 0)
    pthread_rwlock_unlock(&gate);
}

/// The child has no other thread, and its own has a new identity, which the lock would not know.
void leaveInChild() {
  gate = OpenGate;
  if (--depth != 0)
    pthread_rwlock_rdlock(&gate);
}

[[gnu::constructor]] void watchForks() { pthread_atfork(stopOtherThreads, leave, leaveInChild); }

} // namespace

Busy::Busy() {
  if (depth++ == 0)
    pthread_rwlock_rdlock(&gate);
}

Busy::~Busy() { leave(); }

Idle::Idle() : suspended(std::exchange(depth, 0)) {
  if (suspended != 0)
    pthread_rwlock_unlock(&gate);
}

Idle::~Idle() {
  if (suspended != 0)
    pthread_rwlock_rdlock(&gate);
  depth = suspended;
}

void stopOtherThreads() {
  if (depth++ == 0)
    pthread_rwlock_wrlock(&gate);
}

} // namespace kgen
