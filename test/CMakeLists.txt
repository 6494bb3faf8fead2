# `tools/dev test` runs these, and then test/lit and test/python.
option(KGEN_TESTS "Build the C++ unit tests" ON)
if(KGEN_TESTS)
  add_subdirectory(unit)
endif()
