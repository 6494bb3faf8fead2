#include "Ast.h"

#include "kgen/Support/Error.h"

#include <algorithm>
#include <span>

namespace kgen::ast {

std::string_view lineAt(Loc loc) {
  std::string_view rest = loc.file->text;
  for (int line = 1; line < loc.line; ++line) {
    size_t end = rest.find('\n');
    rest.remove_prefix(end == std::string_view::npos ? rest.size() : end + 1);
  }
  return rest.substr(0, rest.find('\n'));
}

void fail(Loc loc, const std::string &cause) {
  std::string message = loc.file->path + ":" + std::to_string(loc.line) + ":" +
                        std::to_string(loc.column) + ": " + cause + "\n";
  std::string_view rest = lineAt(loc);

  // Only a window of a very long line is quoted. Tabs are kept so that the caret lines up.
  constexpr int Window = 120;
  std::string caret;
  int column = 0;
  for (char c : rest) {
    bool starts = (c & 0xC0) != 0x80;
    column += starts;
    if (column < loc.column - Window || column > loc.column + Window)
      continue;
    message += c != '\t' && static_cast<unsigned char>(c) < ' ' ? '?' : c;
    if (starts && column < loc.column)
      caret += c == '\t' ? '\t' : ' ';
  }
  throw CompileError(message + "\n" + caret + "^", loc.line, loc.column);
}

std::string count(size_t number, const std::string &one, const std::string &many) {
  return std::to_string(number) + " " + (number == 1 ? one : many.empty() ? one + "s" : many);
}

std::string spell(const Dim &dim) {
  std::string text = dim.star ? "*" : "";
  for (const auto &segment : dim.segments) {
    text += &segment == dim.segments.data() ? "" : " + ";
    text += segment.size() > 1 ? "(" : "";
    for (const Factor &factor : segment) {
      text += &factor == segment.data() ? "" : ", ";
      text += factor.name.empty() ? std::to_string(factor.constant) : factor.name;
    }
    text += segment.size() > 1 ? ")" : "";
  }
  return text;
}

std::string spell(const Shape &shape) {
  std::string text;
  for (const Dim &dim : shape)
    text += (text.empty() ? "" : ", ") + spell(dim);
  return "[" + text + "]";
}

size_t segmentCount(const Shape &shape) {
  size_t segments = 1;
  for (const Dim &dim : shape)
    segments = std::max(segments, dim.segments.size());
  return segments;
}

Shape segmentOf(Shape shape, int segment) {
  for (Dim &dim : shape)
    if (segment >= 0 && dim.segments.size() > 1)
      dim = Dim{{dim.segments[segment]}};
  return shape;
}

Shape splitAxes(const Shape &shape) {
  Shape axes;
  for (const Dim &dim : shape) {
    if (dim.segments.size() > 1)
      axes.push_back(dim);
    else
      for (const Factor &factor : dim.segments[0])
        axes.push_back(Dim{{{factor}}, dim.star});
  }
  return axes;
}

namespace {

using enum Builtin::Result;
constexpr auto FirstBuiltins = std::to_array<Builtin>({
    {"+", 2, LikeOperands},
    {"-", 2, LikeOperands},
    {"*", 2, LikeOperands},
    {"u-", 1, LikeOperands},
    {"/", 2, Float},
    {"<", 2, Integer},
    {"<=", 2, Integer},
    {">", 2, Integer},
    {">=", 2, Integer},
    {"==", 2, Integer},
    {"!=", 2, Integer},
    {"and", 2, Integer},
    {"or", 2, Integer},
    {"not", 1, Integer},
    {"where", 3, LikeOperands},
    {"maximum", 2, LikeOperands},
    {"minimum", 2, LikeOperands},
    {"abs", 1, LikeOperands},
    {"square", 1, LikeOperands},
    {"relu", 1, LikeOperands},
    {"identity", 1, LikeOperands},
    {"sqrt", 1, Float},
    {"rsqrt", 1, Float},
    {"exp", 1, Float},
    {"log", 1, Float},
    {"pow", 2, Float},
    {"sin", 1, Float},
    {"cos", 1, Float},
    {"tanh", 1, Float},
    {"erf", 1, Float},
    {"sigmoid", 1, Float},
    {"silu", 1, Float},
    {"gelu", 1, Float},
    {"gelu_tanh", 1, Float},
});
constexpr auto LaterBuiltins = std::to_array<Builtin>({
    {"//", 2, Integer, true},
    {"%", 2, Integer, true},
    {"<<", 2, Integer, true},
    {">>", 2, Integer, true},
    {"&", 2, Integer, true},
    {"|", 2, Integer, true},
    {"^", 2, Integer, true},
    {"floor", 1, LikeOperands},
    {"round", 1, LikeOperands},
    {"clamp", 3, LikeOperands},
    {"isnan", 1, Integer},
    {"log1p", 1, Float},
    {"exp2", 1, Float},
    {"e2m1", 1, Float, true},
});

const Builtin *findIn(std::span<const Builtin> table, std::string_view name) {
  auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

bool isFirstReduction(std::string_view name) {
  return name == "sum" || name == "mean" || name == "var" || name == "max" || name == "min" ||
         name == "argmax";
}

} // namespace

const Builtin *findBuiltin(std::string_view name) {
  const Builtin *found = findIn(FirstBuiltins, name);
  return found ? found : findIn(LaterBuiltins, name);
}

bool isReduction(std::string_view name) {
  return isFirstReduction(name) || name == "argmin" || name == "logsumexp";
}

bool isTaken(std::string_view name) {
  return isFirstReduction(name) || findIn(FirstBuiltins, name) != nullptr ||
         parseDType(name).value_or(DType::U8) < DType::U8;
}

void refuseFloat(const Builtin &builtin, Loc loc) {
  const char *advice = builtin.name == "//"  ? "; for floats, write floor(a / b)"
                       : builtin.name == "%" ? "; for floats, write a - b * floor(a / b)"
                       : builtin.name == "^" ? "; for a power, write pow(a, b)"
                                             : "; i32(...) converts one";
  fail(loc, quote(builtin.name) + " takes integers, but is given a float" + advice);
}

const Expr *Expr::lowerBound() const {
  return !operands.empty() && operands.front().name[0] == '>' ? &operands.front() : nullptr;
}

const Expr *Expr::upperBound() const {
  return !operands.empty() && operands.back().name[0] == '<' ? &operands.back() : nullptr;
}

size_t Function::arity() const { return builtin ? builtin->arity : defined->arguments.size(); }

const Declaration *Op::findInput(const std::string &wanted) const {
  for (const Declaration &input : inputs)
    if (input.name.text == wanted)
      return &input;
  return nullptr;
}

Function File::findFunction(const std::string &name) const {
  auto found = scope.find(name);
  if (found != scope.end() && std::holds_alternative<Fn *>(found->second))
    return {nullptr, std::get<Fn *>(found->second)};
  return {findBuiltin(name)};
}

Op *File::findOp(const std::string &name) const {
  auto found = scope.find(name);
  if (found == scope.end() || !std::holds_alternative<Op *>(found->second))
    return nullptr;
  return std::get<Op *>(found->second);
}

} // namespace kgen::ast
