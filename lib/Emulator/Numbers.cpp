// Number formats and mathematical functions, as a GPU has them.
#include "Numbers.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

namespace kgen::emulator {
namespace {

constexpr float NaN = std::numeric_limits<float>::quiet_NaN();
constexpr float Infinity = std::numeric_limits<float>::infinity();

float widenByte(kg_element type, int code) noexcept {
  if (type == kg_element::I8)
    return static_cast<int8_t>(code);
  if (type == kg_element::E5m2)
    return widenHalf(code << 8);
  bool fnuz = type != kg_element::E4m3;
  if (fnuz ? code == 0x80 : (code & 0x7F) == 0x7F)
    return NaN;
  int bits = type == kg_element::E5m2Fnuz ? 2 : 3;
  int bias = (1 << (6 - bits)) - (fnuz ? 0 : 1);
  int exponent = (code & 0x7F) >> bits, mantissa = code & ((1 << bits) - 1);
  float size = exponent == 0
                   ? std::ldexp(static_cast<float>(mantissa), 1 - bias - bits)
                   : std::ldexp(static_cast<float>(mantissa | 1 << bits), exponent - bias - bits);
  return (code & 0x80) != 0 ? -size : size;
}

constexpr int FirstByteType = static_cast<int>(kg_element::E4m3);
// Made at load: a fork could leave the guard of a local static held.
const auto ByteTables = []() noexcept {
  std::array<std::array<float, 256>, 5> tables{};
  for (int table = 0; table < 5; ++table)
    for (int code = 0; code < 256; ++code)
      tables[table][code] = widenByte(static_cast<kg_element>(FirstByteType + table), code);
  return tables;
}();

const std::array<float, 256> &byteTable(kg_element type) {
  return ByteTables[static_cast<int>(type) - FirstByteType];
}

uint32_t dropBits(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

uint32_t narrow(kg_element type, float value) {
  auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value))
    return 0x7FFF;
  if (type == kg_element::Bf16)
    return dropBits(bits, 16);
  uint32_t sign = bits >> 16 & 0x8000;
  float size = std::fabs(value);
  if (size >= 65520)
    return sign | 0x7C00;
  if (size < 0x1p-14F)
    return sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24F));
  return sign | (dropBits(bits & 0x7FFFFFFF, 13) - (112 << 10));
}

float flush(float x) {
  return std::fabs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x;
}

template <class Bits, class Widen>
void decodeWith(const void *from, int count, float *to, int stride, Widen widen) {
  for (ptrdiff_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, static_cast<const char *>(from) + i * sizeof(Bits), sizeof(Bits));
    to[i * stride] = widen(bits);
  }
}

} // namespace

const char *nameOf(kg_element type) {
  constexpr std::array Names = {"f32",    "tf32",       "f16",        "bf16", "f8e4m3",
                                "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz", "i8"};
  return Names[static_cast<int>(type)];
}

int bytesOf(kg_element type) {
  if (type <= kg_element::Tf32)
    return 4;
  return type <= kg_element::Bf16 ? 2 : 1;
}

void decode(kg_element type, const void *from, int count, float *to, int stride) {
  switch (type) {
  case kg_element::F32:
    return decodeWith<float>(from, count, to, stride, [](float value) { return value; });
  case kg_element::Tf32:
    return decodeWith<uint32_t>(from, count, to, stride, [](uint32_t bits) {
      return std::bit_cast<float>(bits & ~0x1FFFU);
    });
  case kg_element::F16:
    return decodeWith<uint16_t>(from, count, to, stride, widenHalf);
  case kg_element::Bf16:
    return decodeWith<uint16_t>(from, count, to, stride,
                                [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
  default:
    const auto &table = byteTable(type);
    return decodeWith<uint8_t>(from, count, to, stride, [&](uint8_t code) { return table[code]; });
  }
}

float widenHalf(unsigned short bits) {
  uint32_t sign = (bits & 0x8000U) << 16, size = bits & 0x7FFFU;
  float wide = std::bit_cast<float>((size + (112 << 10)) << 13);
  if (size < 0x400)
    wide = static_cast<float>(size) * 0x1p-24F;
  else if (size >= 0x7C00)
    wide = size == 0x7C00 ? Infinity : NaN;
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(wide));
}

unsigned narrowPair(kg_element type, float low, float high) {
  return narrow(type, low) | narrow(type, high) << 16;
}

long long toInteger(float value, int bits) {
  long long top = std::numeric_limits<long long>::max() >> (64 - bits);
  float limit = bits == 32 ? 0x1p31F : 0x1p63F;
  if (std::isnan(value))
    return 0;
  if (value >= limit)
    return top;
  return value <= -limit ? -top - 1 : std::llrint(value);
}

float apply(kg_function function, float x) {
  switch (function) {
  case kg_function::Sqrt:
    return std::sqrt(x);
  case kg_function::Rsqrt:
    return static_cast<float>(1 / std::sqrt(double{x}));
  case kg_function::Exp:
    return std::exp(x);
  case kg_function::Log:
    return std::log(x);
  case kg_function::Sin:
    return std::sin(x);
  case kg_function::Cos:
    return std::cos(x);
  case kg_function::Tanh:
    return std::tanh(x);
  case kg_function::Erf:
    return std::erf(x);
  case kg_function::Exp2:
    return std::exp2(x);
  case kg_function::Log1p:
    return std::log1p(x);
  case kg_function::Floor:
    return std::floor(x);
  case kg_function::Round:
    return std::nearbyint(x);
  case kg_function::FastExp2:
    return flush(std::exp2(x));
  case kg_function::Recip:
    return flush(1 / flush(x));
  }
  return NaN;
}

float power(float x, float y) { return std::pow(x, y); }

} // namespace kgen::emulator
