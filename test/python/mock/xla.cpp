// Compiles only if kgen's declarations of XLA's interface agree with the installed jaxlib's.
#include "XlaApi.h"

#include "xla/ffi/api/c_api.h"

using namespace kgen::xla;

#define SAME(Ours, field, Theirs, theirField)                                                      \
  static_assert(offsetof(Ours, field) == offsetof(XLA_FFI_##Theirs, theirField) &&                 \
                sizeof(Ours::field) == sizeof(XLA_FFI_##Theirs::theirField))

static_assert(MajorVersion == XLA_FFI_API_MAJOR && MinorVersion <= XLA_FFI_API_MINOR);
static_assert(MetadataKind == XLA_FFI_Extension_Metadata && StringKind == XLA_FFI_AttrType_STRING);
static_assert(InvalidArgument == XLA_FFI_Error_Code_INVALID_ARGUMENT);
static_assert(CommandBufferCompatible == XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
SAME(Version, major, Api_Version, major_version);
SAME(Version, minor, Api_Version, minor_version);
SAME(Metadata, version, Metadata, api_version);
SAME(Metadata, traits, Metadata, traits);
SAME(MetadataExtension, metadata, Metadata_Extension, metadata);
SAME(ErrorRequest, message, Error_Create_Args, message);
SAME(ErrorRequest, code, Error_Create_Args, errc);
SAME(Query<void *>, context, Stream_Get_Args, ctx);
SAME(Query<void *>, answer, Stream_Get_Args, stream);
SAME(Query<int32_t>, answer, DeviceOrdinal_Get_Args, device_ordinal);
SAME(Api, createError, Api, XLA_FFI_Error_Create);
SAME(Api, getStream, Api, XLA_FFI_Stream_Get);
SAME(Api, getDeviceOrdinal, Api, XLA_FFI_DeviceOrdinal_Get);
SAME(Buffer, data, Buffer, data);
SAME(Buffer, rank, Buffer, rank);
SAME(Buffer, shape, Buffer, dims);
SAME(Buffers, count, Args, size);
SAME(Buffers, buffers, Args, args);
SAME(Buffers, count, Rets, size);
SAME(Buffers, buffers, Rets, rets);
SAME(Text, data, ByteSpan, ptr);
SAME(Text, size, ByteSpan, len);
SAME(Attributes, count, Attrs, size);
SAME(Attributes, kinds, Attrs, types);
SAME(Attributes, values, Attrs, attrs);
SAME(CallFrame, extensions, CallFrame, extension_start);
SAME(CallFrame, api, CallFrame, api);
SAME(CallFrame, context, CallFrame, ctx);
SAME(CallFrame, operands, CallFrame, args);
SAME(CallFrame, results, CallFrame, rets);
SAME(CallFrame, attributes, CallFrame, attrs);
