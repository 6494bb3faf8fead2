#include "Parser.h"

#include "Lexer.h"

#include "llvm/ADT/StringSwitch.h"

#include <algorithm>
#include <charconv>
#include <limits>

namespace kgen::ast {
namespace {

using Kind = Expr::Kind;

bool isReserved(std::string_view word) {
  return word == "op" || word == "fn" || word == "import" || word == "inout" || word == "and" ||
         word == "or" || word == "not" || word == "inf" || word == "None";
}

/// How tightly operators bind.
enum Level : uint8_t {
  NoOperator,
  Or,
  And,
  Not,
  Comparison,
  BitOr,
  BitXor,
  BitAnd,
  Shift,
  Sum,
  Product,
  Negation
};

Level levelOf(std::string_view text) {
  return llvm::StringSwitch<Level>(text)
      .Case("or", Or)
      .Case("and", And)
      .Cases({"<", "<=", ">", ">=", "==", "!="}, Comparison)
      .Case("|", BitOr)
      .Case("^", BitXor)
      .Case("&", BitAnd)
      .Cases({"<<", ">>"}, Shift)
      .Cases({"+", "-"}, Sum)
      .Cases({"*", "/", "//", "%"}, Product)
      .Default(NoOperator);
}

class Parser {
public:
  explicit Parser(File &file) : file(file), tokens(tokenize(file)) {}

  void run() {
    while (peek().kind != Token::Kind::End) {
      const char *start = peek().text.data();
      Definition *definition = nullptr;
      if (accept("import")) {
        linesMatter = true;
        file.imports.push_back(name("the name of a file, without '.kg'"));
      } else if (accept("fn")) {
        definition = &parseFn();
      } else if (accept("op")) {
        definition = &parseOp();
      } else if (!accept(";")) {
        expected("'op', 'fn' or 'import'");
      }
      if (definition)
        definition->source = {start, tokens[at - 1].text.data() + tokens[at - 1].text.size()};
      if (linesMatter)
        endStatement();
      linesMatter = false;
    }
  }

private:
  const Token &peek(size_t ahead = 0) const {
    return tokens[std::min(at + ahead, tokens.size() - 1)];
  }
  /// Whether the statement being parsed has been cut off by the end of its line.
  bool atLineEnd() const { return linesMatter && peek().startsLine && at != statementStart; }
  bool is(std::string_view text) const { return !atLineEnd() && peek().text == text; }
  bool is(Token::Kind kind) const { return !atLineEnd() && peek().kind == kind; }

  bool accept(std::string_view text) {
    bool found = is(text);
    at += found;
    return found;
  }

  [[noreturn]] void expected(const std::string &what) const {
    bool atEnd = peek().kind == Token::Kind::End;
    if (!atEnd && !atLineEnd())
      fail(peek().loc, "expected " + what + ", found " + quote(peek().text));
    Loc after = tokens[at - 1].loc;
    after.column += static_cast<int>(tokens[at - 1].text.size());
    fail(after, "expected " + what + ", found the end of the " + (atLineEnd() ? "line" : "file"));
  }

  void expect(std::string_view text) {
    if (!accept(text))
      expected(quote(text));
  }

  void endStatement() {
    if (!atLineEnd() && !accept(";") && !is("}") && !is(Token::Kind::End))
      expected("the end of the statement");
  }

  Name name(const std::string &what) {
    if (!is(Token::Kind::Name) || isReserved(peek().text))
      expected(what);
    const Token &token = tokens[at++];
    return {std::string(token.text), token.loc};
  }

  template <typename Number> Number number() {
    const Token &token = tokens[at++];
    std::string_view digits = token.text.substr(token.kind == Token::Kind::Segment);
    Number value = 0;
    if (std::from_chars(digits.begin(), digits.end(), value).ec != std::errc())
      fail(token.loc, "the number " + std::string(digits) + " is out of range");
    return value;
  }

  void checkLength(size_t items) const {
    if (items > MaxListItems)
      fail(peek().loc, "a list may have at most " + count(MaxListItems, "item"));
  }

  /// Items with commas between them, and perhaps after the last, up to and including `close`.
  template <typename Item> void list(std::string_view close, Item item) {
    for (size_t items = 1; !accept(close); ++items) {
      checkLength(items);
      item();
      if (!accept(",") && !is(close))
        expected("',' or " + quote(close));
    }
  }

  Fn &parseFn() {
    Fn &fn = file.fns.emplace_back();
    fn.name = name("the function's name");
    expect("(");
    list(")", [&] { fn.arguments.push_back(name("an argument's name")); });
    expect("=");
    linesMatter = true;
    statementStart = at;
    fn.body = expression();
    return fn;
  }

  Op &parseOp() {
    Op &op = file.ops.emplace_back();
    op.name = name("the op's name");
    expect("(");
    list(")", [&] { op.inputs.push_back(declaration()); });
    if (accept("->")) {
      expect("(");
      list(")", [&] { op.results.push_back(declaration()); });
    }
    parseClauses(op);
    if (!accept("{"))
      expected("'sizes', 'dynamic', 'schedule' or '{'");
    linesMatter = true;
    for (statementStart = at; !accept("}"); statementStart = at) {
      if (accept(";"))
        continue;
      if (op.body.size() == MaxStatements)
        fail(peek().loc, "an op may have at most " + count(MaxStatements, "statement"));
      statement(op);
      endStatement();
    }
    linesMatter = false;
    return op;
  }

  void parseClauses(Op &op) {
    std::set<std::string_view> seen;
    while (is("sizes") || is("dynamic") || is("schedule")) {
      const Token &word = tokens[at++];
      if (!seen.insert(word.text).second)
        fail(word.loc, "an op may have only one " + quote(word.text) + " clause");
      expect("(");
      if (word.text == "sizes") {
        list(")", [&] {
          Name size = name("a size's name");
          expect("=");
          op.definedSizes.push_back({size, expression()});
        });
        continue;
      }
      if (word.text == "dynamic") {
        list(")", [&] {
          accept("*");
          op.dynamic.push_back(name("a size's name"));
        });
        continue;
      }
      op.scheduleLoc = word.loc;
      list(")", [&] {
        Op::Field &field = op.schedule.emplace_back(Op::Field{name("a schedule field")});
        if (!accept("="))
          return;
        if (!is(Token::Kind::Integer))
          expected("a whole number");
        field.value = number<int64_t>();
      });
    }
  }

  Declaration declaration() {
    Declaration result{name("a parameter's name")};
    expect(":");
    result.inout = accept("inout");
    if (accept("fn")) {
      result.kind = Parameter::Kind::Function;
    } else {
      result.type = name("a type");
      if (accept("["))
        list("]", [&] { result.shape.push_back(dim()); });
      else
        result.kind = Parameter::Kind::Scalar;
    }
    if (accept("="))
      result.fallback = expression();
    return result;
  }

  Dim dim() {
    if (accept("*"))
      return {{{Factor{name("a size's name").text}}}, true};
    auto factor = [&] {
      return is(Token::Kind::Integer) ? Factor{"", number<int64_t>()} : Factor{name("a size").text};
    };
    Dim result;
    do {
      auto &segment = result.segments.emplace_back();
      bool split = accept("(");
      do
        segment.push_back(factor());
      while (split && accept(","));
      if (split)
        expect(")");
    } while (accept("+"));
    if (is("*"))
      fail(peek().loc, "sizes are not multiplied with '*'; write (A, B) for an axis of A times B");
    return result;
  }

  void statement(Op &op) {
    if (!is(Token::Kind::Name) || isReserved(peek().text))
      expected("a statement or '}'");
    CallStatement call;
    if (peek(1).text != "(") {
      Expr target = reference();
      if (target.kind == Kind::Element) {
        bool adds = accept("+=");
        if (!adds)
          expect("=");
        op.body.emplace_back(Assignment{std::move(target), expression(), adds});
        return;
      }
      if (is("+="))
        fail(target.loc, "'+=' adds to elements; give " + quote(target.name) + " subscripts");
      call.targets.push_back({{}, std::move(target)});
      while (accept(","))
        call.targets.push_back({{}, wholeTensor()});
      expect("=");
      if (!is(Token::Kind::Name) || peek(1).text != "(" || startsReduction(peek().text, 2)) {
        const Expr &first = call.targets[0].value;
        fail(first.loc, "only a call of an op can be assigned to a whole tensor; give " +
                            quote(first.name) + " subscripts, or [] if it has no axes");
      }
    }
    call.callee = name("an op's name");
    expect("(");
    list(")", [&] { call.written.push_back(argument()); });
    op.body.emplace_back(std::move(call));
  }

  CallStatement::Argument argument() {
    Name keyword;
    if (peek(1).text == "=") {
      keyword = name("a keyword");
      expect("=");
    }
    if (Loc loc = peek().loc; accept("None"))
      return {keyword, Expr{Kind::Name, loc, "None"}};
    return {keyword, expression()};
  }

  Expr wholeTensor() {
    Name word = name("a name");
    Expr result{Kind::Name, word.loc, word.text};
    if (is(Token::Kind::Segment))
      result.segment = number<int>();
    return result;
  }

  Expr reference() {
    Expr result = wholeTensor();
    if (accept("[")) {
      result.kind = Kind::Element;
      list("]", [&] { append(result, expression()); });
    }
    return result;
  }

  static void checkNesting(size_t depth, Loc loc) {
    if (depth > MaxNesting)
      fail(loc, "this expression is nested more than " + std::to_string(MaxNesting) + " deep");
  }

  static void append(Expr &parent, Expr operand) {
    parent.height = std::max(parent.height, operand.height + 1);
    checkNesting(parent.height, parent.loc);
    parent.operands.push_back(std::move(operand));
  }

  /// An expression whose operators bind at least as tightly as `lowest`.
  Expr expression(int lowest = Or) {
    checkNesting(++nesting, peek().loc);
    Expr left = prefixed();
    for (Level previous = NoOperator; !atLineEnd() && levelOf(peek().text) >= lowest;) {
      const Token &token = tokens[at++];
      Level level = levelOf(token.text);
      if (level == Comparison && previous == Comparison)
        fail(token.loc, "comparisons cannot be chained; join them with 'and'");
      Expr applied{Kind::Apply, token.loc, std::string(token.text)};
      append(applied, std::move(left));
      append(applied, expression(level + 1));
      left = std::move(applied);
      previous = level;
    }
    --nesting;
    return left;
  }

  Expr prefixed() {
    Loc loc = peek().loc;
    if (accept("+"))
      return expression(Negation);
    bool negates = accept("-");
    if (!negates && !accept("not"))
      return primary();
    Expr operand = expression(negates ? Negation : Not);
    if (negates && (operand.kind == Kind::Integer || operand.kind == Kind::Float)) {
      operand.integer = -operand.integer;
      operand.real = -operand.real;
      operand.loc = loc;
      return operand;
    }
    Expr applied{Kind::Apply, loc, negates ? "u-" : "not"};
    append(applied, std::move(operand));
    return applied;
  }

  Expr primary() {
    Loc loc = peek().loc;
    if (is(Token::Kind::Integer))
      return {.kind = Kind::Integer, .loc = loc, .integer = number<int64_t>()};
    if (is(Token::Kind::Float))
      return {.kind = Kind::Float, .loc = loc, .real = number<double>()};
    if (accept("inf"))
      return {.kind = Kind::Float, .loc = loc, .real = std::numeric_limits<double>::infinity()};
    if (accept("(")) {
      Expr inner = expression();
      expect(")");
      return inner;
    }
    if (!is(Token::Kind::Name) || isReserved(peek().text))
      expected("a value");
    Expr result = reference();
    if (result.kind != Kind::Name || result.segment >= 0 || !accept("("))
      return result;
    if (startsReduction(result.name, 0))
      return reduction(std::move(result));
    result.kind = Kind::Apply;
    list(")", [&] { append(result, expression()); });
    return result;
  }

  /// `ahead` is the token after the parenthesis. A program may use a name that is not taken for a
  /// function or an op, and then no colon follows.
  bool startsReduction(std::string_view word, size_t ahead) const {
    if (!isReduction(word) || isTaken(word))
      return isReduction(word);
    for (int depth = 0; depth >= 0 && peek(ahead).kind != Token::Kind::End; ++ahead) {
      std::string_view text = peek(ahead).text;
      if (depth == 0 && text == ":")
        return true;
      depth += (text == "(" || text == "[") - (text == ")" || text == "]");
    }
    return false;
  }

  [[noreturn]] static void refuseReduction(const Expr &call) {
    bool pairwise = call.name == "max" || call.name == "min";
    fail(call.loc, quote(call.name) + " is a reduction, written " + call.name +
                       "(i, j < bound: value)" +
                       (pairwise ? "; for two values, use " + call.name + "imum(a, b)" : ""));
  }

  /// `i`, `i < end`, `start <= i` or `start <= i < end`. Of two bare names the first is taken for
  /// the variable, until the checker knows better.
  Expr binder(const Expr &call) {
    if (is(":") || is(")"))
      refuseReduction(call);
    std::vector<Expr> parts = {expression(BitOr)};
    std::vector<const Token *> signs;
    while (signs.size() < 2 && (is("<") || is("<="))) {
      signs.push_back(&tokens[at++]);
      parts.push_back(expression(BitOr));
    }
    auto isBare = [](const Expr &part) { return part.kind == Kind::Name && part.segment < 0; };
    if ((is(">") || is(">=")) && isBare(parts.back()))
      fail(peek().loc, "a lower bound goes before its variable, as in 'start <= i < end'");
    size_t place = parts.size() == 3 || (parts.size() == 2 && !isBare(parts[0]));
    if (!isBare(parts[place]))
      refuseReduction(call);
    Expr result{Kind::Binder, parts[place].loc, parts[place].name};
    for (size_t i = 0; i < signs.size(); ++i) {
      Expr bound{Kind::Bound, signs[i]->loc, std::string(signs[i]->text)};
      bound.name[0] = i < place ? '>' : '<';
      append(bound, std::move(parts[i < place ? i : i + 1]));
      // The two count as one level.
      --bound.height;
      append(result, std::move(bound));
    }
    return result;
  }

  Expr reduction(Expr result) {
    result.kind = Kind::Reduce;
    do {
      checkLength(result.operands.size() + 1);
      append(result, binder(result));
    } while (accept(","));
    if (!accept(":"))
      refuseReduction(result);
    append(result, expression());
    expect(")");
    return result;
  }

  File &file;
  std::vector<Token> tokens;
  size_t at = 0, statementStart = 0, nesting = 0;
  bool linesMatter = false;
};

} // namespace

void parse(File &file) { Parser(file).run(); }

} // namespace kgen::ast
