# KGEN_SANITIZE builds everything with ASan and UBSan, and with the counters that guide libFuzzer.
option(KGEN_SANITIZE "Build with sanitizers, and link the fuzzers" OFF)
if(NOT KGEN_SANITIZE)
  return()
endif()

add_compile_options(-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all
  -fno-omit-frame-pointer -gline-tables-only)
# MLIR's libraries are not instrumented, so they would never undo the poison that the inline
# functions of its allocators apply.
add_compile_definitions(__asan_poison_memory_region=__asan_unpoison_memory_region)

# A shared runtime can be preloaded into Python, and --exclude-libs does not hide it.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-x86_64.so
  OUTPUT_VARIABLE asan_runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
cmake_path(GET asan_runtime PARENT_PATH asan_folder)
add_link_options(-fsanitize=address,undefined -shared-libasan LINKER:-rpath,${asan_folder})
