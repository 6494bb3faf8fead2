// Types and bit handling that every back end shares. KG_DEVICE comes from the back end.
struct kg_f16 {
  unsigned short bits;
};
struct kg_bf16 {
  unsigned short bits;
};
struct kg_f8e4m3 {
  unsigned char bits;
};
struct kg_f8e5m2 {
  unsigned char bits;
};
struct kg_f8e4m3fnuz {
  unsigned char bits;
};
struct kg_f8e5m2fnuz {
  unsigned char bits;
};
struct kg_i8 {
  unsigned char bits;
};
struct kg_u8 {
  unsigned char bits;
};
// Names the element type of matrix instructions that read f32 and keep ten bits of each mantissa.
struct kg_tf32;

// N elements, filling whole 32-bit words, so that narrow types stay packed in registers.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) kg_vec {
  unsigned word[sizeof(T) * N / 4];
};

template <class To, class From> KG_DEVICE To kg_bitcast(From value) {
  union {
    From from;
    To to;
  } both = {value};
  return both.to;
}

template <int I, class T, int N> KG_DEVICE T kg_extract(kg_vec<T, N> vector) {
  constexpr int Byte = I * sizeof(T);
  if constexpr (sizeof(T) == 4)
    return kg_bitcast<T>(vector.word[I]);
  else
    return {static_cast<decltype(T::bits)>(vector.word[Byte / 4] >> Byte % 4 * 8)};
}

// A lone element fills a register anyway. Each back end has its own for a vector.
template <class T> KG_DEVICE T kg_opaque(T value) { return value; }

// One word from the elements that fill it, lowest first.
template <class T> KG_DEVICE unsigned kg_word(T a) { return kg_bitcast<unsigned>(a); }
template <class T> KG_DEVICE unsigned kg_word(T a, T b) { return a.bits | unsigned{b.bits} << 16; }
template <class T> KG_DEVICE unsigned kg_word(T a, T b, T c, T d) {
  return a.bits | unsigned{b.bits} << 8 | unsigned{c.bits} << 16 | unsigned{d.bits} << 24;
}

// Rounds to nearest even, for chips with no such instruction.
KG_DEVICE unsigned kg_bf16_bits(float value) {
  const unsigned bits = kg_bitcast<unsigned>(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

KG_DEVICE int kg_widen(kg_i8 value) { return static_cast<signed char>(value.bits); }
KG_DEVICE int kg_widen(kg_u8 value) { return value.bits; }
KG_DEVICE float kg_widen(kg_bf16 value) { return kg_bitcast<float>(unsigned{value.bits} << 16); }
