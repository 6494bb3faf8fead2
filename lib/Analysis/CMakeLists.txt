kgen_library(KgenAnalysis MLIR LINK KgenDialect)
