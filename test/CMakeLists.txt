# ctest runs lit and the unit tests. The tests in python/ are pytest's.
option(KGEN_TESTS "Set up the lit and C++ unit tests" ON)
if(KGEN_TESTS)
  enable_testing()
  add_subdirectory(fuzzers)
  add_subdirectory(lit)
  add_subdirectory(unit)
endif()
