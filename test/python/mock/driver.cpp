// Stands in for the CUDA driver and the HIP runtime, with two devices. It runs no kernel. It
// refuses what the real ones would, and appends each load and launch to a file as a line of JSON.
//
// MOCK_LOG names the file, if any. MOCK_CHIP is "sm_90" or an AMD name, and MOCK_VERSION CUDA's
// version. A launch of MOCK_HANG blocks never returns, and one of MOCK_CRASH blocks ends the
// process. MOCK_ARGUMENTS is how many arguments of each launch to log. MOCK_MULTIPROCESSORS,
// MOCK_L2, MOCK_SHARED and MOCK_CLUSTER describe the card.
#include "DriverApi.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <fstream>
#include <malloc.h>
#include <map>
#include <mutex>
#include <string>
#include <unistd.h>
#include <vector>

using namespace kgen::driver;

namespace {

constexpr Status InvalidValue = 1, WrongContext = 201, CaptureForbids = 900, NoRoomForCluster = 912;

struct Function {
  int device;
  bool isPtx = false;
  unsigned sharedLimit = 48 << 10;
};

std::array<int, 2> contexts = {0, 1};
thread_local std::vector<int> contextStack;
thread_local int hipDevice = 0, captureMode = 0;
bool foreignCapture = false;
/// The stream that is being captured has one chain of nodes.
uint64_t captures = 0;
bool capturing = false;
Handle lastNode = nullptr;
std::mutex logMutex;
std::map<std::string, long> counts;

std::string setting(const char *name, const char *otherwise) {
  const char *value = std::getenv(name);
  return value ? value : otherwise;
}

int number(const char *name, const char *otherwise) { return std::stoi(setting(name, otherwise)); }
std::string chip() { return setting("MOCK_CHIP", "sm_90"); }
bool isHip() { return chip().starts_with("gfx"); }
int current() { return isHip() ? hipDevice : contextStack.empty() ? -1 : contextStack.back(); }
uint64_t address(const void *pointer) { return reinterpret_cast<uintptr_t>(pointer); }

Status record(const std::string &event,
              std::initializer_list<std::pair<const char *, uint64_t>> facts,
              void **arguments = nullptr) {
  std::scoped_lock lock(logMutex);
  ++counts[event];
  std::string path = setting("MOCK_LOG", "");
  if (path.empty())
    return 0;
  std::ofstream log(path, std::ios::app);
  log << R"({"event": ")" << event << R"(", "device": )" << current();
  for (auto [name, value] : facts)
    log << ", \"" << name << "\": " << value;
  log << R"(, "arguments": [)";
  for (int index = 0; arguments && index < std::stoi(setting("MOCK_ARGUMENTS", "0")); ++index)
    log << (index ? ", " : "") << *static_cast<uint64_t *>(arguments[index]);
  log << "]}\n";
  return 0;
}

template <typename T, typename U> Status give(T *to, U value) {
  *to = value;
  return 0;
}

/// For a call that needs a context, and that another's capture forbids.
Status unsafeCall() {
  if (current() < 0)
    return WrongContext;
  return foreignCapture && captureMode != RelaxedCapture ? CaptureForbids : 0;
}

/// The tests install this library under both vendors' names, and only one of the two has devices.
Status init(unsigned) {
  record("init", {});
  Dl_info self{};
  dladdr(&contexts, &self);
  return std::string(self.dli_fname).ends_with("libcuda.so.1") == isHip() ? InvalidValue : 0;
}

Status deviceCount(int *count) { return give(count, 2); }
Status deviceAt(int *device, int index) { return give(device, index); }
Status deviceName(char *name, int size, int) { return std::strncpy(name, "Mock", size), 0; }
Status busAddress(char *text, int size, int device) {
  return std::snprintf(text, size, "0000:%02x:00.0", device + 1), 0;
}

Status loadModule(Handle *module, const void *image) {
  if (Status status = unsafeCall())
    return status;
  *module = new Function{current()};
  if (std::memcmp(image, "\177ELF", 4) != 0) {
    static_cast<Function *>(*module)->isPtx = true;
    const char *target = std::strstr(static_cast<const char *>(image), ".target sm_");
    return target && !isHip() && setting("MOCK_NO_PTX", "").empty()
               ? record("ptx", {{"chip", std::atoi(target + 11)}})
               : InvalidValue;
  }
  return record("load", {{"machine", static_cast<const unsigned char *>(image)[18]}});
}

Status getFunction(Handle *function, Handle module, const char *name) {
  return std::strcmp(name, "kgen_kernel") == 0 ? give(function, module) : InvalidValue;
}

Status allocate(void **memory, size_t bytes) {
  if (Status status = bytes == 0 ? InvalidValue : unsafeCall())
    return status;
  *memory = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  return record("allocate", {{"bytes", bytes}, {"address", address(*memory)}});
}

Status release(void *memory) { return std::free(memory), record("release", {}); }
Status upload(void *to, const void *from, size_t bytes) { return std::memcpy(to, from, bytes), 0; }
Status download(void *to, const void *from, size_t bytes) { return upload(to, from, bytes); }
Status createStream(Handle *stream, unsigned) { return give(stream, contexts.data()); }
Status destroyStream(Handle) { return 0; }
Status synchronize(Handle stream) {
  return capturing ? CaptureForbids : record("synchronize", {{"stream", address(stream)}});
}
Status isCapturing(Handle, int *status) { return give(status, capturing); }
Status exchangeCaptureMode(int *mode) { return std::swap(*mode, captureMode), 0; }
Status beginCapture(Handle stream, int) {
  capturing = true, lastNode = nullptr, ++captures;
  return record("capture", {{"stream", address(stream)}});
}
Status endCapture(Handle stream, Handle *graph) { return capturing = false, give(graph, stream); }
Status instantiate(Handle *to, Handle graph, unsigned long long) { return give(to, graph); }
Status launchGraph(Handle graph, Handle) { return graph ? record("replay", {}) : InvalidValue; }
Status destroyGraph(Handle) { return 0; }
Status destroyExecutable(Handle) { return 0; }
Status createEvent(Handle *event, unsigned) { return give(event, contexts.data()); }
Status recordEvent(Handle, Handle) { return 0; }
Status elapsedTime(float *milliseconds, Handle, Handle) { return give(milliseconds, 2.56F); }
Status destroyEvent(Handle) { return 0; }

Status launch(Handle handle, const cuda::LaunchConfig &config, void **arguments) {
  const auto &function = *static_cast<Function *>(handle);
  if (function.device != current())
    return WrongContext;
  while (setting("MOCK_HANG", "") == std::to_string(config.grid[0]))
    pause();
  if (setting("MOCK_CRASH", "") == std::to_string(config.grid[0]))
    _exit(70);
  uint64_t cluster = 1, overlap = 0;
  for (unsigned index = 0; index < config.attributeCount; ++index) {
    auto [id, value] = config.attributes[index];
    if (id == cuda::ClusterDimension && value[1] == 1 && value[2] == 1)
      cluster = value[0];
    else if (id == cuda::ProgrammaticStreamSerialization)
      overlap = value[0];
    else
      return InvalidValue;
  }
  if (cluster > number("MOCK_CLUSTER", "8"))
    return NoRoomForCluster;
  if (config.grid[0] == 0 || config.grid[0] % cluster != 0 || config.block[0] > 1024 ||
      config.grid[1] * config.grid[2] * config.block[1] * config.block[2] != 1 ||
      config.sharedBytes >
          (isHip() ? (chip().starts_with("gfx950") ? 160 : 64) << 10 : function.sharedLimit))
    return InvalidValue;
  return record("launch",
                {{"blocks", config.grid[0]},
                 {"shared", config.sharedBytes},
                 {"stream", address(config.stream)},
                 {"cluster", cluster},
                 {"overlap", overlap}},
                arguments);
}

} // namespace

extern "C" {

// Controls for the tests.
void mockLaunchForeignKernel() { lastNode = static_cast<char *>(lastNode) + 1; }
void mockSetCapturing(int capturing) { foreignCapture = capturing != 0; }
long mockCount(const char *event) {
  std::scoped_lock lock(logMutex);
  return counts[event];
}
long mockHeapBytes() { return mallinfo2().uordblks + mallinfo2().hblkhd; }
int mockCurrentDevice() { return current(); }
void mockSetDevice(int device) {
  hipDevice = device;
  contextStack = {device};
}

// The shared calls are the functions above, under each vendor's name.
#define EXPORT(body, name, parameters)                                                             \
  void *resolve_##name() { return reinterpret_cast<void *>(body); }                                \
  Status name parameters __attribute__((ifunc("resolve_" #name)));
#define EXPORT_BOTH(body, cuda, hip, parameters)                                                   \
  EXPORT(body, cuda, parameters) EXPORT(body, hip, parameters)
KGEN_SHARED_DRIVER_CALLS(EXPORT_BOTH)

Status cuModuleUnload(Handle) { return record("unload", {}); }
Status hipModuleUnload(Handle module) { return cuModuleUnload(module); }

Status cuDriverGetVersion(int *to) {
  return give(to, isHip() ? 0 : std::stoi(setting("MOCK_VERSION", "13000")));
}
const char *hipGetErrorName(Status status) {
  return status == InvalidValue ? "MOCK_INVALID_VALUE" : "MOCK_WRONG_STATE";
}
Status cuGetErrorName(Status status, const char **to) { return give(to, hipGetErrorName(status)); }

Status cuDeviceGetAttribute(int *to, int attribute, int) {
  int capability = std::stoi(chip().substr(3));
  switch (attribute) {
  case cuda::MultiprocessorCount:
    return give(to, number("MOCK_MULTIPROCESSORS", "77"));
  case cuda::L2Bytes:
    return give(to, number("MOCK_L2", "52428800"));
  case cuda::MostSharedBytesPerBlock:
    return give(to, number("MOCK_SHARED", "232448"));
  case cuda::CapabilityMajor:
    return give(to, capability / 10);
  case cuda::CapabilityMinor:
    return give(to, capability % 10);
  default:
    return InvalidValue;
  }
}

Status cuDevicePrimaryCtxRetain(Handle *to, int device) {
  record("context", {{"index", device}});
  return give(to, &contexts[device]);
}
Status cuCtxGetCurrent(Handle *to) {
  return give(to, current() < 0 ? nullptr : &contexts[current()]);
}
Status cuCtxPushCurrent_v2(Handle context) {
  return contextStack.push_back(*static_cast<int *>(context)), 0;
}
Status cuCtxPopCurrent_v2(Handle *to) { return cuCtxGetCurrent(to), contextStack.pop_back(), 0; }

Status cuFuncSetAttribute(Handle function, int attribute, int value) {
  if (attribute != cuda::MaxDynamicSharedBytes || value > number("MOCK_SHARED", "232448"))
    return InvalidValue;
  static_cast<Function *>(function)->sharedLimit = value;
  return record(static_cast<Function *>(function)->isPtx ? "ptx limit" : "limit",
                {{"shared", value}});
}

Status cuOccupancyMaxPotentialClusterSize(int *to, Handle function,
                                          const cuda::LaunchConfig *config) {
  const auto &own = *static_cast<Function *>(function);
  if (own.device != current() || config->sharedBytes > own.sharedLimit)
    return InvalidValue;
  return give(to, number("MOCK_CLUSTER", "8"));
}

Status cuLaunchKernelEx(const cuda::LaunchConfig *config, Handle function, void **arguments,
                        void **extra) {
  mockLaunchForeignKernel();
  return extra ? InvalidValue : launch(function, *config, arguments);
}

Status cuStreamGetCaptureInfo_v2(Handle, int *status, uint64_t *id, Handle *, const Handle **nodes,
                                 size_t *count) {
  *id = captures, *nodes = &lastNode, *count = lastNode != nullptr;
  return give(status, capturing ? cuda::CaptureActive : 0);
}

Status cuTensorMapEncodeTiled(cuda::TensorMap *map, int type, uint32_t rank, void *base,
                              const uint64_t *shape, const uint64_t *strides, const uint32_t *box,
                              const uint32_t *steps, int interleave, int swizzle, int promotion,
                              int fill) {
  if (current() < 0)
    return WrongContext;
  unsigned innerBytes = box[0] * (type == cuda::MapU64 ? 8 : 1 << type);
  bool legal = address(map) % 128 == 0 && address(base) % 16 == 0 && rank >= 1 && rank <= 5 &&
               innerBytes % 16 == 0 && (swizzle == 0 || innerBytes <= 16U << swizzle) &&
               interleave == cuda::NoInterleave && fill == cuda::FillWithZeros;
  for (uint32_t axis = 0; legal && axis < rank; ++axis)
    legal = shape[axis] >= 1 && box[axis] >= 1 && box[axis] <= 256 && steps[axis] == 1 &&
            (axis == 0 || strides[axis - 1] % 16 == 0);
  if (!legal)
    return InvalidValue;
  map->opaque[0] = address(base);
  return record("map", {{"base", address(base)}, {"inner", shape[0]}, {"promotion", promotion}});
}

Status cuTensorMapEncodeIm2col(cuda::TensorMap *map, int, uint32_t rank, void *base,
                               const uint64_t *, const uint64_t *, const int *lower,
                               const int *upper, uint32_t channels, uint32_t pixels,
                               const uint32_t *steps, int, int, int, int) {
  if (current() < 0)
    return WrongContext;
  if (address(map) % 128 != 0 || address(base) % 16 != 0 || rank < 3 || rank > 5 ||
      channels > 256 || pixels > 1024)
    return InvalidValue;
  map->opaque[0] = address(base);
  return record("im2col", {{"before", static_cast<unsigned>(-lower[0])},
                           {"short", static_cast<unsigned>(-upper[0])},
                           {"step", steps[1]}});
}

Status hipGetDevice(int *to) { return give(to, hipDevice); }
Status hipSetDevice(int device) { return give(&hipDevice, device); }

Status hipGetDevicePropertiesR0600(hip::Properties *to, int) {
  *to = {};
  to->multiprocessors = number("MOCK_MULTIPROCESSORS", "77");
  std::ranges::copy(chip(), to->architecture.begin());
  return 0;
}

Status hipModuleLaunchKernel(Handle function, unsigned x, unsigned y, unsigned z, unsigned threadsX,
                             unsigned threadsY, unsigned threadsZ, unsigned shared, Handle stream,
                             void **arguments, void **extra) {
  if (extra || uint64_t{x} * threadsX >> 32 != 0)
    return InvalidValue;
  return launch(function, {{x, y, z}, {threadsX, threadsY, threadsZ}, shared, stream}, arguments);
}

} // extern "C"
