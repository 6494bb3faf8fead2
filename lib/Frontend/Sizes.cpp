#include "Sizes.h"

#include "kgen/Support/Error.h"

#include "llvm/Support/MathExtras.h"

#include <algorithm>

namespace kgen {
namespace {

using ast::quote;

int64_t requireInRange(bool overflowed, int64_t value) {
  constexpr int64_t Limit = int64_t{1} << 62;
  if (overflowed || value >= Limit || value <= -Limit)
    throw ValueError("the sizes are too large: a tensor would span 2^62 or more");
  return value;
}

int64_t totalOf(const std::vector<Size> &terms) {
  int64_t total = 0;
  for (const Size &term : terms)
    total = checkedSum(total, term.value);
  return total;
}

/// Adds up the terms that have the same symbols, and drops those that cancel.
std::vector<Size> collect(const std::vector<Size> &terms) {
  std::vector<Size> collected;
  for (const Size &term : terms) {
    auto like = std::ranges::find(collected, term.symbols, &Size::symbols);
    if (like == collected.end()) {
      collected.push_back(term);
      continue;
    }
    like->factor = checkedSum(like->factor, term.factor);
    like->value = checkedSum(like->value, term.value);
  }
  std::erase_if(collected, [](const Size &term) { return term.factor == 0; });
  std::ranges::sort(collected);
  return collected;
}

std::string spell(const std::vector<Size> &sizes) {
  std::string text;
  for (const Size &size : sizes)
    text += (text.empty() ? "" : ", ") + std::to_string(size.value);
  return "[" + text + "]";
}

} // namespace

int64_t checkedProduct(int64_t a, int64_t b) {
  bool overflowed = __builtin_mul_overflow(a, b, &a);
  return requireInRange(overflowed, a);
}

int64_t checkedSum(int64_t a, int64_t b) {
  bool overflowed = __builtin_add_overflow(a, b, &a);
  return requireInRange(overflowed, a);
}

Size operator*(const Size &a, const Size &b) {
  Size result(checkedProduct(a.factor, b.factor));
  result.value = checkedProduct(a.value, b.value);
  if (result.factor != 0)
    std::ranges::merge(a.symbols, b.symbols, std::back_inserter(result.symbols));
  return result;
}

Size product(const std::vector<Size> &factors) {
  Size result;
  for (const Size &factor : factors)
    result = result * factor;
  return result;
}

Size SymbolTable::fresh(const std::string &hint, int64_t value) {
  std::string name = hint;
  for (int suffix = 1; !symbols.emplace(name, value).second; ++suffix)
    name = hint + "." + std::to_string(suffix);
  Size size;
  size.symbols = {name};
  size.value = value;
  return size;
}

Size SymbolTable::combine(const std::string &hint, const std::vector<Size> &terms,
                          const std::vector<Size> &divisor) {
  std::vector<Size> above = collect(terms), below = collect(divisor);
  if (above.empty())
    return 0;
  int64_t value = totalOf(above) / totalOf(below);
  if (above.size() == 1 && below.size() == 1 && above[0].factor % below[0].factor == 0 &&
      std::ranges::includes(above[0].symbols, below[0].symbols)) {
    Size quotient(above[0].factor / below[0].factor);
    quotient.value = value;
    std::ranges::set_difference(above[0].symbols, below[0].symbols,
                                std::back_inserter(quotient.symbols));
    return quotient;
  }
  auto [entry, isNew] = derived.try_emplace({above, below});
  if (isNew)
    entry->second = fresh(hint, value);
  return entry->second;
}

Size SymbolTable::floorDivide(const std::string &hint, const Size &a, const Size &b) {
  int64_t value = llvm::divideFloorSigned(a.value, b.value);
  if (a.isStatic() && b.isStatic())
    return value;
  if (b.isStatic() && a.factor % b.factor == 0)
    return combine(hint, {a}, {b});
  auto [entry, isNew] = quotients.try_emplace({a, b});
  if (isNew)
    entry->second = fresh(hint, value);
  return entry->second;
}

Size evaluate(const ast::Expr &value, const SizeValues &sizes, SymbolTable &table,
              const std::string &hint) {
  if (value.kind == ast::Expr::Kind::Integer)
    return checkedSum(value.integer, 0);
  if (value.kind == ast::Expr::Kind::Size) {
    if (!sizes.contains(value.name))
      throw ValueError(leftOpen("size", value.name));
    return product(sizes.at(value.name));
  }
  Size a = evaluate(value.operands[0], sizes, table, hint);
  if (value.name == "u-")
    return a * -1;
  Size b = evaluate(value.operands[1], sizes, table, hint);
  if (value.name == "*")
    return a * b;
  if (value.name != "//")
    return table.combine(hint, {a, value.name == "+" ? b : b * -1});
  if (b.value == 0)
    throw ValueError("size " + hint + " divides by 0");
  return table.floorDivide(hint, a, b);
}

std::vector<Size> Span::lengths() const {
  std::vector<Size> result;
  std::ranges::transform(segments, std::back_inserter(result), product);
  return result;
}

SizeSolver::SizeSolver(const ast::Op &op, SymbolTable &table, std::string prefix)
    : table(table), prefix(std::move(prefix)) {
  for (const ast::DefinedSize &size : op.definedSizes)
    undefined.push_back(&size);
}

std::string SizeSolver::describe(const std::string &size) const {
  return "; " + size + " is " + std::to_string(product(sizes.at(size)).value) + " from " +
         origins.at(size);
}

void SizeSolver::define(const std::string &size, std::vector<Size> value,
                        const std::string &origin) {
  sizes.emplace(size, std::move(value));
  origins.emplace(size, origin);
}

void SizeSolver::addKeyword(const std::string &size, std::vector<Size> value) {
  define(size, std::move(value), "its keyword");
}

void SizeSolver::addTensor(const ast::Declaration &declared, const std::vector<Span> &given) {
  const std::string &name = declared.name.text;
  bool hasStar = std::ranges::any_of(declared.shape, &ast::Dim::star);
  size_t fixed = declared.shape.size() - hasStar;
  if (hasStar ? given.size() < fixed : given.size() != fixed)
    throw ValueError(quote(name) + " is " + ast::spell(declared.shape) + ", so it must have " +
                     (hasStar ? "at least " : "") + ast::count(fixed, "axis", "axes") + ", not " +
                     std::to_string(given.size()));
  size_t axis = 0;
  for (const ast::Dim &dim : declared.shape) {
    if (!dim.star) {
      Equation equation{name, axis, &dim, given[axis]};
      ++axis;
      // Plain axes go first, so that a mismatch is blamed on the axis that is worked out.
      bool plain = dim.segments.size() == 1 && dim.segments[0].size() == 1;
      if (!plain || !settle(equation))
        pending.push_back(std::move(equation));
      continue;
    }
    const std::string &size = dim.first().name;
    std::vector<Size> extents;
    while (extents.size() < given.size() - fixed)
      extents.push_back(table.combine(prefix + size, given[axis++].lengths()));
    define(size, extents, quote(name));
    if (!std::ranges::equal(extents, sizes.at(size), {}, &Size::value, &Size::value))
      throw ValueError("the *" + size + " axes of " + quote(name) + " are " + spell(extents) +
                       ", but *" + size + " is " + spell(sizes.at(size)) + " from " +
                       origins.at(size));
  }
}

std::vector<std::string> SizeSolver::unknownsOf(const ast::Dim &dim) const {
  std::vector<std::string> unknowns;
  for (const auto &segment : dim.segments)
    for (const ast::Factor &factor : segment)
      if (!factor.name.empty() && !sizes.contains(factor.name) &&
          !std::ranges::count(unknowns, factor.name))
        unknowns.push_back(factor.name);
  return unknowns;
}

void SizeSolver::refuse(const Equation &equation, const std::string &problem) const {
  std::string message = "axis " + std::to_string(equation.axis) + " of " + quote(equation.tensor) +
                        " is " + std::to_string(totalOf(equation.given.lengths())) + ", " + problem;
  std::set<std::string> seen;
  for (const auto &segment : equation.dim->segments)
    for (const ast::Factor &factor : segment)
      if (sizes.contains(factor.name) && seen.insert(factor.name).second)
        message += describe(factor.name);
  throw ValueError(message);
}

/// If the tensor is already split as the signature splits it, its factors are the answer.
bool SizeSolver::copyFactors(const Equation &equation) {
  const auto &wanted = equation.dim->segments;
  const auto &given = equation.given.segments;
  if (!std::ranges::equal(wanted, given, [](auto &a, auto &b) { return a.size() == b.size(); }))
    return false;
  SizeValues found = sizes;
  for (size_t s = 0; s < wanted.size(); ++s)
    for (size_t f = 0; f < wanted[s].size(); ++f) {
      const auto &[name, constant] = wanted[s][f];
      Size size =
          name.empty() ? Size(constant) : found.try_emplace(name, 1, given[s][f]).first->second[0];
      if (size != given[s][f])
        return false;
    }
  for (const auto &[name, value] : found)
    define(name, value, quote(equation.tensor));
  return true;
}

bool SizeSolver::settle(const Equation &equation) {
  std::vector<std::string> unknowns = unknownsOf(*equation.dim);
  if (unknowns.size() > 1)
    return false;
  if (copyFactors(equation))
    return true;

  // With one unknown u, the equation is: the sum of `rest` = u times the sum of `slope`.
  std::vector<Size> rest = equation.given.lengths(), slope;
  int64_t total = totalOf(rest);
  for (const auto &segment : equation.dim->segments) {
    Size term;
    int degree = 0;
    for (const auto &[name, constant] : segment) {
      if (name.empty() || sizes.contains(name))
        term = term * (name.empty() ? Size(constant) : sizes.at(name)[0]);
      else
        ++degree;
    }
    if (degree > 1)
      return false;
    (degree ? slope : rest).push_back(degree ? term : term * -1);
  }
  int64_t excess = totalOf(rest), step = totalOf(slope);
  if (step == 0 && excess != 0)
    refuse(equation, "but must be " + std::to_string(total - excess));
  if (step == 0)
    return unknowns.empty();
  if (excess < 0)
    refuse(equation,
           "but " + ast::spell(*equation.dim) + " is at least " + std::to_string(total - excess));
  if (excess % step != 0)
    refuse(equation, "which does not split as " + ast::spell(*equation.dim) + ": " +
                         std::to_string(excess) + " is not a multiple of " + std::to_string(step));
  define(unknowns[0], {table.combine(prefix + unknowns[0], rest, slope)}, quote(equation.tensor));
  return true;
}

bool SizeSolver::settle(const ast::DefinedSize &size) {
  const std::string &name = size.name.text;
  std::string sources;
  for (const std::string &source : size.sources) {
    if (!sizes.contains(source))
      return false;
    sources += describe(source);
  }
  try {
    Size value = evaluate(size.value, sizes, table, prefix + name);
    if (value.value < 0)
      throw ValueError("size " + name + " is negative (" + std::to_string(value.value) + ")");
    define(name, {value}, "its definition");
    if (sizes.at(name)[0].value != value.value)
      throw ValueError("size " + name + " is defined as " + std::to_string(value.value) +
                       describe(name));
  } catch (const ValueError &error) {
    throw ValueError(error.what() + sources);
  }
  return true;
}

SizeValues SizeSolver::solve() {
  while (!pending.empty() || !undefined.empty()) {
    if (std::erase_if(undefined, [&](const ast::DefinedSize *size) { return settle(*size); }) ||
        std::erase_if(pending, [&](const Equation &equation) { return settle(equation); }))
      continue;
    if (std::ranges::any_of(pending, [&](const Equation &stuck) { return copyFactors(stuck); }))
      continue;
    if (!undefined.empty())
      for (const std::string &source : undefined.front()->sources)
        if (!sizes.contains(source))
          throw ValueError(leftOpen("size", source));
    const Equation &stuck = pending.front();
    throw ValueError(leftOpen("size", unknownsOf(*stuck.dim).front()) + " (axis " +
                     std::to_string(stuck.axis) + " of " + quote(stuck.tensor) + " is " +
                     ast::spell(*stuck.dim) + ")");
  }
  return sizes;
}

std::optional<std::string> firstOpenSize(const ast::Shape &shape, const SizeValues &sizes) {
  for (const ast::Dim &dim : shape)
    for (const auto &segment : dim.segments)
      for (const ast::Factor &factor : segment)
        if (!factor.name.empty() && !sizes.contains(factor.name))
          return factor.name;
  return std::nullopt;
}

std::vector<Span> expand(const ast::Dim &dim, const SizeValues &sizes) {
  std::vector<Span> spans;
  if (dim.star) {
    for (const Size &extent : sizes.at(dim.first().name))
      spans.push_back({{{extent}}});
    return spans;
  }
  Span &span = spans.emplace_back();
  for (const auto &segment : dim.segments) {
    std::vector<Size> &factors = span.segments.emplace_back();
    for (const auto &[name, constant] : segment)
      factors.push_back(name.empty() ? Size(constant) : sizes.at(name)[0]);
  }
  return spans;
}

std::string leftOpen(const std::string &kind, const std::string &name) {
  return "the arguments leave " + kind + " " + name + " open; pass it by keyword, as " + name +
         "=...";
}

} // namespace kgen
