# One GoogleTest program, from every file in this folder and below.
find_package(GTest REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(kgen-unit-tests ${sources})
target_link_libraries(kgen-unit-tests PRIVATE KgenEmulator KgenTarget GTest::gtest_main)
target_compile_definitions(kgen-unit-tests PRIVATE KGEN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# The tests spend their time in the libraries, so optimizing them only slows the build.
target_compile_options(kgen-unit-tests PRIVATE -O0)
add_test(NAME unit COMMAND kgen-unit-tests)
