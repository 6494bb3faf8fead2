kgen_library(KgenDialect MLIR
  LINK KgenTarget MLIRIR MLIRArithDialect MLIRFuncDialect MLIRMathDialect MLIRSCFDialect)
