// An op as one text, which names it in caches and makes it again in another process.
//
// As a rule the text is the definitions that the op can reach, callees first. Where one hides a
// name that another's file uses differently, the files must stay apart. The text then begins with a
// line such as "# files 120 45", which gives their lengths, and each imports earlier ones as f0,
// f1...
#pragma once

#include "Ast.h"

namespace kgen::ast {

std::string textOf(const Op &op);

/// The files of such a text, the op's own last.
std::vector<std::string> filesOf(std::string_view text);

/// The name by which the later files import one of those.
inline std::string partName(size_t index) { return "f" + std::to_string(index); }

} // namespace kgen::ast
