#include "Lexer.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/ConvertUTF.h"

namespace kgen::ast {
namespace {

bool isNamePart(char c) { return llvm::isAlnum(c) || c == '_'; }

class Lexer {
public:
  explicit Lexer(const File &file) : text(file.text), loc{&file} {}

  std::vector<Token> run() {
    for (;;) {
      bool newLine = skipSpace();
      Token token{Token::Kind::End, {}, loc, newLine && open == 0};
      size_t start = at;
      if (at < text.size())
        token.kind = scan();
      token.text = text.substr(start, at - start);
      tokens.push_back(token);
      if (token.kind == Token::Kind::End)
        return std::move(tokens);
    }
  }

private:
  char peek(size_t ahead = 0) const { return at + ahead < text.size() ? text[at + ahead] : '\0'; }

  void advance() {
    loc.column += (text[at] & 0xC0) != 0x80;
    if (text[at++] == '\n') {
      ++loc.line;
      loc.column = 1;
    }
  }

  void advanceWhile(bool (*test)(char)) {
    while (test(peek()))
      advance();
  }

  bool skipSpace() {
    int line = loc.line;
    for (bool comment = false; at < text.size(); advance()) {
      comment = peek() == '#' || (comment && peek() != '\n');
      if (!comment && !llvm::isSpace(peek()))
        break;
    }
    return loc.line != line;
  }

  Token::Kind scan() {
    char c = peek();
    if (c == '.' && llvm::isDigit(peek(1)) && at > 0 && isNamePart(text[at - 1]) &&
        tokens.back().kind == Token::Kind::Name) {
      advance();
      advanceWhile(llvm::isDigit);
      return Token::Kind::Segment;
    }
    if (llvm::isDigit(c) || (c == '.' && llvm::isDigit(peek(1))))
      return scanNumber();
    if (isNamePart(c)) {
      advanceWhile(isNamePart);
      return Token::Kind::Name;
    }
    std::string_view pair = text.substr(at, 2);
    if (pair == "**")
      fail(loc, "there is no '**'; write pow(a, b) or square(a)");
    if (pair == "&&" || pair == "||")
      fail(loc, "there is no " + quote(pair) + "; write " + (c == '&' ? "'and'" : "'or'"));
    if (pair == "->" || pair == "<=" || pair == ">=" || pair == "==" || pair == "!=" ||
        pair == "+=" || pair == "//" || pair == "<<" || pair == ">>")
      advance();
    else if (std::string_view("()[]{},:;=+-*/<>%&|^").find(c) == std::string_view::npos)
      refuseCharacter();
    open += (c == '(' || c == '[') - (c == ')' || c == ']');
    advance();
    return Token::Kind::Symbol;
  }

  Token::Kind scanNumber() {
    Loc start = loc;
    size_t from = at;
    Token::Kind kind = Token::Kind::Integer;
    advanceWhile(llvm::isDigit);
    if (peek() == '.') {
      kind = Token::Kind::Float;
      advance();
      advanceWhile(llvm::isDigit);
    }
    bool hasSign = peek(1) == '+' || peek(1) == '-';
    if (llvm::toLower(peek()) == 'e' && llvm::isDigit(peek(hasSign ? 2 : 1))) {
      kind = Token::Kind::Float;
      advance();
      advance();
      advanceWhile(llvm::isDigit);
    }
    if (isNamePart(peek()) || peek() == '.') {
      advanceWhile([](char c) { return isNamePart(c) || c == '.'; });
      fail(start, quote(text.substr(from, at - from)) + " is not a number");
    }
    return kind;
  }

  [[noreturn]] void refuseCharacter() const {
    if (llvm::isPrint(peek()))
      fail(loc, "unexpected character " + quote(text.substr(at, 1)));
    const auto *from = reinterpret_cast<const llvm::UTF8 *>(text.data()) + at;
    llvm::UTF32 code = 0;
    llvm::convertUTF8Sequence(&from, from + (text.size() - at), &code, llvm::strictConversion);
    fail(loc, "unexpected character U+" + llvm::utohexstr(code, false, code > 0xFFFF ? 0 : 4) +
                  "; outside comments, only printable ASCII is allowed");
  }

  std::string_view text;
  Loc loc;
  size_t at = 0;
  int open = 0;
  std::vector<Token> tokens;
};

} // namespace

std::vector<Token> tokenize(const File &file) { return Lexer(file).run(); }

} // namespace kgen::ast
