#include "kgen/Support/AllDTypes.h"

namespace kgen {
namespace {

struct Facts {
  std::string_view name;
  int bytes;
};

constexpr std::array<Facts, AllDTypes.size()> Table = {{{"f32", 4},
                                                        {"f16", 2},
                                                        {"bf16", 2},
                                                        {"f8e4m3", 1},
                                                        {"f8e5m2", 1},
                                                        {"f8e4m3fnuz", 1},
                                                        {"f8e5m2fnuz", 1},
                                                        {"i8", 1},
                                                        {"i32", 4},
                                                        {"i64", 8},
                                                        {"u8", 1},
                                                        {"bool", 1}}};

} // namespace

std::string_view nameOf(DType type) { return Table[static_cast<size_t>(type)].name; }
int bytesOf(DType type) { return Table[static_cast<size_t>(type)].bytes; }

bool isInteger(DType type) {
  return nameOf(type).starts_with('i') || type == DType::U8 || type == DType::Bool;
}

std::optional<DType> parseDType(std::string_view name) {
  for (DType type : AllDTypes)
    if (nameOf(type) == name)
      return type;
  return std::nullopt;
}

} // namespace kgen
