// The bytes of a kernel argument.
#pragma once

#include "kgen/Runtime/Device.h"

#include <cstring>

namespace kgen {

/// A pointer or a number as the kernel receives it, in the first bytes of a word. `argument` is
/// not a tensor map.
inline uint64_t wordOf(const KernelArgument &argument, const Frame &frame) {
  auto word = [](auto value) {
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof(value));
    return bits;
  };
  auto number = [&](auto value, DType type) {
    if (type == DType::F32)
      return word(static_cast<float>(value));
    return type == DType::I64 ? word(static_cast<int64_t>(value))
                              : word(static_cast<int32_t>(value));
  };
  if (const auto *address = std::get_if<Address>(&argument))
    return reinterpret_cast<uintptr_t>(frame.resolve(*address));
  if (const auto *size = std::get_if<SizeArgument>(&argument))
    return number(size->value, size->type);
  const auto &scalar = std::get<ScalarArgument>(argument);
  return std::visit([&](auto value) { return number(value, scalar.type); },
                    frame.scalars[scalar.slot]);
}

} // namespace kgen
