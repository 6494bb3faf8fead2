kgen_library(KgenDialect MLIR
  LINK KgenSupport MLIRIR MLIRArithDialect MLIRFuncDialect MLIRMathDialect MLIRSCFDialect)
