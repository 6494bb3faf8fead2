kgen_library(KgenCompiler MLIR LINK KgenFrontend KgenTransforms MLIRParser)
