// The exceptions that kgen's libraries throw.
#pragma once

#include <stdexcept>
#include <string>

// A program must be able to catch them from the shared library.
#pragma GCC visibility push(default)

namespace kgen {

/// A mistake in a program. `what()` reads "file:line:column: cause", then the line and a caret.
struct CompileError : std::runtime_error {
  CompileError(const std::string &message, int line, int column)
      : std::runtime_error(message), line(line), column(column) {}
  int line, column;
};

/// An argument or option with a wrong value or shape.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// An argument of the wrong kind or element type, a missing one, or one too many.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// A compiler, driver or device that is missing or has failed.
struct ToolchainError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

} // namespace kgen

#pragma GCC visibility pop
