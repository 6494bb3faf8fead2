// NVIDIA GPUs, through the driver. Kernels live in each device's primary context, which is the one
// that the CUDA runtime, and so every framework, uses.
#include "ArgumentValue.h"
#include "GpuDevice.h"
#include "KernelCompiler.h"
#include "SharedLibrary.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/DenseSet.h"
#include "llvm/ADT/SmallVector.h"

#include <algorithm>
#include <cstdlib>

namespace kgen {
namespace {

namespace cuda = driver::cuda;

SharedLibrary openDriver() {
  try {
    return SharedLibrary("libcuda.so.1");
  } catch (const ToolchainError &error) {
    throw ToolchainError(std::string("the NVIDIA driver was not found on the loader's path: ") +
                         error.what());
  }
}

const driver::CudaCalls &cudaCalls() {
  static const driver::CudaCalls calls = [] {
    SharedLibrary library = openDriver();
    driver::CudaCalls table;
    int version = 0;
    library.bind(table.version, "cuDriverGetVersion");
    if (table.version(&version) == 0 && version < 12000)
      throw ToolchainError("the NVIDIA driver runs CUDA " + spellVersion(version) +
                           ", but kgen needs 12.0 or later; install driver 525 or a later one");
#define KGEN_BIND(field, name, ...) library.bind(table.field, #name);
    KGEN_SHARED_DRIVER_CALLS(KGEN_BIND)
    KGEN_CUDA_DRIVER_CALLS(KGEN_BIND)
#undef KGEN_BIND
    return table;
  }();
  return calls;
}

/// Where a stream that is being captured has got to.
struct Capture {
  uint64_t id = 0;
  /// The node that the next one will follow; null unless there is exactly one.
  driver::Handle last = nullptr;
};

/// The nodes that this thread's launches have added to the graph that it captured last.
llvm::DenseSet<driver::Handle> &ownNodesOf(const Capture &capture) {
  thread_local uint64_t id = 0;
  thread_local llvm::DenseSet<driver::Handle> nodes;
  if (std::exchange(id, capture.id) != capture.id)
    nodes.clear();
  return nodes;
}

class CudaDevice final : public GpuDevice {
public:
  explicit CudaDevice(int index) : GpuDevice({Place::Kind::Cuda, index}, cudaCalls()) {
    open();
    check(api.version(&driverVersion), "give its driver's version");
    const char *asked = std::getenv("KGEN_PTX_TARGET");
    loadsPtx = asked != nullptr && *asked != 0;
    int capability = attribute(cuda::CapabilityMajor) * 10 + attribute(cuda::CapabilityMinor);
    chip = rowOf(loadsPtx ? asked : "sm_" + std::to_string(capability));
    if (chip.backend != Backend::Cuda)
      throw ToolchainError("KGEN_PTX_TARGET must name an NVIDIA chip, not " + chip.name);
    check(api.retainPrimaryContext(&context, handle), "start its context");

    int usual = std::exchange(chip.multiprocessors, attribute(cuda::MultiprocessorCount));
    chip.l2Bytes = attribute(cuda::L2Bytes);
    chip.sharedBytesPerBlock =
        std::min(chip.sharedBytesPerBlock, attribute(cuda::MostSharedBytesPerBlock));
    if (chip.clusterLimit > 1 && chip.multiprocessors < usual)
      chip.clusterLimit = std::clamp(largestCluster(), 1, chip.clusterLimit);
  }

  std::shared_ptr<const KernelCompiler> compiler() const override {
    return findNvrtc(target(), driverVersion, loadsPtx);
  }

  void checkLimits(const Launch &launch) const override { checkGrid(launch, INT32_MAX); }

  void launch(const void *loaded, const Launch &launch, const Frame &frame) override {
    const auto &function = *static_cast<const Function *>(loaded);
    Scope scope(*this);

    // The driver copies the arguments during the call, into the graph if it is capturing one.
    size_t count = launch.arguments.size(), mapCount = 0;
    for (const KernelArgument &argument : launch.arguments)
      mapCount += std::holds_alternative<TensorMapArgument>(argument);
    llvm::SmallVector<uint64_t, 32> words(count);
    llvm::SmallVector<void *, 32> pointers(count);
    // SmallVector does not keep an alignment this large once it moves to the heap.
    std::array<cuda::TensorMap, 4> fewMaps;
    std::vector<cuda::TensorMap> manyMaps(mapCount > fewMaps.size() ? mapCount : 0);
    cuda::TensorMap *nextMap = manyMaps.empty() ? fewMaps.data() : manyMaps.data();
    for (size_t index = 0; index < count; ++index) {
      if (const auto *map = std::get_if<TensorMapArgument>(&launch.arguments[index])) {
        check(encode(*map, frame, *nextMap), "encode a tensor map for ", function.key);
        pointers[index] = nextMap++;
      } else {
        words[index] = wordOf(launch.arguments[index], frame);
        pointers[index] = &words[index];
      }
    }

    std::array<cuda::LaunchAttribute, 2> attributes{};
    cuda::LaunchConfig config{.grid = {static_cast<unsigned>(launch.blocks), 1, 1},
                              .block = {static_cast<unsigned>(launch.threads), 1, 1},
                              .sharedBytes = function.sharedBytes,
                              .stream = frame.stream,
                              .attributes = attributes.data(),
                              .attributeCount = 0};
    if (launch.cluster > 1)
      attributes[config.attributeCount++] = {cuda::ClusterDimension,
                                             {static_cast<unsigned>(launch.cluster), 1, 1}};
    // In a stream, programmatic dependent launch always gains. In a graph it costs 0.7 us after a
    // kernel that does not release its successor early, as kgen's do. Graphs have it from
    // CUDA 12.3.
    std::optional<Capture> capture = launch.overlap ? captureOf(frame.stream) : std::nullopt;
    int early =
        launch.overlap &&
        (!capture || (driverVersion >= 12030 && ownNodesOf(*capture).contains(capture->last)));
    // A kernel without programmatic dependent launch has one parameter fewer, and the driver then
    // reads no further.
    pointers.push_back(&early);
    if (early)
      attributes[config.attributeCount++] = {cuda::ProgrammaticStreamSerialization, {1}};
    check(api.launch(&config, function.handle, pointers.data(), nullptr), "launch ", function.key);
    if (std::optional<Capture> after = capture ? captureOf(frame.stream) : std::nullopt;
        after && after->last)
      ownNodesOf(*after).insert(after->last);
  }

private:
  std::optional<Capture> captureOf(driver::Handle stream) const {
    int status = 0;
    Capture capture;
    const driver::Handle *nodes = nullptr;
    size_t count = 0;
    if (api.captureInfo(stream, &status, &capture.id, nullptr, &nodes, &count) != 0 ||
        status != cuda::CaptureActive)
      return std::nullopt;
    capture.last = count == 1 ? nodes[0] : nullptr;
    return capture;
  }

  /// A small card or a MIG slice may lack room for the usual cluster. The driver tells that only of
  /// a kernel, so this asks about an empty one whose blocks each fill a multiprocessor.
  int largestCluster() const {
    static const auto *ptx = new std::string(
        std::string(".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry ") +
        KernelName + "() { ret; }\n");
    Scope scope(*this);
    int size = 0;
    try {
      Function empty{.handle = loadFunction(*ptx, "an empty kernel"),
                     .sharedBytes = static_cast<unsigned>(chip.sharedBytesPerBlock)};
      configure(empty);
      cuda::LaunchConfig config{.grid = {static_cast<unsigned>(chip.clusterLimit), 1, 1},
                                .block = {1024, 1, 1},
                                .sharedBytes = empty.sharedBytes};
      check(api.largestCluster(&size, empty.handle, &config), "size a cluster");
    } catch (const ToolchainError &) {
      // A container may lack the driver's PTX compiler. Cubins still run there, in pairs.
      size = std::min(chip.multiprocessors, 2);
    }
    return size;
  }

  int attribute(int which) const {
    int value = 0;
    check(api.deviceAttribute(&value, which, handle), "describe itself");
    return value;
  }

  driver::Status encode(const TensorMapArgument &map, const Frame &frame,
                        cuda::TensorMap &result) const {
    // The driver refuses a rank above 5 before it reads these.
    std::array<uint64_t, 5> shape{}, strides{};
    std::array<uint32_t, 5> box{}, steps = {1, 1, 1, 1, 1};
    for (size_t axis = 0; axis < std::min(map.shape.size(), shape.size()); ++axis) {
      shape[axis] = map.shape[axis];
      box[axis] = static_cast<uint32_t>(map.box[axis]);
      if (axis > 0)
        strides[axis - 1] = map.strides[axis - 1];
    }
    // A copy only moves bits, so an unsigned type of the right width serves every element type.
    int type = map.elementBytes == 1   ? cuda::MapU8
               : map.elementBytes == 2 ? cuda::MapU16
               : map.elementBytes == 4 ? cuda::MapU32
                                       : cuda::MapU64;
    int swizzle = map.swizzleBytes == 128  ? cuda::Swizzle128
                  : map.swizzleBytes == 64 ? cuda::Swizzle64
                  : map.swizzleBytes == 32 ? cuda::Swizzle32
                                           : cuda::SwizzleNone;
    if (!map.windows.empty()) {
      std::array<int, 3> lower{}, upper{};
      for (auto [window, low, high, step] :
           llvm::zip(map.windows, lower, upper, llvm::drop_begin(steps))) {
        low = static_cast<int>(window.lower);
        high = static_cast<int>(window.upper);
        step = static_cast<uint32_t>(window.step);
      }
      return api.encodeIm2col(&result, type, static_cast<uint32_t>(map.shape.size()),
                              frame.resolve(map.base), shape.data(), strides.data(), lower.data(),
                              upper.data(), box[0], box[1], steps.data(), cuda::NoInterleave,
                              swizzle, cuda::L2Promotion256, cuda::FillWithZeros);
    }
    return api.encodeTensorMap(&result, type, static_cast<uint32_t>(map.shape.size()),
                               frame.resolve(map.base), shape.data(), strides.data(), box.data(),
                               steps.data(), cuda::NoInterleave, swizzle, cuda::L2Promotion256,
                               cuda::FillWithZeros);
  }

  int enter() const override {
    driver::Handle current = nullptr;
    check(api.currentContext(&current), "find the current context");
    if (current == context)
      return Unchanged;
    check(api.pushContext(context), "make its context current");
    return 0;
  }

  void leave(int previous) const override {
    driver::Handle popped = nullptr;
    api.popContext(&popped);
  }

  std::string errorName(driver::Status status) const override {
    const char *name = nullptr;
    return api.errorName(status, &name) == 0 ? name : "CUDA error " + std::to_string(status);
  }

  void configure(const Function &function) const override {
    if (function.sharedBytes != 0)
      check(api.setFunctionAttribute(function.handle, cuda::MaxDynamicSharedBytes,
                                     static_cast<int>(function.sharedBytes)),
            "reserve shared memory for ", function.key);
  }

  const driver::CudaCalls &api = cudaCalls();
  driver::Handle context = nullptr;
  int driverVersion = 0;
  /// It stands in for an older chip, to test that one's code.
  bool loadsPtx = false;
};

} // namespace

std::unique_ptr<Device> openCudaDevice(int index) { return std::make_unique<CudaDevice>(index); }

} // namespace kgen
