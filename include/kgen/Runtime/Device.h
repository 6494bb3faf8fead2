// Something that runs kernels: an NVIDIA GPU, an AMD GPU or the emulator.
#pragma once

#include "kgen/Runtime/Cache.h"
#include "kgen/Target/Launch.h"
#include "kgen/Target/Target.h"

#include <memory>
#include <span>

namespace kgen {

class KernelCompiler;

/// Where an array's memory is.
struct Place {
  enum class Kind : uint8_t { Host, Cuda, Hip };
  Kind kind = Kind::Host;
  int index = 0;

  /// Such as "cpu" or "cuda:1".
  std::string name() const;
  bool operator==(const Place &) const = default;
};

/// The bytes that a tensor can touch, [begin, end), counted from its first element.
struct ByteRange {
  int64_t begin = 0, end = 0;
};

/// What kernels may do with one slot.
struct Access {
  /// Empty for a slot that holds no element.
  ByteRange range;
  bool written = false;
};

/// A run-time scalar.
using Scalar = std::variant<double, int64_t>;

/// What one call gives to the arguments of its launches. The spans are indexed by slot.
struct Frame {
  std::span<void *const> tensors;
  std::span<const Scalar> scalars;
  /// For devices that check accesses.
  std::span<const Access> accesses;
  void *workspace = nullptr;
  int64_t workspaceBytes = 0;
  /// A CUstream or hipStream_t; null is the legacy default stream.
  void *stream = nullptr;

  void *resolve(const Address &address) const {
    void *base = address.slot == Address::Workspace ? workspace : tensors[address.slot];
    return static_cast<char *>(base) + address.offset;
  }
};

/// Launches that were captured once, to be run many times.
class Graph {
public:
  virtual ~Graph() = default;
  /// The stream whose launches are being captured.
  virtual void *stream() const = 0;
  virtual void endCapture() = 0;
  /// Runs the launches, waits for them, and returns the seconds that they took on the device.
  virtual double replay() = 0;
};

/// Devices last as long as the process. Every method may be called on any thread, leaves that
/// thread's current device alone, and throws ToolchainError if the driver fails.
class Device {
public:
  virtual ~Device() = default;

  virtual Place place() const = 0;
  /// The product's name.
  virtual std::string model() const = 0;
  /// Its PCI address, which unlike its index is the same in every tool. Empty for the emulator.
  virtual std::string busAddress() const { return ""; }
  virtual const Target &target() const = 0;
  /// The compiler whose binaries this device can load.
  virtual std::shared_ptr<const KernelCompiler> compiler() const = 0;

  /// Makes `kernel` ready to launch, once. It is never unloaded, since a graph may refer to it.
  /// Legal while a stream is being captured.
  virtual const void *load(const Kernel &kernel) = 0;
  /// Throws ValueError for a launch beyond the device's limits.
  virtual void checkLimits(const Launch &launch) const = 0;
  virtual void launch(const void *loaded, const Launch &launch, const Frame &frame) = 0;

  /// Memory aligned to 256 bytes.
  virtual std::shared_ptr<void> allocate(int64_t bytes) = 0;
  /// Both copies are ordered with the legacy default stream, and complete when they return.
  virtual void upload(void *to, const void *from, int64_t bytes) = 0;
  virtual void download(void *to, const void *from, int64_t bytes) = 0;
  virtual void synchronize(void *stream) = 0;
  virtual bool isCapturing(void *stream) { return false; }
  virtual std::unique_ptr<Graph> beginCapture() = 0;
};

/// The GPU at `place`. Throws ToolchainError if it, or its driver, is missing.
Device &gpuAt(Place place);
/// The GPU of this index, from the vendor that first had one to give. No other GPU is opened.
/// Throws ToolchainError, saying what was tried, if there is none.
Device &findGpu(int index);
Device &emulatorOf(const Target &target);

} // namespace kgen
