// The parts of the CUDA driver's and the HIP runtime's interfaces that kgen uses, declared here so
// that building it needs neither vendor's headers. The tests' mock drivers check each declaration
// against those headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kgen::driver {

/// 0 is success.
using Status = int;
/// A context, module, function, stream, event or graph.
using Handle = void *;

constexpr int RelaxedCapture = 2;
constexpr unsigned NonBlockingStream = 1;

/// The calls that the two have in common, as X(field, CUDA's name, HIP's name, parameters).
#define KGEN_SHARED_DRIVER_CALLS(X)                                                                \
  X(init, cuInit, hipInit, (unsigned))                                                             \
  X(deviceCount, cuDeviceGetCount, hipGetDeviceCount, (int *))                                     \
  X(deviceAt, cuDeviceGet, hipDeviceGet, (int *, int))                                             \
  X(deviceName, cuDeviceGetName, hipDeviceGetName, (char *, int, int))                             \
  X(busAddress, cuDeviceGetPCIBusId, hipDeviceGetPCIBusId, (char *, int, int))                     \
  X(loadModule, cuModuleLoadData, hipModuleLoadData, (Handle *, const void *))                     \
  X(getFunction, cuModuleGetFunction, hipModuleGetFunction, (Handle *, Handle, const char *))      \
  X(allocate, cuMemAlloc_v2, hipMalloc, (void **, size_t))                                         \
  X(release, cuMemFree_v2, hipFree, (void *))                                                      \
  X(upload, cuMemcpyHtoD_v2, hipMemcpyHtoD, (void *, const void *, size_t))                        \
  X(download, cuMemcpyDtoH_v2, hipMemcpyDtoH, (void *, const void *, size_t))                      \
  X(createStream, cuStreamCreate, hipStreamCreateWithFlags, (Handle *, unsigned))                  \
  X(destroyStream, cuStreamDestroy_v2, hipStreamDestroy, (Handle))                                 \
  X(synchronize, cuStreamSynchronize, hipStreamSynchronize, (Handle))                              \
  X(exchangeCaptureMode, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode,    \
    (int *))                                                                                       \
  X(beginCapture, cuStreamBeginCapture_v2, hipStreamBeginCapture, (Handle, int))                   \
  X(isCapturing, cuStreamIsCapturing, hipStreamIsCapturing, (Handle, int *))                       \
  X(endCapture, cuStreamEndCapture, hipStreamEndCapture, (Handle, Handle *))                       \
  X(instantiate, cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags,                        \
    (Handle *, Handle, unsigned long long))                                                        \
  X(launchGraph, cuGraphLaunch, hipGraphLaunch, (Handle, Handle))                                  \
  X(destroyGraph, cuGraphDestroy, hipGraphDestroy, (Handle))                                       \
  X(destroyExecutable, cuGraphExecDestroy, hipGraphExecDestroy, (Handle))                          \
  X(createEvent, cuEventCreate, hipEventCreateWithFlags, (Handle *, unsigned))                     \
  X(recordEvent, cuEventRecord, hipEventRecord, (Handle, Handle))                                  \
  X(elapsedTime, cuEventElapsedTime, hipEventElapsedTime, (float *, Handle, Handle))               \
  X(destroyEvent, cuEventDestroy_v2, hipEventDestroy, (Handle))

/// As X(field, name, parameters).
#define KGEN_CUDA_DRIVER_CALLS(X)                                                                  \
  X(version, cuDriverGetVersion, (int *))                                                          \
  X(errorName, cuGetErrorName, (Status, const char **))                                            \
  X(deviceAttribute, cuDeviceGetAttribute, (int *, int, int))                                      \
  X(retainPrimaryContext, cuDevicePrimaryCtxRetain, (Handle *, int))                               \
  X(currentContext, cuCtxGetCurrent, (Handle *))                                                   \
  X(pushContext, cuCtxPushCurrent_v2, (Handle))                                                    \
  X(popContext, cuCtxPopCurrent_v2, (Handle *))                                                    \
  X(setFunctionAttribute, cuFuncSetAttribute, (Handle, int, int))                                  \
  X(largestCluster, cuOccupancyMaxPotentialClusterSize,                                            \
    (int *, Handle, const cuda::LaunchConfig *))                                                   \
  X(captureInfo, cuStreamGetCaptureInfo_v2,                                                        \
    (Handle, int *, uint64_t *, Handle *, const Handle **, size_t *))                              \
  X(launch, cuLaunchKernelEx, (const cuda::LaunchConfig *, Handle, void **, void **))              \
  X(encodeTensorMap, cuTensorMapEncodeTiled,                                                       \
    (cuda::TensorMap *, int, uint32_t, void *, const uint64_t *, const uint64_t *,                 \
     const uint32_t *, const uint32_t *, int, int, int, int))                                      \
  X(encodeIm2col, cuTensorMapEncodeIm2col,                                                         \
    (cuda::TensorMap *, int, uint32_t, void *, const uint64_t *, const uint64_t *, const int *,    \
     const int *, uint32_t, uint32_t, const uint32_t *, int, int, int, int))

#define KGEN_HIP_DRIVER_CALLS(X)                                                                   \
  X(getDevice, hipGetDevice, (int *))                                                              \
  X(setDevice, hipSetDevice, (int))                                                                \
  X(properties, hipGetDevicePropertiesR0600, (hip::Properties *, int))                             \
  X(launch, hipModuleLaunchKernel,                                                                 \
    (Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,         \
     void **, void **))

namespace cuda {

constexpr int MultiprocessorCount = 16, CapabilityMajor = 75, CapabilityMinor = 76;
constexpr int L2Bytes = 38, MostSharedBytesPerBlock = 97;
constexpr int MaxDynamicSharedBytes = 8, CaptureActive = 1;
constexpr int ClusterDimension = 4, ProgrammaticStreamSerialization = 6;
constexpr int MapU8 = 0, MapU16 = 1, MapU32 = 2, MapU64 = 4;
constexpr int SwizzleNone = 0, Swizzle32 = 1, Swizzle64 = 2, Swizzle128 = 3;
constexpr int NoInterleave = 0, L2Promotion256 = 3, FillWithZeros = 0;

struct LaunchAttribute {
  int id;
  alignas(8) std::array<unsigned, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned sharedBytes;
  Handle stream;
  LaunchAttribute *attributes;
  unsigned attributeCount;
};

struct alignas(128) TensorMap {
  std::array<uint64_t, 16> opaque;
};

} // namespace cuda

namespace hip {

/// The layout that ROCm 6.0 fixed.
struct alignas(8) Properties {
  std::array<char, 388> before;
  int multiprocessors;
  std::array<char, 768> between;
  std::array<char, 256> architecture;
  std::array<char, 56> after;
};

} // namespace hip

// NOLINTBEGIN(bugprone-macro-parentheses): a parameter list takes no more parentheses.
#define KGEN_FIELD(field, name, parameters) Status(*field) parameters = nullptr;
#define KGEN_SHARED_FIELD(field, cuda, hip, parameters) KGEN_FIELD(field, cuda, parameters)
// NOLINTEND(bugprone-macro-parentheses)

struct SharedCalls {
  KGEN_SHARED_DRIVER_CALLS(KGEN_SHARED_FIELD)
};

struct CudaCalls : SharedCalls {
  KGEN_CUDA_DRIVER_CALLS(KGEN_FIELD)
};

struct HipCalls : SharedCalls {
  KGEN_HIP_DRIVER_CALLS(KGEN_FIELD)
  const char *(*errorName)(Status) = nullptr;
};

#undef KGEN_SHARED_FIELD
#undef KGEN_FIELD

} // namespace kgen::driver
