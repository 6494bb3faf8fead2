// A schedule as plain data, and its spelling as a config string. docs/schedules.md lists the
// fields.
#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringRef.h"

#include <array>
#include <optional>
#include <string>

namespace kgen {

/// Why something cannot be done, in the user's terms; empty if it can.
using Refusal = std::string;

enum class Kind : uint8_t { Plain, Map, Rows, Columns, Fma, Mma, Wgmma, Mfma, Wmma };

/// In the order in which they print. `Tile` is the number after "mfma".
enum class Field : uint8_t {
  BM,
  BN,
  BK,
  GM,
  SK,
  V,
  U,
  TX,
  TY,
  SP,
  Warps,
  Stages,
  EU,
  Pack,
  CL,
  PP,
  ES,
  PDL,
  Tile
};

llvm::StringRef nameOf(Kind kind);
llvm::StringRef nameOf(Field field);
constexpr bool isGemm(Kind kind) { return kind >= Kind::Fma; }
bool hasField(Kind kind, Field field);

/// Any part may be missing: a user's config and a clause are schedules too.
class Schedule {
public:
  bool operator==(const Schedule &) const = default;

  /// Adds one word of a config string or a clause.
  Refusal add(llvm::StringRef name, std::optional<int64_t> value);
  /// Adds all the words of one part of a config string.
  Refusal parse(llvm::StringRef text);
  std::string str() const;

  std::optional<int64_t> lookup(Field field) const { return values[static_cast<size_t>(field)]; }
  /// A field of a complete schedule; 1 if its kind has no such field.
  int64_t operator[](Field field) const { return lookup(field).value_or(1); }
  void set(Field field, std::optional<int64_t> value) {
    values[static_cast<size_t>(field)] = value;
  }
  llvm::SmallVector<Field> fields() const;
  /// Takes from `other` what this one lacks.
  void inherit(const Schedule &other);

  /// The given value alone if there is one, else `defaults`.
  llvm::SmallVector<int64_t> choices(Field field, llvm::ArrayRef<int64_t> defaults) const;

  std::optional<Kind> kind;

private:
  std::array<std::optional<int64_t>, static_cast<size_t>(Field::Tile) + 1> values;
};

} // namespace kgen
