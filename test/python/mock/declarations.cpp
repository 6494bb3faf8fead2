// Compiles only if DriverApi.h agrees with a vendor's own header: cuda.h, or HIP's with -DHIP.
#include "DriverApi.h"

#include <type_traits>

#ifdef HIP
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>
#else
#include <cuda.h>
#include <cudaTypedefs.h>
#endif

using namespace kgen::driver;

/// Whether the two are passed alike, and so is whatever they point to.
template <typename Ours, typename Theirs> constexpr bool alike() {
  using Target = std::remove_pointer_t<Ours>;
  if constexpr (std::is_void_v<Target> || !std::is_pointer_v<Ours>)
    return sizeof(Ours) == sizeof(Theirs) &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
  else
    return std::is_pointer_v<Theirs> && alike<Target, std::remove_pointer_t<Theirs>>();
}

template <typename... Ours> struct Call;
template <typename... Ours> struct Call<void(Ours...)> {
  template <typename Result, typename... Theirs>
    requires(sizeof...(Ours) == sizeof...(Theirs))
  static constexpr bool matches(Result (*)(Theirs...)) {
    return sizeof(Result) == sizeof(Status) && (alike<Ours, Theirs>() && ...);
  }
};

#define CHECK(field, name, parameters) static_assert(Call<void parameters>::matches(name), #name);
#define SAME_OFFSET(Ours, ours, Theirs, theirs)                                                    \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs));

#ifdef HIP

#define CHECK_SHARED(field, cuda, hip, parameters) CHECK(field, hip, parameters)
KGEN_SHARED_DRIVER_CALLS(CHECK_SHARED)
KGEN_HIP_DRIVER_CALLS(CHECK)
SAME_OFFSET(hip::Properties, multiprocessors, hipDeviceProp_tR0600, multiProcessorCount)
SAME_OFFSET(hip::Properties, architecture, hipDeviceProp_tR0600, gcnArchName)
static_assert(RelaxedCapture == hipStreamCaptureModeRelaxed);
static_assert(NonBlockingStream == hipStreamNonBlocking);

#else

#define CHECK_SHARED(field, cuda, hip, parameters) CHECK(field, cuda, parameters)
// From 12.8 on, the header gives this name to a later version of the call; drivers keep both.
#undef cuEventElapsedTime
extern "C" decltype(cuEventElapsedTime_v2) cuEventElapsedTime;
// CUDA 13's header declares only the later version of this one.
#if CUDA_VERSION >= 13000
extern "C" std::remove_pointer_t<PFN_cuStreamGetCaptureInfo_v11030> cuStreamGetCaptureInfo_v2;
#endif
static_assert(cuda::CaptureActive == CU_STREAM_CAPTURE_STATUS_ACTIVE);
KGEN_SHARED_DRIVER_CALLS(CHECK_SHARED)
KGEN_CUDA_DRIVER_CALLS(CHECK)
SAME_OFFSET(cuda::LaunchAttribute, value, CUlaunchAttribute, value)
SAME_OFFSET(cuda::LaunchConfig, block, CUlaunchConfig, blockDimX)
SAME_OFFSET(cuda::LaunchConfig, sharedBytes, CUlaunchConfig, sharedMemBytes)
SAME_OFFSET(cuda::LaunchConfig, stream, CUlaunchConfig, hStream)
SAME_OFFSET(cuda::LaunchConfig, attributes, CUlaunchConfig, attrs)
SAME_OFFSET(cuda::LaunchConfig, attributeCount, CUlaunchConfig, numAttrs)
static_assert(sizeof(cuda::LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(alignof(cuda::TensorMap) >= alignof(CUtensorMap));
static_assert(RelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(NonBlockingStream == CU_STREAM_NON_BLOCKING);
static_assert(cuda::MultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(cuda::L2Bytes == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
static_assert(cuda::MostSharedBytesPerBlock ==
              CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(cuda::CapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(cuda::CapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(cuda::MaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(cuda::ClusterDimension == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
static_assert(cuda::ProgrammaticStreamSerialization ==
              CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(cuda::MapU8 == CU_TENSOR_MAP_DATA_TYPE_UINT8);
static_assert(cuda::MapU16 == CU_TENSOR_MAP_DATA_TYPE_UINT16);
static_assert(cuda::MapU32 == CU_TENSOR_MAP_DATA_TYPE_UINT32);
static_assert(cuda::MapU64 == CU_TENSOR_MAP_DATA_TYPE_UINT64);
static_assert(cuda::SwizzleNone == CU_TENSOR_MAP_SWIZZLE_NONE);
static_assert(cuda::Swizzle32 == CU_TENSOR_MAP_SWIZZLE_32B);
static_assert(cuda::Swizzle64 == CU_TENSOR_MAP_SWIZZLE_64B);
static_assert(cuda::Swizzle128 == CU_TENSOR_MAP_SWIZZLE_128B);
static_assert(cuda::NoInterleave == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(cuda::L2Promotion256 == CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
static_assert(cuda::FillWithZeros == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

#endif
