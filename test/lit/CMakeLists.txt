find_program(KGEN_LIT lit HINTS ${PROJECT_SOURCE_DIR}/.venv/bin REQUIRED)
add_test(NAME lit
  COMMAND ${KGEN_LIT} -sv ${CMAKE_CURRENT_SOURCE_DIR}
          --param tools=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}:${LLVM_TOOLS_BINARY_DIR}
          --param output=${CMAKE_CURRENT_BINARY_DIR}/output)
