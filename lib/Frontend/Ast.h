// The syntax tree of `.kg` text. The parser builds it, and the checker fills in what is marked so.
#pragma once

#include "kgen/Frontend/Program.h"

#include <deque>
#include <mutex>
#include <set>

namespace kgen::ast {

/// Limits that keep any text from exhausting time, memory or the stack.
constexpr size_t MaxSourceBytes = 1 << 20, MaxRank = 16, MaxNesting = 200, MaxCallDepth = 32,
                 MaxStatements = 1000, MaxListItems = 256, MaxExpansion = 100000,
                 MaxExpandedNesting = 1000;

struct File;
struct Op;

/// Lines and columns count from 1, columns in characters.
struct Loc {
  const File *file = nullptr;
  int line = 1, column = 1;
};

std::string_view lineAt(Loc loc);
/// Throws the CompileError for a place.
[[noreturn]] void fail(Loc loc, const std::string &cause);

struct Name {
  std::string text;
  Loc loc;
};

/// A size's name, or a constant when the name is empty.
struct Factor {
  std::string name;
  int64_t constant = 0;
  bool operator==(const Factor &) const = default;
};

/// One axis of a tensor as it is passed: a sum of products, or `*S`. Each factor is a subscript.
struct Dim {
  std::vector<std::vector<Factor>> segments;
  bool star = false;
  bool operator==(const Dim &) const = default;
  const Factor &first() const { return segments[0][0]; }
};

using Shape = std::vector<Dim>;

std::string spell(const Dim &dim);
std::string spell(const Shape &shape);
/// How many segments the `+` axis has; 1 if there is none.
size_t segmentCount(const Shape &shape);
/// The shape of one segment. The whole shape if `segment` is negative.
Shape segmentOf(Shape shape, int segment);
/// One dim for each subscript. A `+` axis stays whole.
Shape splitAxes(const Shape &shape);

/// How the dims of a tensor are paired with those that a callee declares for it.
enum class Pairing : uint8_t {
  /// Dim by dim.
  Direct,
  /// Each of the tensor's subscripts is a dim of the callee.
  Split,
  /// Each of the tensor's subscripts is a subscript of the callee.
  Merge
};

struct Builtin {
  std::string_view name;
  size_t arity;
  enum class Result : uint8_t { Float, Integer, LikeOperands } result;
  bool needsIntegers = false;
};

/// Functions, and operators by their spelling. Negation is "u-".
const Builtin *findBuiltin(std::string_view name);
bool isReduction(std::string_view name);
/// Whether the first release had a reduction, type or function of this name. Programs were free to
/// use any other name, so one that the language has gained since gives way to theirs.
bool isTaken(std::string_view name);
[[noreturn]] void refuseFloat(const Builtin &builtin, Loc loc);

struct Fn;

/// A scalar function: one of the two is set, or neither if there is no such function.
struct Function {
  const Builtin *builtin = nullptr;
  const Fn *defined = nullptr;
  explicit operator bool() const { return builtin || defined; }
  size_t arity() const;
};

struct Expr {
  enum class Kind : uint8_t {
    Integer,
    Float,
    /// The checker turns a name that stands for a value into one of the next four.
    Name,
    Variable,
    Size,
    Scalar,
    FnArgument,
    /// `name.segment[operands]`
    Element,
    /// A function or operator. The checker turns some into one of the next three.
    Apply,
    ApplyParameter,
    Cast,
    Pad,
    /// The operands are a Binder for each variable, then the body.
    Reduce,
    /// Its operands are its Bounds, the lower one first.
    Binder,
    /// `variable name operand`, where the name is one of `< <= > >=`.
    Bound
  };
  Kind kind = Kind::Integer;
  Loc loc;
  std::string name;
  int segment = -1;
  int64_t integer = 0;
  double real = 0;
  std::vector<Expr> operands;
  size_t height = 1;
  /// Checker: the position of a variable in its statement, or of an argument in its `fn`.
  size_t id = 0;
  /// Checker.
  Function function;

  /// Of a Binder; null if it has none.
  const Expr *lowerBound() const;
  const Expr *upperBound() const;
};

/// A parameter or result.
struct Declaration {
  Name name;
  Parameter::Kind kind = Parameter::Kind::Tensor;
  bool inout = false;
  Name type;
  Shape shape;
  /// A constant, or a function's name.
  std::optional<Expr> fallback;
  /// Checker: how many arguments the op gives to this `fn` parameter, if it calls it.
  std::optional<size_t> arity;
};

struct Variable {
  /// A subscript that is this variable.
  struct Use {
    std::string tensor;
    int segment;
    size_t position;
    Loc loc;
  };
  Name name;
  std::vector<Use> uses;
  /// Bounds made of sizes, if those and not its uses give its extent. It starts at 0 unless `lower`
  /// is set.
  std::optional<Expr> lower, upper;
};

struct Assignment {
  Expr target, value;
  /// Whether it is `+=`.
  bool adds = false;
  /// Checker: those of the target come first.
  std::vector<Variable> variables;
  size_t targetVariables = 0;
  /// Checker: whether this is the first statement for a temporary, and if so the extent that the
  /// constants at each subscript imply.
  bool declares = false;
  std::vector<int64_t> impliedExtents;
};

struct CallStatement {
  struct Argument {
    /// Empty if passed by position.
    Name keyword;
    Expr value;
    /// Checker.
    Pairing pairing = Pairing::Direct;
    /// Checker, for a new temporary whose result has a `*` axis: the caller's subscripts that the
    /// axis stands for, and whether each is itself a `*`.
    std::vector<bool> starAxes = {true};
  };
  Name callee;
  /// The values are names.
  std::vector<Argument> targets;
  std::vector<Argument> written;
  /// Checker: the callee, its arguments by parameter, and the sizes and types among the keywords.
  const Op *op = nullptr;
  std::vector<std::optional<Argument>> arguments;
  std::vector<Argument> sizes, types;
};

struct Definition {
  Name name;
  std::string_view source;
  /// Checker: what it names directly, and the longest chain of calls from it.
  std::vector<const Definition *> callees;
  size_t depth = 0;
  enum class State : uint8_t { Unchecked, Checking, Checked } state = State::Unchecked;
};

struct Fn : Definition {
  std::vector<Name> arguments;
  Expr body;
};

/// An item of `sizes(...)`.
struct DefinedSize {
  Name name;
  Expr value;
  /// Checker: the sizes that `value` names.
  std::vector<std::string> sources;
};

struct Op : Definition {
  struct Field {
    Name name;
    std::optional<int64_t> value;
  };
  std::vector<Declaration> inputs, results;
  std::vector<Name> dynamic;
  std::vector<DefinedSize> definedSizes;
  std::vector<Field> schedule;
  Loc scheduleLoc;
  std::vector<std::variant<Assignment, CallStatement>> body;
  /// A gradient has no body, and this is the op that it is the gradient of.
  const Op *forward = nullptr;

  /// Checker: its sizes, each with whether it is a `*` size; its type variables, and those of them
  /// that must be integers.
  std::map<std::string, bool> sizes;
  std::set<std::string> types, integerTypes;

  /// Checker: the first statement, here or in a callee, that is valid but seldom what was meant.
  std::string warning;

  /// Checker: what the public `kgen::Op` shows.
  std::vector<Parameter> parameters;
  std::vector<std::string> resultNames, dynamicSizes;
  /// Made when first asked for, since the texts of all ops together can be very long.
  mutable std::string text;
  mutable std::once_flag textOnce;

  const Declaration *findInput(const std::string &wanted) const;
};

struct File {
  std::string path, text;
  std::vector<Name> imports;
  std::vector<const File *> imported;
  std::deque<Fn> fns;
  std::deque<Op> ops;
  /// What its names refer to: its own definitions, which hide those that it imports.
  std::map<std::string, std::variant<Fn *, Op *>> scope;

  /// Checker: the built-in functions and the casts that it names.
  mutable std::set<std::string> builtins;

  Function findFunction(const std::string &name) const;
  Op *findOp(const std::string &name) const;
};

/// A file and all that it imports.
struct Module {
  std::deque<File> files;
};

inline std::string quote(std::string_view text) { return "'" + std::string(text) + "'"; }
inline std::string gradientName(const std::string &tensor) { return tensor + ".grad"; }
/// "1 axis", "2 axes"; the plural defaults to adding an s.
std::string count(size_t number, const std::string &one, const std::string &many = "");

} // namespace kgen::ast
