# libkgen.so, which holds the whole compiler and exports only kgen.h, and its installation.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(kgen SHARED Api.cpp)
target_link_libraries(kgen PRIVATE KgenRuntime)
target_compile_features(kgen INTERFACE cxx_std_17)
set(library_folder ${CMAKE_INSTALL_DATADIR}/kgen/library)
file(RELATIVE_PATH from_lib /${CMAKE_INSTALL_LIBDIR} /${library_folder})
target_compile_definitions(kgen PRIVATE KGEN_LIBRARY_FROM_LIB="${from_lib}")
set_target_properties(kgen PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(headers ${PROJECT_SOURCE_DIR}/include/kgen)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kgen)
install(TARGETS kgen EXPORT kgen INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${headers}/kgen.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kgen)
install(FILES ${headers}/Support/DType.h ${headers}/Support/Error.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kgen/Support)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/python/kgen/library/ DESTINATION ${library_folder})
install(EXPORT kgen NAMESPACE kgen:: FILE kgenConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(kgenConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kgenConfigVersion.cmake DESTINATION ${package_folder})

# DType.h is installed too, so its functions are compiled again, to be exported.
target_sources(kgen PRIVATE ${PROJECT_SOURCE_DIR}/lib/Support/DType.cpp)
set_source_files_properties(${PROJECT_SOURCE_DIR}/lib/Support/DType.cpp
  PROPERTIES COMPILE_OPTIONS -fvisibility=default)
