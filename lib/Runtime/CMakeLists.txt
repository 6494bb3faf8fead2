find_package(Threads REQUIRED)
kgen_library(KgenRuntime
  LINK KgenCompiler KgenEmulator KgenFrontend KgenTarget LLVMBinaryFormat Threads::Threads
       ${CMAKE_DL_LIBS})

# Cache keys hold a digest of the sources, so that no build is served another's kernels.
file(GLOB_RECURSE kgen_sources CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/dialects/*.td
  ${PROJECT_SOURCE_DIR}/include/*.h ${PROJECT_SOURCE_DIR}/include/*.td
  ${PROJECT_SOURCE_DIR}/lib/*.cpp ${PROJECT_SOURCE_DIR}/lib/*.h ${PROJECT_SOURCE_DIR}/lib/*.td
  ${PROJECT_SOURCE_DIR}/lib/*.def ${PROJECT_SOURCE_DIR}/lib/*.inc)
set(build_id ${CMAKE_CURRENT_BINARY_DIR}/generated/BuildId.inc)
add_custom_command(OUTPUT ${build_id}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DFILES=${kgen_sources}"
          -DSALT=${LLVM_PACKAGE_VERSION} -DTO=${build_id}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/BuildId.cmake
  DEPENDS ${kgen_sources} BuildId.cmake
  COMMENT "Digesting kgen's sources"
  VERBATIM)
target_sources(KgenRuntime PRIVATE ${build_id})
target_include_directories(KgenRuntime SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
