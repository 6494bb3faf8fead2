kgen_library(KgenTarget MLIR LINK KgenDialect)
kgen_embed(KgenTarget prelude/common.h prelude/convert.h prelude/cuda.h prelude/hip.h prelude/hopper.h)
