// Index arithmetic.
#include "kgen/Lowering/Builder.h"

#include <numeric>

using namespace mlir;

namespace kgen {
namespace {

Index baseOf(Index a) { return {a.builder, a.base, 0}; }

/// The part of `a`'s offset that cannot carry it past a multiple of `other`.
int64_t slackOf(Index a, Index other) {
  int64_t unit = std::gcd(a.builder->multipleOf(baseOf(a)), a.builder->multipleOf(other));
  return unit == 0 ? 0 : llvm::mod(a.offset, unit);
}

/// Dividing by an extent of 0 happens only where nothing is live, but must not trap.
Value asDivisor(Index b) {
  Builder &builder = *b.builder;
  if (b.isConstant())
    return builder.index(std::max<int64_t>(b.offset, 1));
  return builder.pure<arith::MaxSIOp>(b,
                                      builder.index(std::max<int64_t>(builder.multipleOf(b), 1)));
}

/// `a` as `multiples * b + rest + slack`, where only `rest` needs dividing at run time.
struct Division {
  Division(Index a, Index b) : slack(slackOf(a, b)), rest(a + -slack) {
    if (b.isConstant() && b.offset > 0 && rest.offset >= 0) {
      multiples = rest.offset / b.offset;
      rest.offset %= b.offset;
    }
    largest = a.builder->largestOf(rest);
    isSmall = b.isConstant() && largest && *largest < b.offset;
  }

  int64_t slack, multiples = 0;
  Index rest;
  std::optional<int64_t> largest;
  bool isSmall = false;
};

} // namespace

Index::operator Value() const {
  if (base && offset == 0)
    return base;
  Value constant = builder->constant(builder->getIndexAttr(offset));
  return base ? builder->pure<arith::AddIOp>(base, constant) : constant;
}

Index operator+(Index a, int64_t b) { return {a.builder, a.base, a.offset + b}; }
Index operator*(Index a, int64_t b) { return a * a.builder->index(b); }
Index operator/(Index a, int64_t b) { return a / a.builder->index(b); }
Index operator%(Index a, int64_t b) { return a % a.builder->index(b); }
Value operator<(Index a, int64_t b) { return a < a.builder->index(b); }

Index operator+(Index a, Index b) {
  if (a.isConstant() || b.isConstant())
    return {a.builder, a.base ? a.base : b.base, a.offset + b.offset};
  std::optional<int64_t> x = a.builder->largestOf(baseOf(a)), y = a.builder->largestOf(baseOf(b));
  return a.builder->combine<arith::AddIOp>(a.base, b.base,
                                           x && y ? std::optional(*x + *y) : std::nullopt) +
         (a.offset + b.offset);
}

Index operator-(Index a, Index b) {
  if (b.isConstant() && b.offset == 0)
    return a;
  return a.builder->combine<arith::SubIOp>(a, b);
}

Index operator*(Index a, Index b) {
  Builder &builder = *a.builder;
  if (a.isConstant())
    std::swap(a, b);
  if (!b.isConstant())
    return builder.combine<arith::MulIOp>(a, b);
  if (a.isConstant() || b.offset == 0)
    return builder.index(a.offset * b.offset);
  std::optional<int64_t> largest = b.offset > 0 ? builder.largestOf(baseOf(a)) : std::nullopt;
  return builder.combine<arith::MulIOp>(
             a.base, b, largest ? std::optional(*largest * b.offset) : std::nullopt) +
         a.offset * b.offset;
}

Index operator/(Index a, Index b) {
  Division parts(a, b);
  if (parts.isSmall)
    return a.builder->index(parts.multiples);
  if (parts.largest && b.isConstant())
    *parts.largest /= std::max<int64_t>(b.offset, 1);
  return a.builder->combine<arith::DivUIOp>(parts.rest, asDivisor(b), parts.largest) +
         parts.multiples;
}

Index operator%(Index a, Index b) {
  Builder &builder = *a.builder;
  Division parts(a, b);
  if (parts.isSmall)
    return parts.rest + parts.slack;
  if (!b.isConstant())
    return builder.combine<arith::RemUIOp>(parts.rest, asDivisor(b)) + parts.slack;
  int64_t largest =
      std::max<int64_t>(b.offset - std::gcd(builder.multipleOf(parts.rest), b.offset), 0);
  return builder.combine<arith::RemUIOp>(parts.rest, asDivisor(b), largest) + parts.slack;
}

Index operator^(Index a, Index b) { return a.builder->combine<arith::XOrIOp>(a, b); }

Value operator<(Index a, Index b) {
  Builder &builder = *a.builder;
  if (std::optional<int64_t> largest = builder.largestOf(a);
      largest && b.isConstant() && *largest < b.offset)
    return builder.boolean(true);
  return builder.pure<arith::CmpIOp>(arith::CmpIPredicate::ult, Value(a + -slackOf(a, b)),
                                     Value(b));
}

Index minimum(Index a, Index b) { return a.builder->combine<arith::MinSIOp>(a, b); }
Index divideCeil(Index a, int64_t b) { return (a + (b - 1)) / b; }

Index takeDigit(Index &number, Index radix) {
  Index digit = number % radix;
  number = number / radix;
  return digit;
}

} // namespace kgen
