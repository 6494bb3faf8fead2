foreach(part Support Dialect Frontend Target Analysis Gradient Schedule Lowering Transforms Compiler Emulator Runtime Api)
  add_subdirectory(${part})
endforeach()
