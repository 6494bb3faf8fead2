// Conversions that every back end builds from its own few.
// Exponent bias, mantissa bits, and the largest finite code of each fp8 type.
template <class T> struct kg_fp8;
template <> struct kg_fp8<kg_f8e4m3> {
  enum { Bias = 7, Bits = 3, Top = 0x7E, Fnuz = 0 };
};
template <> struct kg_fp8<kg_f8e5m2> {
  enum { Bias = 15, Bits = 2, Top = 0x7B, Fnuz = 0 };
};
template <> struct kg_fp8<kg_f8e4m3fnuz> {
  enum { Bias = 8, Bits = 3, Top = 0x7F, Fnuz = 1 };
};
template <> struct kg_fp8<kg_f8e5m2fnuz> {
  enum { Bias = 16, Bits = 2, Top = 0x7F, Fnuz = 1 };
};
KG_DEVICE float kg_power_of_two(int exponent) { return kg_bitcast<float>((127 + exponent) << 23); }

template <class T> KG_DEVICE float kg_widen(T value) {
  using F = kg_fp8<T>;
  const unsigned sign = (value.bits & 0x80u) << 24, code = value.bits & 0x7Fu;
  if (F::Fnuz ? value.bits == 0x80 : code > F::Top)
    return kg_bitcast<float>(sign | (F::Bits == 2 && code == 0x7C ? 0x7F800000u : 0x7FC00000u));
  return kg_bitcast<float>(sign | code << (23 - F::Bits)) * kg_power_of_two(127 - F::Bias);
}

template <class T> KG_DEVICE T kg_narrow(float value) {
  if constexpr (sizeof(T) == 2) {
    return {static_cast<unsigned short>(kg_narrow_pair<T>(value, 0))};
  } else {
    using F = kg_fp8<T>;
    constexpr int Dropped = 23 - F::Bits;
    const unsigned sign = kg_bitcast<unsigned>(value) >> 24 & 0x80;
    const unsigned size = kg_bitcast<unsigned>(value) & 0x7FFFFFFF;
    if (size > 0x7F800000)
      return {F::Fnuz ? 0x80 : 0x7F};
    unsigned code = ((size + (1 << (Dropped - 1)) - 1 + (size >> Dropped & 1)) >> Dropped) -
                    ((127 - F::Bias) << F::Bits);
    if (kg_abs(value) < kg_power_of_two(1 - F::Bias))
      code = kg_to_i32(kg_abs(value) * kg_power_of_two(F::Bias - 1 + F::Bits));
    code = code < F::Top ? code : unsigned{F::Top};
    return {static_cast<unsigned char>(F::Fnuz && code == 0 ? 0 : sign | code)};
  }
}

// The value is in range already.
template <class T> KG_DEVICE T kg_narrow(int value) { return {static_cast<unsigned char>(value)}; }
