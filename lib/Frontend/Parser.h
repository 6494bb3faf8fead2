// Builds the syntax tree of one file.
#pragma once

#include "Ast.h"

namespace kgen::ast {

/// Fills in the imports and definitions of `file` from its text.
void parse(File &file);

} // namespace kgen::ast
