// The tile of a packed operand's words, which TMA loads as it is. The warpgroups decode it into
// wgmma's first operand, the only one that can be in registers.
#pragma once

#include "kgen/Analysis/Packed.h"
#include "kgen/Schedule/Box.h"

namespace kgen {

struct PackedTile {
  /// Empty unless `gemm.a` is packed along M or K, with whole words in each tile of `layout`.
  static std::optional<PackedTile> of(const Gemm &gemm, const Layout &layout);

  /// Empty if TMA cannot load the words.
  std::optional<Box> box() const;
  /// The position of an element's word along `dim`, and the element's place within that word.
  template <class Number> std::pair<Number, Number> split(Number position) const {
    return {position / (count * inner) * inner + position % inner, position / inner % count};
  }

  Packed packed;
  /// The GEMM's layout, in words.
  Layout layout;
  /// A word holds `count` elements that are `inner` apart along `dim`.
  GemmDim dim = KDim;
  int64_t count = 1, inner = 1;
};

/// The box for a GEMM's first operand, or for its words.
std::optional<Box> firstBox(const Gemm &gemm, const Layout &layout, int64_t rowBytes);

} // namespace kgen
