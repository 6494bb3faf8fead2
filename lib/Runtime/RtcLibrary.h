// The calls that NVRTC and HIPRTC share, which differ only in their names.
#pragma once

#include "SharedLibrary.h"

#include "kgen/Runtime/Cache.h"

namespace kgen {

class RtcLibrary {
public:
  /// `prefix` is "nvrtc" or "hiprtc", and `product` is "CUBIN" or "Code".
  RtcLibrary(const SharedLibrary &library, const std::string &prefix, const std::string &product);
  /// Sets the binary and log of `kernel` from its source. A compiler that refuses the flag
  /// `dispensable` is run again without it.
  void compile(std::vector<std::string> flags, Kernel &kernel,
               std::string_view dispensable = "") const;

private:
  std::string name;
  int (*create)(void **, const char *, const char *, int, const char *const *, const char *const *);
  int (*build)(void *, int, const char *const *);
  int (*destroy)(void **);
  int (*logSize)(void *, size_t *);
  int (*log)(void *, char *);
  int (*binarySize)(void *, size_t *);
  int (*binary)(void *, char *);
  const char *(*errorString)(int);
};

} // namespace kgen
