# How kgen's own libraries are declared.
add_library(KgenHeaders INTERFACE)
target_include_directories(KgenHeaders INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(KgenHeaders SYSTEM INTERFACE
  ${PROJECT_BINARY_DIR}/include ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
target_compile_options(KgenHeaders INTERFACE -Wall -Wextra -Wno-unused-parameter
  -Wno-missing-field-initializers)

# kgen_library(Name [MLIR] [LINK libraries...]) builds the .cpp files of the current folder and
# below. MLIR adds the precompiled header, which takes ten seconds off each file.
function(kgen_library name)
  cmake_parse_arguments(arg "MLIR" "" "LINK" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC KgenHeaders ${arg_LINK})
  if(arg_MLIR)
    add_dependencies(${name} KgenTableGen)
    if(TARGET KgenDialect AND NOT name STREQUAL KgenDialect)
      target_precompile_headers(${name} REUSE_FROM KgenDialect)
    else()
      target_precompile_headers(${name} PRIVATE ${PROJECT_SOURCE_DIR}/lib/Precompiled.h)
    endif()
  endif()
endfunction()

# kgen_embed(Target file...) lets Target's sources write `#include "<file name>.inc"` for the
# file's text as a string literal.
function(kgen_embed target)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/embedded)
  foreach(file IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH file)
    cmake_path(GET file FILENAME name)
    add_custom_command(OUTPUT ${folder}/${name}.inc
      COMMAND ${CMAKE_COMMAND} -DFROM=${file} -DTO=${folder}/${name}.inc
              -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
      DEPENDS ${file})
    target_sources(${target} PRIVATE ${folder}/${name}.inc)
  endforeach()
  target_include_directories(${target} SYSTEM PRIVATE ${folder})
endfunction()
