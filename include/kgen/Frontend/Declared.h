// What an op declares, for frameworks that trace calls without running them.
#pragma once

#include "kgen/Frontend/Program.h"

namespace kgen {

/// For each parameter and then each result, its type or type variable. Empty unless it is a tensor.
std::vector<std::string> declaredTypes(const Op &op);

/// What to tell the user about a statement that is valid but seldom what was meant; often empty.
const std::string &warningAbout(const Op &op);

/// The op, and every op and fn that it can reach, as JSON. It is no stable format.
std::string syntaxTreeOf(const Op &op);

} // namespace kgen
