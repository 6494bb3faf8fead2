# Every build compiles the fuzzers, so that they stay in step. Only a sanitized one links them.
foreach(name Config Entry Language)
  string(TOLOWER kgen-fuzz-${name} fuzzer)
  if(KGEN_SANITIZE)
    add_executable(${fuzzer} ${name}.cpp)
    target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${fuzzer} OBJECT ${name}.cpp)
  endif()
  target_link_libraries(${fuzzer} PRIVATE KgenRuntime)
  target_include_directories(${fuzzer} PRIVATE ${PROJECT_SOURCE_DIR}/lib)
  target_compile_definitions(${fuzzer} PRIVATE
    KGEN_LIBRARY="${PROJECT_SOURCE_DIR}/python/kgen/library")
endforeach()
