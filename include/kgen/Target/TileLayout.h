// Where the elements of a tile are: in which thread's register, or at which shared-memory address.
//
// A tile has two dimensions, rows and columns. A layout writes each *source* (the number of a
// register, lane, warp, thread or address) in mixed-radix digits, lowest first, and says how far
// each digit moves along a dimension. A position is the sum of all those moves. The 16 x 8 result
// of mma.sync is
//
//   register [2 columns by 1, 2 rows by 8]      row    = lane / 4      + 8 * (register / 2)
//   lane     [4 columns by 2, 8 rows by 1]      column = register % 2  + 2 * (lane % 4)
//
// and a larger tile just has further digits: `register [..., 4 rows by 16], warp [2 rows by 64]`
// makes each warp's 64 rows out of four instructions. A digit that moves along no dimension gives
// several threads the same element. Radices need not be powers of two, so wgmma's 192 columns fit.
//
// In shared memory the only source is the address, in elements, and the map is one to one:
// `address [64 columns by 1, 128 rows by 1]` is a row-major tile. Eight lanes that read one column
// of that would all hit the same banks, so a *swizzle* shuffles each row's 16-byte chunks:
//
//   chunk = address / unit     becomes     chunk XOR (address / period % count)
//
// With unit 8, period 64 and count 8, chunk c of row r moves to chunk c ^ r % 8. This is TMA's and
// wgmma's 128-byte swizzle for f16, and what ldmatrix wants too.
//
// Since different digits never carry into each other, the address of a sum of positions is the XOR
// of their addresses. A thread therefore works out the address of its first element once, and
// reaches the others with constants.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace kgen {

struct TileLayout {
  enum Source : uint8_t { Register, Lane, Warp, Thread, Address };
  enum Dimension : uint8_t { Rows, Columns, Neither };
  template <class Number> using Position = std::array<Number, 2>;

  struct Digit {
    bool operator==(const Digit &) const = default;
    Source source;
    Dimension dimension;
    int64_t radix, stride;
  };
  struct Swizzle {
    bool operator==(const Swizzle &) const = default;
    int64_t unit = 1, period = 1, count = 1;
  };

  bool operator==(const TileLayout &) const = default;

  /// Appends a digit above those that `source` has already.
  TileLayout &add(Source source, Dimension dimension, int64_t radix, int64_t stride = 1);
  TileLayout transposed() const;
  /// How many values of `source` the layout tells apart.
  int64_t sizeOf(Source source) const;
  /// Whether the digits reach each position of a tile of this shape exactly once.
  bool covers(int64_t rows, int64_t columns) const;
  /// The neighbours along `dimension` that one thread holds.
  int64_t runAlong(Dimension dimension) const;

  /// What one source adds to the position. `Number` is an integer, or an index of a kernel.
  template <class Number> Position<Number> positionOf(Source source, Number value) const {
    Position<Number> position = {value * 0, value * 0};
    int64_t divisor = 1;
    for (const Digit &digit : digits) {
      if (digit.source != source)
        continue;
      if (digit.dimension != Neither)
        position[digit.dimension] =
            position[digit.dimension] + value / divisor % digit.radix * digit.stride;
      divisor *= digit.radix;
    }
    return position;
  }

  /// Before the swizzle.
  template <class Number> Number addressOf(Position<Number> position) const {
    Number address = position[Rows] * 0;
    int64_t scale = 1;
    for (const Digit &digit : digits) {
      address = address + position[digit.dimension] / digit.stride % digit.radix * scale;
      scale *= digit.radix;
    }
    return address;
  }

  template <class Number> Number swizzled(Number address) const {
    return swizzle.count == 1 ? address
                              : address ^ address / swizzle.period % swizzle.count * swizzle.unit;
  }

  std::vector<Digit> digits;
  Swizzle swizzle;
};

template <class Number>
TileLayout::Position<Number> operator+(TileLayout::Position<Number> a,
                                       TileLayout::Position<Number> b) {
  return {a[0] + b[0], a[1] + b[1]};
}

} // namespace kgen
