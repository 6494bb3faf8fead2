add_executable(kgen-opt kgen-opt.cpp PassOrder.cpp Source.cpp)
target_link_libraries(kgen-opt PRIVATE KgenCompiler)
target_precompile_headers(kgen-opt REUSE_FROM KgenDialect)
# The same code generation as the libraries, or the precompiled header would not fit.
set_target_properties(kgen-opt PROPERTIES POSITION_INDEPENDENT_CODE OFF)
target_compile_options(kgen-opt PRIVATE -fPIC)
