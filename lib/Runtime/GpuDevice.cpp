#include "GpuDevice.h"

#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

#include <atomic>
#include <utility>

namespace kgen {

/// While any thread captures a stream, the driver by default refuses loads and allocations on
/// every thread. This lifts that for the current one.
class GpuDevice::RelaxedCapture {
public:
  explicit RelaxedCapture(const GpuDevice &device) : calls(device.calls) {
    calls.exchangeCaptureMode(&mode);
  }
  RelaxedCapture(const RelaxedCapture &) = delete;
  ~RelaxedCapture() { calls.exchangeCaptureMode(&mode); }

private:
  const driver::SharedCalls &calls;
  int mode = driver::RelaxedCapture;
};

class GpuDevice::CapturedGraph final : public Graph {
public:
  explicit CapturedGraph(const GpuDevice &device) : device(device), calls(device.calls) {}
  CapturedGraph(const CapturedGraph &) = delete;

  /// Apart from the constructor, so that a failure still runs the destructor.
  void begin() {
    Scope scope(device);
    device.check(calls.createStream(&queue, driver::NonBlockingStream), "create a stream");
    for (driver::Handle &event : events)
      device.check(calls.createEvent(&event, 0), "create an event");
    device.check(calls.beginCapture(queue, driver::RelaxedCapture), "begin a capture");
    capturing = true;
  }

  ~CapturedGraph() override {
    if (capturing)
      calls.endCapture(queue, &graph);
    for (auto [object, destroy] : {std::pair{executable, calls.destroyExecutable},
                                   {graph, calls.destroyGraph},
                                   {events[0], calls.destroyEvent},
                                   {events[1], calls.destroyEvent},
                                   {queue, calls.destroyStream}})
      if (object)
        destroy(object);
  }

  void *stream() const override { return queue; }

  void endCapture() override {
    Scope scope(device);
    capturing = false;
    device.check(calls.endCapture(queue, &graph), "end a capture");
    device.check(calls.instantiate(&executable, graph, 0), "instantiate a graph");
  }

  double replay() override {
    Scope scope(device);
    device.check(calls.recordEvent(events[0], queue), "record an event");
    device.check(calls.launchGraph(executable, queue), "launch a graph");
    device.check(calls.recordEvent(events[1], queue), "record an event");
    device.check(calls.synchronize(queue), "finish a graph");
    float milliseconds = 0;
    device.check(calls.elapsedTime(&milliseconds, events[0], events[1]), "time a graph");
    return milliseconds * 1e-3;
  }

private:
  const GpuDevice &device;
  const driver::SharedCalls &calls;
  driver::Handle queue = nullptr, graph = nullptr, executable = nullptr;
  std::array<driver::Handle, 2> events{};
  bool capturing = false;
};

void GpuDevice::fail(driver::Status status, const char *action, const std::string &object) const {
  throw ToolchainError(where.name() + " could not " + action + object + ": " + errorName(status));
}

void GpuDevice::open() {
  check(calls.init(0), "start its driver");
  int count = 0;
  check(calls.deviceCount(&count), "count the devices");
  if (where.index < 0 || where.index >= count)
    throw ToolchainError("there is no " + where.name() + ": the driver sees " +
                         std::to_string(count) + " devices");
  check(calls.deviceAt(&handle, where.index), "be opened");
}

Target GpuDevice::rowOf(const std::string &name) const {
  try {
    return lookupTarget(name);
  } catch (const ValueError &error) {
    throw ToolchainError(where.name() + " (" + model() + ") is not supported: " + error.what() +
                         ". For a newer chip, try `pip install -U kgen-jit`; with an older one, "
                         "arrays in host memory still run on the emulator");
  }
}

std::string GpuDevice::model() const {
  std::array<char, 256> name{};
  check(calls.deviceName(name.data(), name.size() - 1, handle), "give its name");
  return name.data();
}

std::string GpuDevice::busAddress() const {
  std::array<char, 32> text{};
  check(calls.busAddress(text.data(), text.size() - 1, handle), "give its PCI address");
  return text.data();
}

void GpuDevice::checkGrid(const Launch &launch, int64_t mostBlocks) const {
  if (launch.blocks > mostBlocks)
    throw ValueError("this call needs " + std::to_string(launch.blocks) + " blocks of " +
                     std::to_string(launch.threads) + " threads, but " + where.name() +
                     " launches at most " + std::to_string(mostBlocks));
}

driver::Handle GpuDevice::loadFunction(const std::string &binary, const std::string &key) const {
  RelaxedCapture relaxed(*this);
  driver::Handle module = nullptr, function = nullptr;
  check(calls.loadModule(&module, binary.c_str()), "load ", key);
  check(calls.getFunction(&function, module, KernelName), "find the kernel in ", key);
  return function;
}

const void *GpuDevice::load(const Kernel &kernel) {
  Lock lock(mutex);
  std::unique_ptr<Function> &known = functions[kernel.key];
  if (known)
    return known.get();
  auto function = std::make_unique<Function>(
      Function{nullptr, static_cast<unsigned>(kernel.sharedBytes), kernel.key, kernel.binary});
  Scope scope(*this);
  function->handle = loadFunction(function->binary, kernel.key);
  configure(*function);
  known = std::move(function);
  return known.get();
}

std::shared_ptr<void> GpuDevice::allocate(int64_t bytes) {
  if (bytes == 0)
    return nullptr;
  Scope scope(*this);
  RelaxedCapture relaxed(*this);
  void *memory = nullptr;
  check(calls.allocate(&memory, bytes), "allocate ", std::to_string(bytes) + " bytes");
  return {memory, [this](void *owned) {
            try {
              Scope scope(*this);
              RelaxedCapture relaxed(*this);
              calls.release(owned);
            } catch (const ToolchainError &) { // NOLINT(bugprone-empty-catch)
              // The driver has shut down, and taken the memory with it.
            }
          }};
}

void GpuDevice::upload(void *to, const void *from, int64_t bytes) {
  if (bytes == 0)
    return;
  Scope scope(*this);
  check(calls.upload(to, from, bytes), "copy from the host");
  // A copy from pageable memory returns once it is staged.
  synchronize(nullptr);
}

void GpuDevice::download(void *to, const void *from, int64_t bytes) {
  if (bytes == 0)
    return;
  Scope scope(*this);
  check(calls.download(to, from, bytes), "copy to the host");
}

void GpuDevice::synchronize(void *stream) {
  Scope scope(*this);
  check(calls.synchronize(stream), "finish its work");
}

bool GpuDevice::isCapturing(void *stream) {
  Scope scope(*this);
  int status = 0;
  check(calls.isCapturing(stream, &status), "tell whether a stream is being captured");
  return status != 0;
}

std::unique_ptr<Graph> GpuDevice::beginCapture() {
  auto graph = std::make_unique<CapturedGraph>(*this);
  graph->begin();
  return graph;
}

std::string Place::name() const {
  if (kind == Kind::Host)
    return "cpu";
  return (kind == Kind::Cuda ? "cuda:" : "rocm:") + std::to_string(index);
}

Device &gpuAt(Place place) {
  if (place.kind == Place::Kind::Host)
    throw ValueError("cpu is not a GPU");
  static std::mutex mutex;
  Lock lock(mutex);
  static auto *devices = new std::map<std::string, std::unique_ptr<Device>>;
  std::unique_ptr<Device> &device = (*devices)[place.name()];
  if (!device)
    device =
        place.kind == Place::Kind::Cuda ? openCudaDevice(place.index) : openHipDevice(place.index);
  return *device;
}

Device &findGpu(int index) {
  static std::atomic<Place::Kind> vendor = Place::Kind::Host;
  if (vendor != Place::Kind::Host)
    return gpuAt({vendor, index});
  std::string reasons = "there is no GPU that kgen can use";
  for (Place::Kind kind : {Place::Kind::Cuda, Place::Kind::Hip}) {
    try {
      Device &device = gpuAt({kind, index});
      vendor = kind;
      return device;
    } catch (const ToolchainError &error) {
      reasons.append("\n").append(error.what());
    }
  }
  throw ToolchainError(reasons);
}

} // namespace kgen
