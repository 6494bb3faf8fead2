file(GLOB descriptions CONFIGURE_DEPENDS *.td)
list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE search_path)
set(generated)

# Runs one TableGen back end on a description; the result is included as "kgen/<output>".
macro(kgen_tablegen description output)
  set(path ${PROJECT_BINARY_DIR}/include/kgen/${output})
  add_custom_command(OUTPUT ${path}
    COMMAND mlir-tblgen ${ARGN} ${search_path} -I${CMAKE_CURRENT_SOURCE_DIR} --write-if-changed
            ${CMAKE_CURRENT_SOURCE_DIR}/${description} -o ${path}
    DEPENDS ${descriptions})
  list(APPEND generated ${path})
endmacro()

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/kgen)
foreach(dialect Kg Simt Tile)
  string(TOLOWER ${dialect} prefix)
  foreach(form "h;decls" "cpp;defs")
    list(GET form 0 suffix)
    list(GET form 1 kind)
    set(td ${dialect}Ops.td)
    kgen_tablegen(${td} ${dialect}Dialect.${suffix}.inc -gen-dialect-${kind} -dialect=${prefix})
    kgen_tablegen(${td} ${dialect}Types.${suffix}.inc -gen-typedef-${kind} -typedefs-dialect=${prefix})
    kgen_tablegen(${td} ${dialect}Ops.${suffix}.inc -gen-op-${kind})
  endforeach()
endforeach()
foreach(form "h;decls" "cpp;defs")
  list(GET form 0 suffix)
  list(GET form 1 kind)
  foreach(dialect Kg Tile)
    string(TOLOWER ${dialect} prefix)
    kgen_tablegen(${dialect}Ops.td ${dialect}Attrs.${suffix}.inc -gen-attrdef-${kind} -attrdefs-dialect=${prefix})
    kgen_tablegen(${dialect}Ops.td ${dialect}Enums.${suffix}.inc -gen-enum-${kind})
  endforeach()
endforeach()
kgen_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name Kgen)

add_custom_target(KgenTableGen DEPENDS ${generated})
