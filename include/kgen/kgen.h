// kgen's C++ interface. Failures are the exceptions of Support/Error.h. Programs may fill in the
// structs by position, so a new field goes at the end.
#pragma once

#include "kgen/Support/DType.h"
#include "kgen/Support/Error.h"

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#define KGEN_PUBLIC __attribute__((visibility("default")))

namespace kgen {

/// The `device` of host memory, on which ops run in the emulator. GPUs count from 0.
constexpr int Host = -1;

/// Whether there is a GPU that kgen can use.
KGEN_PUBLIC bool hasGpu();
/// Waits for a stream of a GPU.
KGEN_PUBLIC void synchronize(int device, void *stream = nullptr);

/// Typed, strided memory. Copies share it.
struct KGEN_PUBLIC Tensor {
  void *data = nullptr;
  DType type = DType::F32;
  std::vector<int64_t> shape;
  /// In elements. Empty means row-major.
  std::vector<int64_t> strides;
  int device = Host;
  /// Null if the caller keeps the memory alive.
  std::shared_ptr<void> owner;

  /// Row-major and uninitialised.
  static Tensor allocate(DType type, std::vector<int64_t> shape, int device);
  /// These copy the bytes of a dense tensor in memory order, after the legacy default stream.
  void copyFromHost(const void *from) const;
  void copyToHost(void *to) const;
};

/// Omitted, a tensor, a scalar, or the name of a function.
using Argument = std::variant<std::monostate, Tensor, double, int64_t, std::string>;

/// All of a call but its arguments.
struct CallSettings {
  /// The sizes and types that the arguments leave open.
  std::map<std::string, int64_t> sizes;
  std::map<std::string, DType> types;
  /// Empty, or a tensor for each result.
  std::vector<Tensor> out;
  /// A CUstream or hipStream_t; null is the legacy default stream.
  void *stream = nullptr;
  /// Scratch memory of `Operator::workspaceBytes`, aligned to 256, that is this call's alone until
  /// its kernels end. With none, a call that needs some allocates it and waits for the stream.
  void *workspace = nullptr;

  std::optional<std::string> target, config;
  bool tf32 = false, batchInvariant = false, fp8FastAccumulate = false;
  int smMargin = 0;
};

/// An op with its plans. Copies share them, and may be used from several threads.
class KGEN_PUBLIC Operator {
public:
  /// The op called `name`, or the last. Imports are sought beside the file, then in the library.
  static Operator jit(const std::string &source, const std::string &name = "");
  static Operator load(const std::string &path, const std::string &name = "");

  /// Compiles what the arguments need, once, enqueues the kernels and returns the results.
  std::vector<Tensor> operator()(const std::vector<Argument> &arguments,
                                 const CallSettings &settings = {}) const;
  /// Compiles for this call, and runs nothing.
  int64_t workspaceBytes(const std::vector<Argument> &arguments,
                         const CallSettings &settings = {}) const;

  /// The op that gives the gradients of the tensors `wrt`. It takes all of this op's parameters,
  /// then a gradient for each result, then the `saved` results.
  Operator gradient(const std::vector<std::string> &wrt,
                    const std::vector<std::string> &saved = {}) const;

private:
  struct State;
  explicit Operator(std::shared_ptr<State> state) : state(std::move(state)) {}
  std::shared_ptr<State> state;
};

} // namespace kgen
