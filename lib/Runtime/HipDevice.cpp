// AMD GPUs, through the HIP runtime.
#include "ArgumentValue.h"
#include "GpuDevice.h"
#include "KernelCompiler.h"
#include "SharedLibrary.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/SmallVector.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MathExtras.h"
#include "llvm/Support/Path.h"

#include <algorithm>

namespace kgen {
namespace {

SharedLibrary openRuntime() {
  // A framework may bring its own copy, whose streams would mean nothing to another.
  if (std::string loaded = findLoadedLibrary("libamdhip64"); !loaded.empty())
    return SharedLibrary(loaded);
  const std::vector<std::string> names = {"libamdhip64.so.[6-9]", "libamdhip64.so"};
  std::vector<std::string> found = findLibraries(names);
  if (found.empty())
    throw ToolchainError("the HIP runtime was not found; ROCm 6 or later has it. kgen " +
                         describeSearch(names));
  // LD_LIBRARY_PATH is the user's own choice. A Python environment may hold a runtime only because
  // HIPRTC came with it, and that one may need a newer C++ library than the process has.
  const char *chosen = std::getenv("LD_LIBRARY_PATH");
  std::ranges::stable_partition(found, [&](const std::string &path) {
    return chosen &&
           llvm::is_contained(llvm::split(chosen, ':'), llvm::sys::path::parent_path(path));
  });
  std::string failures;
  for (const std::string &path : found) {
    try {
      return SharedLibrary(path);
    } catch (const ToolchainError &error) {
      failures += (failures.empty() ? "" : "\n") + std::string(error.what());
    }
  }
  throw ToolchainError(failures);
}

const driver::HipCalls &hipCalls() {
  static const driver::HipCalls calls = [] {
    SharedLibrary library = openRuntime();
    driver::HipCalls table;
#define KGEN_BIND(field, name, ...) library.bind(table.field, #name);
#define KGEN_BIND_SHARED(field, cuda, hip, ...) KGEN_BIND(field, hip)
    KGEN_SHARED_DRIVER_CALLS(KGEN_BIND_SHARED)
    KGEN_HIP_DRIVER_CALLS(KGEN_BIND)
    KGEN_BIND(errorName, hipGetErrorName)
#undef KGEN_BIND_SHARED
#undef KGEN_BIND
    return table;
  }();
  return calls;
}

class HipDevice final : public GpuDevice {
public:
  explicit HipDevice(int index) : GpuDevice({Place::Kind::Hip, index}, hipCalls()) {
    open();
    driver::hip::Properties properties{};
    check(api.properties(&properties, index), "describe itself");
    // With its features: a code object built for one xnack mode does not load in the other.
    chip = rowOf(properties.architecture.data());
    // A smaller card or a partition has fewer dies, and only their L2.
    int dies = std::min(
        llvm::divideCeilSigned(properties.multiprocessors * chip.dies, chip.multiprocessors),
        chip.dies);
    chip.l2Bytes = chip.l2Bytes / chip.dies * dies;
    chip.dies = dies;
    chip.multiprocessors = properties.multiprocessors;
  }

  std::shared_ptr<const KernelCompiler> compiler() const override { return findHiprtc(); }

  void checkLimits(const Launch &launch) const override {
    // The hardware counts a grid in threads, in 32 bits.
    checkGrid(launch, std::min<int64_t>(INT32_MAX, UINT32_MAX / launch.threads));
  }

  void launch(const void *loaded, const Launch &launch, const Frame &frame) override {
    const auto &function = *static_cast<const Function *>(loaded);
    size_t count = launch.arguments.size();
    llvm::SmallVector<uint64_t, 32> words(count);
    llvm::SmallVector<void *, 32> pointers(count);
    for (size_t index = 0; index < count; ++index) {
      words[index] = wordOf(launch.arguments[index], frame);
      pointers[index] = &words[index];
    }
    Scope scope(*this);
    check(api.launch(function.handle, static_cast<unsigned>(launch.blocks), 1, 1, launch.threads, 1,
                     1, function.sharedBytes, frame.stream, pointers.data(), nullptr),
          "launch ", function.key);
  }

private:
  int enter() const override {
    int current = 0;
    check(api.getDevice(&current), "find the current device");
    if (current == place().index)
      return Unchanged;
    check(api.setDevice(place().index), "become the current device");
    return current;
  }

  void leave(int previous) const override { api.setDevice(previous); }

  std::string errorName(driver::Status status) const override { return api.errorName(status); }

  const driver::HipCalls &api = hipCalls();
};

} // namespace

std::unique_ptr<Device> openHipDevice(int index) { return std::make_unique<HipDevice>(index); }

} // namespace kgen
