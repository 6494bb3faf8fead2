kgen_library(KgenEmulator LINK KgenTarget ${CMAKE_DL_LIBS})
kgen_embed(KgenEmulator prelude/interface.h prelude/host.h prelude/exports.h
  ../Printer/prelude/common.h ../Printer/prelude/convert.h)
# Every access of every emulated thread passes through here, so even a debug build optimizes it.
target_compile_options(KgenEmulator PRIVATE -O2)
