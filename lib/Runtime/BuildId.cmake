# Writes to TO, as a C++ string literal, a digest of SALT and of FILES: their text, and their
# names from ROOT on.
set(listing ${SALT})
foreach(file IN LISTS FILES)
  file(SHA256 ${file} digest)
  file(RELATIVE_PATH name ${ROOT} ${file})
  string(APPEND listing "\n${name} ${digest}")
endforeach()
string(SHA256 digest "${listing}")
file(WRITE ${TO} "\"${digest}\"\n")
