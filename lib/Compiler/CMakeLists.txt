kgen_library(KgenCompiler MLIR LINK KgenFrontend KgenPrinter KgenTransforms MLIRParser)
