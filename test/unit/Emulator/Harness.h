// Runs hand-written kernel bodies on the emulator.
#pragma once

#include "kgen/Emulator/Emulator.h"
#include "kgen/Support/Error.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <numeric>

namespace kgen::emulator {

/// One launch of `statements`, in which `t` is the thread and `b` the block.
struct Harness {
  Harness(const std::string &parameters, const std::string &statements, int threads = 32,
          const char *targetName = "sm_90")
      : target(lookupTarget(targetName)), launch{.blocks = 1, .threads = threads},
        kernel(compile(findHostCompiler(),
                       "KG_KERNEL(" + std::to_string(threads) + ", 1) void kgen_kernel(" +
                           parameters + ") { int t = kg_thread_id(), b = kg_block_id();\n" +
                           statements + "}",
                       target),
               target) {}

  template <class T> Address addSlot(std::vector<T> &tensor) {
    memory.slots.push_back({.buffer = {tensor.data(), 0, int64_t(tensor.size() * sizeof(T))}});
    return {.slot = static_cast<int>(memory.slots.size()) - 1};
  }
  template <class... T> Harness &pass(std::vector<T> &...tensors) {
    (launch.arguments.emplace_back(addSlot(tensors)), ...);
    return *this;
  }
  /// Passes a row-major matrix as a tensor map.
  template <class T>
  Harness &passMap(std::vector<T> &matrix, int64_t columns, std::vector<int64_t> box, int swizzle) {
    launch.arguments.emplace_back(TensorMapArgument{addSlot(matrix),
                                                    sizeof(T),
                                                    {columns, std::ssize(matrix) / columns},
                                                    {columns * int64_t(sizeof(T))},
                                                    std::move(box),
                                                    swizzle});
    return *this;
  }
  /// Passes an i32 that picks one of several cases in a body, which saves compiling each.
  Harness &select(int64_t value) {
    if (launch.arguments.empty() || !std::holds_alternative<SizeArgument>(launch.arguments.back()))
      launch.arguments.emplace_back();
    launch.arguments.back() = SizeArgument{value};
    return *this;
  }

  Statistics run() const { return kernel.run(launch, sharedBytes, memory, options); }
  /// The whole message of the fault.
  std::string report() const {
    try {
      run();
    } catch (const Fault &fault) {
      return fault.what();
    }
    return "no fault";
  }
  /// The message without its block and thread, which may depend on the order of threads.
  std::string cause() const {
    std::string text = report();
    return text.starts_with("block ") ? text.substr(text.find(": ") + 2) : text;
  }

  Target target;
  Launch launch;
  Kernel kernel;
  Memory memory;
  RunOptions options;
  int sharedBytes = 4096;
};

template <class T> std::vector<T> counting(size_t count) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), T{});
  return values;
}

template <class Error, class Action> std::string messageOf(Action action) {
  try {
    action();
  } catch (const Error &error) {
    return error.what();
  }
  return "no error";
}

/// Sets an environment variable, or with null removes it, until the end of the scope.
class ScopedVariable {
public:
  ScopedVariable(const char *name, const char *value) : name(name) {
    if (const char *text = std::getenv(name))
      previous = text;
    set(value);
  }
  ScopedVariable(const ScopedVariable &) = delete;
  ScopedVariable &operator=(const ScopedVariable &) = delete;
  ~ScopedVariable() { set(previous ? previous->c_str() : nullptr); }

private:
  void set(const char *value) { value != nullptr ? setenv(name, value, 1) : unsetenv(name); }
  const char *name;
  std::optional<std::string> previous;
};

} // namespace kgen::emulator

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)
