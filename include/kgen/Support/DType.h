// The element types of tensors.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace kgen {

enum class DType : uint8_t { F32, F16, BF16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, I8, I32, I64 };

constexpr std::array AllDTypes = {
    DType::F32,        DType::F16,        DType::BF16, DType::F8E4M3, DType::F8E5M2,
    DType::F8E4M3Fnuz, DType::F8E5M2Fnuz, DType::I8,   DType::I32,    DType::I64};

/// The type's name in the language, such as "bf16".
std::string_view nameOf(DType type);
std::optional<DType> parseDType(std::string_view name);
int bytesOf(DType type);
constexpr bool isInteger(DType type) { return type >= DType::I8; }

} // namespace kgen
