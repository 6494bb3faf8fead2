// What the two vendors' devices do alike.
#pragma once

#include "DriverApi.h"

#include "kgen/Runtime/Device.h"

#include <map>
#include <mutex>

namespace kgen {

class GpuDevice : public Device {
public:
  Place place() const final { return where; }
  std::string model() const final;
  std::string busAddress() const final;
  const Target &target() const final { return chip; }
  const void *load(const Kernel &kernel) final;
  std::shared_ptr<void> allocate(int64_t bytes) final;
  void upload(void *to, const void *from, int64_t bytes) final;
  void download(void *to, const void *from, int64_t bytes) final;
  void synchronize(void *stream) final;
  bool isCapturing(void *stream) final;
  std::unique_ptr<Graph> beginCapture() final;

protected:
  /// What `load` returns.
  struct Function {
    driver::Handle handle = nullptr;
    unsigned sharedBytes = 0;
    std::string key;
    /// A driver that loads lazily may read it later.
    std::string binary;
  };

  /// Makes the device current on this thread while it lives.
  class Scope {
  public:
    explicit Scope(const GpuDevice &device) : device(device), previous(device.enter()) {}
    Scope(const Scope &) = delete;
    ~Scope() {
      if (previous != Unchanged)
        device.leave(previous);
    }

  private:
    const GpuDevice &device;
    int previous;
  };

  GpuDevice(Place place, const driver::SharedCalls &calls) : where(place), calls(calls) {}

  /// Finds the driver's handle for the device. Throws ToolchainError if there is no such device.
  void open();
  /// Throws ToolchainError if kgen has no such target.
  Target rowOf(const std::string &name) const;
  /// The kernel in a binary, or in PTX.
  driver::Handle loadFunction(const std::string &binary, const std::string &key) const;
  void check(driver::Status status, const char *action, const std::string &object = "") const {
    if (status != 0)
      fail(status, action, object);
  }
  void checkGrid(const Launch &launch, int64_t mostBlocks) const;

  /// What `enter` returns when the device was current already.
  static constexpr int Unchanged = -1;
  /// Makes the device current, and returns what `leave` needs to undo that.
  virtual int enter() const = 0;
  virtual void leave(int previous) const = 0;
  virtual std::string errorName(driver::Status status) const = 0;
  /// Called once for each function, before any launch of it.
  virtual void configure(const Function &function) const {}

  int handle = 0;
  Target chip;

private:
  class CapturedGraph;
  class RelaxedCapture;
  [[noreturn]] void fail(driver::Status status, const char *action,
                         const std::string &object) const;

  Place where;
  const driver::SharedCalls &calls;
  std::mutex mutex;
  std::map<std::string, std::unique_ptr<Function>> functions;
};

std::unique_ptr<Device> openCudaDevice(int index);
std::unique_ptr<Device> openHipDevice(int index);

} // namespace kgen
