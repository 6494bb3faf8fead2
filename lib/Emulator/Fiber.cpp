// The pool of stacks and the context switch.
#include "Fiber.h"

#include "kgen/Support/Error.h"

#include "llvm/Support/Compiler.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <vector>

#include <sys/mman.h>

namespace kgen::emulator {
namespace {

constexpr size_t GuardBytes = size_t{64} << 10;
/// Beyond the kernel's frame, there is room for the library's own calls.
constexpr size_t StackBytes = GuardBytes + FrameLimit + (size_t{260} << 10);

struct Pool {
  std::mutex mutex;
  std::vector<char *> stacks;
};

Pool &pool() {
  // Never destroyed, since another thread may still run a kernel when the process exits.
  static Pool &instance = *new Pool;
  return instance;
}

char *takeStack() {
  {
    std::scoped_lock lock(pool().mutex);
    if (!pool().stacks.empty()) {
      char *stack = pool().stacks.back();
      pool().stacks.pop_back();
      return stack;
    }
  }
  void *stack = mmap(nullptr, StackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED)
    throw ToolchainError("the emulator is out of address space for its threads' stacks");
  // Most threads touch a few pages, and a huge page each would add up to gigabytes.
  madvise(stack, StackBytes, MADV_NOHUGEPAGE);
  mprotect(stack, GuardBytes, PROT_NONE);
  return static_cast<char *>(stack);
}

#ifdef KGEN_PORTABLE_FIBERS

void jump(Context &from, Context &to) { swapcontext(&from.state, &to.state); }

void prepare(Context &context, char *stack, void (*entry)()) {
  getcontext(&context.state);
  context.state.uc_stack.ss_sp = stack + GuardBytes;
  context.state.uc_stack.ss_size = StackBytes - GuardBytes;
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

void prepare(Context &context, char *stack, void (*entry)()) {
  // Stacks that all began at the same place in a page would fight over a few cache sets.
  size_t stagger = reinterpret_cast<uintptr_t>(stack) / StackBytes % 64 * 64;
  // Six registers, the entry, and a null return address that ends a backtrace.
  void **frame = reinterpret_cast<void **>(stack + StackBytes - stagger) - 8;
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

Fiber::Fiber() : stack(takeStack()) {}

Fiber::~Fiber() {
  std::scoped_lock lock(pool().mutex);
  pool().stacks.push_back(stack);
}

void Fiber::restart(void (*entry)()) {
  context.bottom = stack + GuardBytes;
  context.bytes = StackBytes - GuardBytes;
  // The frames of the flow before never returned.
  __asan_unpoison_memory_region(context.bottom, context.bytes);
  prepare(context, stack, entry);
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
