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

/// The boxes for all of a GEMM's operands, or their words; empty if one has none. `pieces` is as
/// for `operandBox`.
///
/// Where the terms are a range, a last side has K's stride again, and gives a step's first term. A
/// short step then starts at a negative position along K itself, where TMA reads zeros.
SmallVector<Box> operandBoxes(const Gemm &gemm, const Layout &layout, int64_t rowBytes,
                              int64_t pieces);

} // namespace kgen
