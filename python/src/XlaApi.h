// The part of XLA's foreign function interface that kgen uses, as version 0.1 laid it out. Later
// versions only append, and XLA refuses a handler that claims a version newer than its own; so
// these serve every JAX, whichever is installed when kgen is built. A test compares them with
// jaxlib's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kgen::xla {

constexpr int MajorVersion = 0, MinorVersion = 1;
constexpr int MetadataKind = 1, StringKind = 4, InvalidArgument = 3;
constexpr uint32_t CommandBufferCompatible = 1;

struct Extension {
  size_t size;
  int kind;
  Extension *next;
};

struct Version {
  size_t size;
  Extension *extensions;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata *metadata;
};

struct ErrorRequest {
  size_t size;
  Extension *extensions;
  const char *message;
  int code;
};

template <typename Answer> struct Query {
  size_t size;
  Extension *extensions;
  void *context;
  Answer answer;
};

/// Each function returns an error, or null.
struct Api {
  size_t size;
  Extension *extensions;
  Version version;
  void *internal;
  void *(*createError)(ErrorRequest *);
  void *unused[3];
  void *(*getStream)(Query<void *> *);
  void *moreUnused[12];
  void *(*getDeviceOrdinal)(Query<int32_t> *);
};

struct Buffer {
  size_t size;
  Extension *extensions;
  int type;
  void *data;
  int64_t rank;
  int64_t *shape;
};

struct Buffers {
  size_t size;
  Extension *extensions;
  int64_t count;
  int *kinds;
  Buffer **buffers;
};

struct Text {
  const char *data;
  size_t size;
};

struct Attributes {
  size_t size;
  Extension *extensions;
  int64_t count;
  int *kinds;
  Text **names;
  void **values;
};

struct CallFrame {
  size_t size;
  Extension *extensions;
  const Api *api;
  void *context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

} // namespace kgen::xla
