kgen_library(KgenSupport LINK LLVMSupport)

# See OlderSystems.cpp. LLVM is linked after this library, so the stand-ins are asked for by name.
foreach(symbol arc4random _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE)
  target_link_options(KgenSupport INTERFACE
    LINKER:--wrap=${symbol} LINKER:--undefined=__wrap_${symbol})
endforeach()
