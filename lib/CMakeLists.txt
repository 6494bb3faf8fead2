foreach(part Support Target Dialect Frontend Analysis Gradient Schedule Lowering Transforms Printer
             Compiler Emulator Runtime Api)
  add_subdirectory(${part})
endforeach()
