kgen_library(KgenTarget LINK KgenSupport)
