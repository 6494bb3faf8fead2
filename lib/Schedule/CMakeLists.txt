kgen_library(KgenSchedule MLIR LINK KgenAnalysis KgenTarget)
