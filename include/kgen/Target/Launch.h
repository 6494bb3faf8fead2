// One kernel launch as plain data: what the compiler hands to a driver or the emulator.
#pragma once

#include "kgen/Support/DType.h"

#include <string>
#include <variant>
#include <vector>

namespace kgen {

/// A place in the memory of a call.
struct Address {
  static constexpr int Workspace = -1;
  /// The position of a tensor among the op's parameters and then results, or Workspace.
  int slot = Workspace;
  /// In bytes, from the tensor's first element.
  int64_t offset = 0;
};

/// The value of the scalar parameter at `slot`, passed as f32, i32 or i64.
struct ScalarArgument {
  int slot = 0;
  DType type = DType::F32;
};

/// A size or stride, passed as i32 or i64.
struct SizeArgument {
  int64_t value = 0;
  DType type = DType::I32;
};

/// A tensor map for TMA, passed by value. Axes run from the innermost, whose stride is one
/// element. Elements out of range read as zero.
struct TensorMapArgument {
  Address base;
  int elementBytes = 0;
  std::vector<int64_t> shape;
  /// In bytes, for all axes but the innermost.
  std::vector<int64_t> strides;
  std::vector<int64_t> box;
  /// 0, 32, 64 or 128.
  int swizzleBytes = 0;

  /// Along one axis, an im2col copy starts its pixels from `lower` on, `step` apart, and below the
  /// size plus `upper`.
  struct Window {
    int64_t lower = 0, upper = 0, step = 1;
  };
  /// Empty for a tiled map. An im2col map has one for each axis but the first and the last, and its
  /// box is `box[0]` channels of `box[1]` pixels.
  std::vector<Window> windows;
};

/// The bits of each corner and offset in an im2col map with this many windows, and the longest
/// step.
constexpr int im2colBits(int64_t windows) { return static_cast<int>(16 / windows); }
constexpr int64_t LongestIm2colStep = 8;

using KernelArgument = std::variant<Address, ScalarArgument, SizeArgument, TensorMapArgument>;

/// Grids and blocks have one dimension.
struct Launch {
  int64_t blocks = 0;
  int threads = 0;
  /// Blocks per cluster.
  int cluster = 1;
  /// Allows programmatic dependent launch: the kernel itself waits for the previous one.
  bool overlap = false;
  std::vector<KernelArgument> arguments;
};

/// `prelude + body` is a whole CUDA or HIP file, which defines `extern "C" KernelName`. The
/// emulator compiles the same body after a prelude of its own.
struct KernelSource {
  std::string prelude;
  std::string body;
  /// All of it is dynamic.
  int sharedBytes = 0;
};

constexpr const char *KernelName = "kgen_kernel";

} // namespace kgen
