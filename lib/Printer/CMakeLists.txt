kgen_library(KgenPrinter MLIR LINK KgenDialect)
kgen_embed(KgenPrinter prelude/common.h prelude/convert.h prelude/cuda.h prelude/hip.h prelude/hopper.h)
