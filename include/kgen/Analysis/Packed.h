// GEMM operands that are decoded from packed integers, as quantized weights are.
//
// In `T((((w[n, g, c] >> 4 * j) & 15) - 8) * s[n, g])`, `w` holds the *words*, `j` runs within a
// word, and the four bits that it picks are a *field*.
#pragma once

#include "kgen/Analysis/Access.h"

namespace kgen {

struct Packed {
  /// Empty unless `operand` is a 16-bit float, made from bytes or from parts of integers, or
  /// an entry of a codebook that such a part picks.
  static std::optional<Packed> of(Value operand);

  Value operand;
  kg::LoadOp words;
  /// The operand's axes that the words lack. They have a power of two of points.
  Axes within;
};

/// A way to compute an operand two elements at a time, in 16-bit floats:
///
///   (code(field) - zero) * scale + addend
///
/// It is found by trying every value of the field, so it does not depend on the spelling.
struct Decoding {
  static std::optional<Decoding> of(const Packed &packed);

  /// The lookup table has a row for each two fields, which repeats their codes in all the banks.
  static constexpr int64_t TableRows = 256, TableRowBytes = 128;

  /// For each point of `within`, the field's lowest bit. No field crosses a byte.
  SmallVector<int64_t> shifts;
  int64_t bits = 0;
  /// The code is the integer `(field ^ flip) + bias`, or else this function of up to 4 bits, whose
  /// values for each two fields are looked up in shared memory.
  Value lookedUp;
  int64_t flip = 0, bias = 0;
  /// Each may be null. `zero` is an integer, and so is `exponent`, which stands for a `scale` of
  /// two to its power.
  Value zero, scale, addend, exponent;
  /// The code, the scale or the addend needs more bits than the operand has, so they meet in f32.
  bool isWide = false;
};

} // namespace kgen
