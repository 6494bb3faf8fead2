foreach(part Support Dialect Frontend Target Transforms Compiler Emulator Runtime)
  add_subdirectory(${part})
endforeach()
