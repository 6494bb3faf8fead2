kgen_library(KgenLowering MLIR LINK KgenSchedule)
