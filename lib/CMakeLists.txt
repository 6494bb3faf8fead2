foreach(part Support Dialect Frontend Target Analysis Schedule Lowering Transforms Compiler Emulator Runtime)
  add_subdirectory(${part})
endforeach()
