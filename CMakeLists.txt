cmake_minimum_required(VERSION 3.25)
project(kgen VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/StaticMlir.cmake)
include(cmake/Sanitizers.cmake)
include(cmake/Libraries.cmake)

enable_testing()

add_subdirectory(dialects)
add_subdirectory(lib)
add_subdirectory(tools/kgen-opt)
add_subdirectory(python)
add_subdirectory(test)
