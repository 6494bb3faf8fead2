// Stands in for the two functions that would tie kgen to glibc 2.36 and GCC 12's C++ library. Only
// LLVM calls them, and the linker sends those calls here.
#include <condition_variable>
#include <cstdint>
#include <cstdlib>

#include <unistd.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses the names.
extern "C" {

uint32_t __wrap_arc4random() {
  uint32_t bits = 0;
  return getentropy(&bits, sizeof bits) == 0 ? bits : static_cast<uint32_t>(random());
}

/// std::condition_variable::wait.
void __wrap__ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE(
    std::condition_variable *self, std::unique_lock<std::mutex> &lock) {
  pthread_cond_wait(self->native_handle(), lock.mutex()->native_handle());
}
}
// NOLINTEND(bugprone-reserved-identifier)
