// Stacks, and switching between them.
#pragma once

#include <cstddef>

#if !defined(__x86_64__) && !defined(KGEN_PORTABLE_FIBERS)
#define KGEN_PORTABLE_FIBERS
#endif
#ifdef KGEN_PORTABLE_FIBERS
#include <ucontext.h>
#endif

namespace kgen::emulator {

/// The most stack that a kernel's own variables may take.
constexpr size_t FrameLimit = size_t{2} << 20;

/// Where a suspended flow of control goes on.
struct Context {
#ifdef KGEN_PORTABLE_FIBERS
  ucontext_t state;
#else
  void *stackPointer = nullptr;
#endif
  /// AddressSanitizer must be told which stack is running.
  const void *bottom = nullptr;
  size_t bytes = 0;
};

/// Saves the running flow in `from`, and returns when something switches back to it.
void switchContext(Context &from, Context &to);
/// The same for a flow that nothing will switch back to.
[[noreturn]] void leaveFor(Context &to);
/// An entry must call this first.
void enterFiber();

/// A stack, borrowed from a small pool, and the flow of control on it.
class Fiber {
public:
  /// `frameBytes` is what the kernel's own functions need. Throws ToolchainError.
  explicit Fiber(size_t frameBytes);
  ~Fiber();
  Fiber(const Fiber &) = delete;
  Fiber &operator=(const Fiber &) = delete;

  /// Forgets what ran here. The next switch to `context` calls `entry`, which must not return.
  void restart(void (*entry)());

  Context context;

private:
  size_t stackBytes;
  char *stack;
};

} // namespace kgen::emulator
