kgen_library(KgenEmulator LINK KgenSupport ${CMAKE_DL_LIBS})
kgen_embed(KgenEmulator prelude/interface.h prelude/host.h prelude/exports.h
  ../Target/prelude/common.h ../Target/prelude/convert.h)
# Every access of every emulated thread passes through here, so even a debug build optimizes it.
target_compile_options(KgenEmulator PRIVATE -O2)
