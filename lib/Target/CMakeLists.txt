kgen_library(KgenTarget MLIR LINK KgenDialect)
