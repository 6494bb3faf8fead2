kgen_library(KgenTransforms MLIR LINK KgenLowering MLIRPass MLIRTransforms)
