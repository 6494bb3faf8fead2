// Addresses in a `tile.buffer`.
//
// A position comes in two parts: `own`, which depends on the thread, and `fixed`, a constant. They
// set different digits of the layout, so a thread needs only a few base addresses, and reaches its
// other elements with immediate offsets.
#pragma once

#include "kgen/Lowering/Kernel.h"

namespace kgen {

using Place = TileLayout::Position<Index>;
using Shift = TileLayout::Position<int64_t>;

class SharedTile {
public:
  SharedTile(Builder &b, Value buffer);

  /// A pointer, and a number of elements from there.
  struct Address {
    operator Value() const {
      return offset.builder->advance(base, offset);
    } // NOLINT(google-explicit-constructor)
    Value base;
    Index offset;
  };

  /// The stage is that of `step`.
  Address at(Index step, Place own, Shift fixed) const;
  /// The same as 32-bit words, for a position at the start of one.
  Address wordAt(Index step, Place own, Shift fixed) const;
  /// For TMA and wgmma, which swizzle by themselves: in bytes from the start of shared memory.
  Index byteOf(Index step, Place own, Shift fixed) const;

  const TileLayout &layout;
  TileLayout::Dimension contiguous;
  Type element;
  int64_t bytes;

private:
  Address addressOf(Type unit, Index step, Place own, Shift fixed) const;

  Builder &b;
  int64_t start, pitch, stages;
};

/// A pointer to a byte of shared memory.
Value sharedAt(Index byte);

/// The coordinates of the box of `map` that starts at `origin`, along each `GemmDim`. Its innermost
/// side interleaves `members` accesses. Those of computed subscripts, which come last, are left
/// out.
SmallVector<Value> coordinatesOf(Kernel &kernel, Value map, const std::array<Index, 5> &origin,
                                 int64_t members = 1);

} // namespace kgen
