kgen_library(KgenGradient MLIR LINK KgenAnalysis)
