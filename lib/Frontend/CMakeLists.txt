kgen_library(KgenFrontend MLIR LINK KgenDialect KgenSupport)
