// The emulator as a device. Its memory is the host's, and a launch returns when it has finished.
#include "KernelCompiler.h"

#include "kgen/Emulator/Emulator.h"
#include "kgen/Runtime/Device.h"
#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

#include <cstring>
#include <map>
#include <mutex>

namespace kgen {
namespace {

struct OutOfMemory : std::bad_alloc {
  const char *what() const noexcept override {
    return "the emulator is out of memory for a tensor, a workspace or a launch (see ulimit -v and "
           "ulimit -d)";
  }
};

class EmulatorCompiler final : public KernelCompiler {
public:
  std::string identity() const override { return "emulator " + host.identity; }

  void compile(const KernelSource &source, const Target &target, Kernel &kernel) const override {
    kernel.binary = emulator::compile(host, source.body, target);
  }

private:
  emulator::HostCompiler host = emulator::findHostCompiler();
};

class EmulatorDevice final : public Device {
public:
  explicit EmulatorDevice(Target target) : chip(std::move(target)) {}

  Place place() const override { return {}; }
  std::string model() const override { return "the emulator"; }
  const Target &target() const override { return chip; }
  std::shared_ptr<const KernelCompiler> compiler() const override { return findHostCompiler(); }

  const void *load(const Kernel &kernel) override {
    Lock lock(mutex);
    auto found = loaded.find(kernel.key);
    if (found == loaded.end())
      found = loaded.emplace(kernel.key, Loaded{{kernel.binary, chip}, kernel.sharedBytes}).first;
    return &found->second;
  }

  /// The emulator checks them at each launch.
  void checkLimits(const Launch &launch) const override {}

  void launch(const void *function, const Launch &launch, const Frame &frame) override {
    emulator::Memory memory{.workspace = {frame.workspace, 0, frame.workspaceBytes}};
    for (size_t index = 0; index < frame.tensors.size(); ++index) {
      const auto &[range, written] = frame.accesses[index];
      const Scalar &scalar = frame.scalars[index];
      const auto *integer = std::get_if<int64_t>(&scalar);
      memory.slots.push_back(
          {.buffer = {frame.tensors[index], range.begin, range.end, written},
           .real = integer ? static_cast<double>(*integer) : std::get<double>(scalar),
           .integer = integer ? *integer : 0});
    }
    const auto &[kernel, sharedBytes] = *static_cast<const Loaded *>(function);
    try {
      kernel.run(launch, sharedBytes, memory);
    } catch (const std::bad_alloc &) {
      throw OutOfMemory();
    }
  }

  std::shared_ptr<void> allocate(int64_t bytes) override {
    if (bytes == 0)
      return nullptr;
    constexpr std::align_val_t Alignment{256};
    std::shared_ptr<void> memory(operator new(bytes, Alignment, std::nothrow),
                                 [](void *owned) { operator delete(owned, Alignment); });
    if (!memory)
      throw OutOfMemory();
    emulator::poison({memory.get(), 0, bytes});
    return memory;
  }

  void upload(void *to, const void *from, int64_t bytes) override {
    if (bytes != 0)
      std::memcpy(to, from, bytes);
  }
  void download(void *to, const void *from, int64_t bytes) override { upload(to, from, bytes); }
  void synchronize(void *stream) override {}

  std::unique_ptr<Graph> beginCapture() override {
    throw ToolchainError("the emulator cannot capture a graph");
  }

private:
  struct Loaded {
    emulator::Kernel kernel;
    int sharedBytes;
  };

  Target chip;
  std::mutex mutex;
  std::map<std::string, Loaded> loaded;
};

} // namespace

std::shared_ptr<const KernelCompiler> findHostCompiler() {
  return std::make_shared<EmulatorCompiler>();
}

Device &emulatorOf(const Target &target) {
  static std::mutex mutex;
  Lock lock(mutex);
  static auto *devices = new std::map<std::string, EmulatorDevice>;
  return devices->try_emplace(target.name, target).first->second;
}

} // namespace kgen
