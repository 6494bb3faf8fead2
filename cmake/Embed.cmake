# Writes the text of FROM to TO as a C++ raw string literal.
file(READ ${FROM} text)
file(WRITE ${TO} "R\"kgen_embedded(${text})kgen_embedded\"\n")
