// The element types of tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kgen {

/// A new type goes at the end.
enum class DType : uint8_t {
  F32,
  F16,
  BF16,
  F8E4M3,
  F8E5M2,
  F8E4M3Fnuz,
  F8E5M2Fnuz,
  I8,
  I32,
  I64,
  U8,
  Bool
};

/// The type's name in the language, such as "bf16".
std::string_view nameOf(DType type);
std::optional<DType> parseDType(std::string_view name);
int bytesOf(DType type);
/// True of Bool too.
bool isInteger(DType type);

} // namespace kgen
