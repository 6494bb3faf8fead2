#include "kgen/Target/Schedule.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;

namespace kgen {
namespace {

constexpr std::array<StringLiteral, 9> KindNames = {"plain", "map",   "rows", "columns", "fma",
                                                    "mma",   "wgmma", "mfma", "wmma"};

constexpr unsigned bit(Kind kind) { return 1U << static_cast<unsigned>(kind); }
constexpr unsigned Reduces = bit(Kind::Rows) | bit(Kind::Columns);
constexpr unsigned AmdGemms = bit(Kind::Mfma) | bit(Kind::Wmma);
constexpr unsigned WarpGemms = bit(Kind::Fma) | bit(Kind::Mma) | AmdGemms;
constexpr unsigned Gemms = WarpGemms | bit(Kind::Wgmma);

struct FieldFacts {
  StringLiteral name;
  unsigned kinds;
  int64_t least, most;
};

constexpr std::array<FieldFacts, 19> Fields = {{
    {"BM", Gemms, 8, 512},
    {"BN", Gemms, 8, 512},
    {"BK", Gemms, 4, 1024},
    {"GM", Gemms, 1, 1024},
    {"SK", Gemms, 1, 256},
    {"V", bit(Kind::Map) | Reduces, 1, 16},
    {"U", bit(Kind::Map) | Reduces, 1, 32},
    {"TX", Reduces, 1, 1024},
    {"TY", Reduces, 1, 1024},
    {"SP", Reduces, 1, 1 << 24},
    {"nW", bit(Kind::Map) | Gemms, 1, 32},
    {"nS", Gemms, 0, 32},
    {"EU", AmdGemms, 0, 8},
    {"kP", WarpGemms, 1, 4},
    {"CL", Reduces | bit(Kind::Wgmma), 1, 8},
    {"PP", bit(Kind::Wgmma), 0, 1},
    {"ES", Gemms & ~bit(Kind::Fma), 0, 1},
    {"PDL", ~0U, 0, 1},
    {"mfma", bit(Kind::Mfma), 16, 32},
}};

const FieldFacts &factsOf(Field field) { return Fields[static_cast<size_t>(field)]; }

} // namespace

StringRef nameOf(Kind kind) { return KindNames[static_cast<size_t>(kind)]; }
StringRef nameOf(Field field) { return factsOf(field).name; }
bool hasField(Kind kind, Field field) { return (factsOf(field).kinds & bit(kind)) != 0; }

Refusal Schedule::add(StringRef name, std::optional<int64_t> value) {
  const auto *named = llvm::find(KindNames, name);
  const auto *facts = llvm::find_if(Fields, [&](auto &row) { return row.name == name; });
  if (named == KindNames.end() && facts == Fields.end())
    return formatv("'{0}' is not a schedule field; the fields are {1}, and the kinds {2}", name,
                   join(map_range(drop_end(Fields), [](auto &row) { return row.name; }), ", "),
                   join(KindNames, ", "));
  if (named != KindNames.end()) {
    if (kind)
      return formatv("a schedule cannot be both {0} and {1}", nameOf(*kind), name);
    kind = static_cast<Kind>(named - KindNames.begin());
    if (!value)
      return {};
  }
  if (facts == Fields.end())
    return formatv("{0} takes no number", name);
  auto field = static_cast<Field>(facts - Fields.begin());
  if (!value)
    return formatv("{0} needs a number", name);
  if (*value < facts->least || *value > facts->most)
    return formatv("{0} must be from {1} to {2}, not {3}", name, facts->least, facts->most, *value);
  if (lookup(field))
    return formatv("{0} is given twice", name);
  set(field, value);
  return {};
}

Refusal Schedule::parse(StringRef text) {
  SmallVector<StringRef> words;
  text.split(words, '_', -1, false);
  for (StringRef word : words) {
    StringRef name = word.take_while(isAlpha), digits = word.drop_front(name.size());
    int64_t value = 0;
    if (name.empty() || (!digits.empty() && digits.getAsInteger(10, value)))
      return formatv("'{0}' is not a field name followed by a number", word);
    if (Refusal refusal = add(name, digits.empty() ? std::nullopt : std::optional(value));
        !refusal.empty())
      return refusal;
  }
  return {};
}

SmallVector<Field> Schedule::fields() const {
  SmallVector<Field> found;
  for (size_t i = 0; i < values.size(); ++i)
    if (values[i])
      found.push_back(static_cast<Field>(i));
  return found;
}

std::string Schedule::str() const {
  SmallVector<std::string> words;
  for (Field field : fields())
    words.push_back(nameOf(field).str() + std::to_string((*this)[field]));
  if (kind && !lookup(Field::Tile))
    words.push_back(nameOf(*kind).str());
  return join(words, "_");
}

void Schedule::inherit(const Schedule &other) {
  if (!kind)
    kind = other.kind;
  for (Field field : other.fields())
    if (!lookup(field))
      set(field, other.lookup(field));
}

SmallVector<int64_t> Schedule::choices(Field field, ArrayRef<int64_t> defaults) const {
  if (std::optional<int64_t> value = lookup(field))
    return {*value};
  return SmallVector<int64_t>(defaults);
}

} // namespace kgen
