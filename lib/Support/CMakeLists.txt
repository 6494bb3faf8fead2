kgen_library(KgenSupport LINK LLVMSupport)
