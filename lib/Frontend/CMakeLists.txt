kgen_library(KgenFrontend MLIR LINK KgenDialect KgenGradient KgenSupport)
