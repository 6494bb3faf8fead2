cmake_minimum_required(VERSION 3.18)
project(kgen_example LANGUAGES CXX)

find_package(kgen 0.1 REQUIRED)
add_executable(normalize normalize.cpp)
target_link_libraries(normalize PRIVATE kgen::kgen)
