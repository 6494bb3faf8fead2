// Splits `.kg` text into tokens.
#pragma once

#include "Ast.h"

namespace kgen::ast {

struct Token {
  /// A Segment is the `.0` of `x.0`.
  enum class Kind : uint8_t { Name, Integer, Float, Segment, Symbol, End };
  Kind kind = Kind::End;
  std::string_view text;
  Loc loc;
  /// Whether a line ends before it, with no `(` or `[` open.
  bool startsLine = false;
};

/// The last token is an End.
std::vector<Token> tokenize(const File &file);

} // namespace kgen::ast
