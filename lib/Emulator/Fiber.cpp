// The pool of stacks and the context switch.
#include "Fiber.h"

#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

#include "llvm/Support/Compiler.h"
#include "llvm/Support/MathExtras.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <vector>

#include <sys/mman.h>

namespace kgen::emulator {
namespace {

constexpr size_t GuardBytes = size_t{4} << 10;
/// Beyond the kernel's frames, there is room for the library's own calls, an exception and a signal
/// handler. It is small because a cluster has up to 8,192 stacks, which all count against a limit
/// on the process's memory.
constexpr size_t RoomBytes = size_t{LLVM_ADDRESS_SANITIZER_BUILD ? 256 : 32} << 10;
/// Sizes are rounded to this, so that most kernels can use each other's stacks.
constexpr size_t StepBytes = size_t{16} << 10;
/// What stays mapped between launches.
constexpr size_t PoolBytes = size_t{32} << 20;

/// Stacks of the size that was last given back.
struct Pool {
  Pool() { stacks.reserve(PoolBytes / RoomBytes); }

  size_t stackBytes = 0;
  std::vector<char *> stacks;
};

std::mutex poolMutex;

Pool &pool() {
  // Never destroyed, since another thread may still run a kernel when the process exits.
  static Pool &instance = *new Pool;
  return instance;
}

char *takeStack(size_t bytes) {
  {
    Lock lock(poolMutex);
    if (pool().stackBytes == bytes && !pool().stacks.empty()) {
      char *stack = pool().stacks.back();
      pool().stacks.pop_back();
      return stack;
    }
  }
  void *stack = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED)
    throw ToolchainError(
        "the emulator is out of memory: each thread of a cluster needs a stack of " +
        std::to_string(bytes >> 10) + " KiB (see ulimit -v, ulimit -d and vm.max_map_count)");
  // Most threads touch a few pages, and a huge page each would add up to gigabytes.
  madvise(stack, bytes, MADV_NOHUGEPAGE);
  mprotect(stack, GuardBytes, PROT_NONE);
  return static_cast<char *>(stack);
}

void giveBack(char *stack, size_t bytes) {
  Lock lock(poolMutex);
  auto &[stackBytes, stacks] = pool();
  if (stackBytes != bytes) {
    for (char *other : stacks)
      munmap(other, stackBytes);
    stacks.clear();
    stackBytes = bytes;
  }
  if ((stacks.size() + 1) * bytes <= PoolBytes)
    stacks.push_back(stack);
  else
    munmap(stack, bytes);
}

#ifdef KGEN_PORTABLE_FIBERS

void jump(Context &from, Context &to) { swapcontext(&from.state, &to.state); }

void prepare(Context &context, char *stack, size_t stackBytes, void (*entry)()) {
  getcontext(&context.state);
  context.state.uc_stack.ss_sp = stack + GuardBytes;
  context.state.uc_stack.ss_size = stackBytes - GuardBytes;
  context.state.uc_link = nullptr;
  makecontext(&context.state, entry, 0);
}

#else

// swapcontext makes a system call for the signal mask. This saves only what a callee must.
[[gnu::naked, gnu::noinline]] void jump(Context &from, Context &to) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov (%rsi), %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

void prepare(Context &context, char *stack, size_t stackBytes, void (*entry)()) {
  // Stacks that all began at the same place in a page would fight over a few cache sets.
  size_t stagger = reinterpret_cast<uintptr_t>(stack) / stackBytes % 64 * 64;
  // Six registers, the entry, and a null return address that ends a backtrace.
  void **frame = reinterpret_cast<void **>(stack + stackBytes - stagger) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void *>(entry);
  context.stackPointer = static_cast<void *>(frame);
}

#endif

#if LLVM_ADDRESS_SANITIZER_BUILD

thread_local Context *left = nullptr;

void announceSwitch(void **saved, Context &from, Context &to) {
  left = &from;
  __sanitizer_start_switch_fiber(saved, to.bottom, to.bytes);
}

void confirmSwitch(void *saved) {
  __sanitizer_finish_switch_fiber(saved, &left->bottom, &left->bytes);
}

#else

void announceSwitch(void **, Context &, Context &) {}
void confirmSwitch(void *) {}

#endif

} // namespace

Fiber::Fiber(size_t frameBytes)
    : stackBytes(GuardBytes + llvm::alignTo(frameBytes + RoomBytes, StepBytes)),
      stack(takeStack(stackBytes)) {}

Fiber::~Fiber() {
  // Whatever is mapped here next must not inherit the poison of frames that never returned.
  __asan_unpoison_memory_region(stack, stackBytes);
  giveBack(stack, stackBytes);
}

void Fiber::restart(void (*entry)()) {
  context.bottom = stack + GuardBytes;
  context.bytes = stackBytes - GuardBytes;
  // The frames of the flow before never returned.
  __asan_unpoison_memory_region(context.bottom, context.bytes);
  prepare(context, stack, stackBytes, entry);
}

void switchContext(Context &from, Context &to) {
  void *saved = nullptr;
  announceSwitch(&saved, from, to);
  jump(from, to);
  confirmSwitch(saved);
}

void leaveFor(Context &to) {
  static thread_local Context discarded;
  announceSwitch(nullptr, discarded, to);
  jump(discarded, to);
  std::abort();
}

void enterFiber() { confirmSwitch(nullptr); }

} // namespace kgen::emulator
