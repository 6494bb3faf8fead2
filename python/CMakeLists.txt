# The extension module, and around it a package that can be imported from the build folder.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Sets `result` to the folder of a Python package, or to nothing.
function(kgen_find_python_package result name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.util import find_spec; print(find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

kgen_find_python_package(pybind11_package pybind11)
kgen_find_python_package(tvm_ffi_package tvm_ffi)
find_path(pybind11_headers pybind11/pybind11.h HINTS ${pybind11_package}/include NO_CACHE REQUIRED)
# DLPack 1.3 or later. PyPI has it only inside apache-tvm-ffi.
find_path(dlpack_headers dlpack/dlpack.h HINTS ${tvm_ffi_package}/include NO_CACHE REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/kgen)
file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
Python_add_library(KgenPython MODULE WITH_SOABI ${sources})
set_target_properties(KgenPython PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
target_include_directories(KgenPython SYSTEM PRIVATE ${pybind11_headers} ${dlpack_headers})
target_compile_definitions(KgenPython PRIVATE KGEN_VERSION="${PROJECT_VERSION}")
target_precompile_headers(KgenPython PRIVATE <pybind11/pybind11.h> <pybind11/stl.h>)
target_link_libraries(KgenPython PRIVATE KgenRuntime)
# See src/Exit.cpp.
target_link_options(KgenPython PRIVATE LINKER:--wrap=__gxx_personality_v0)

# Links, so that an edit to the Python sources needs no build.
file(MAKE_DIRECTORY ${package})
file(GLOB earlier ${package}/*)
foreach(link IN LISTS earlier)
  if(IS_SYMLINK ${link} AND NOT EXISTS ${link})
    file(REMOVE ${link})
  endif()
endforeach()
# All but __pycache__.
file(GLOB members CONFIGURE_DEPENDS kgen/[a-z]* kgen/_[a-z]* kgen/__*.py)
foreach(member IN LISTS members)
  cmake_path(GET member FILENAME name)
  file(CREATE_LINK ${member} ${package}/${name} SYMBOLIC)
endforeach()

# The entry point that a wheel has from pyproject.toml, for the package in the build folder.
set(metadata ${package}_build-0.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: kgen-build\nVersion: 0\n")
file(WRITE ${metadata}/entry_points.txt
     "[torch_dynamo_backends]\nkgen = kgen._backend:compile_graph\n")

if(SKBUILD)
  install(TARGETS KgenPython LIBRARY DESTINATION kgen COMPONENT Wheel)
  install(TARGETS kgen-opt RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT Wheel)
endif()
