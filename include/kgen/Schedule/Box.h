// Which loads and stores of a GEMM can use TMA, and in what boxes. A box is the tile that one TMA
// instruction copies.
#pragma once

#include "kgen/Schedule/Gemm.h"

namespace kgen {

struct Box {
  /// One axis of the tensor map: a run of one of the GEMM's dimensions, or with none an axis of the
  /// tensor whose subscript is computed, and is the same for the whole tile.
  struct Side {
    std::optional<GemmDim> dim;
    Run run;
    int64_t length;
    /// Where `step` is not 0, the side is a window's; see `kg::SideAttr`.
    int64_t place = 0, lower = 0, step = 0;
  };

  /// A box with no sides stands for gathered rows, which cp.async brings into the same layout.
  bool isGathered() const { return sides.empty(); }
  /// Whether this call's sizes and strides are within TMA's limits.
  bool isAddressable() const;
  /// The tensor map for this call.
  kg::TensorMapOp describe(mlir::OpBuilder &builder) const;

  /// Several stores make one box if their constant subscripts interleave them; this is their order.
  SmallVector<Access, 2> accesses;
  /// Innermost first.
  SmallVector<Side> sides;
  int64_t rowBytes = 0;
  /// An operand that is contiguous along M or N, not K.
  bool transposed = false;
};

/// An operand's side along M, if it covers all the rows of the matrix; else null. TMA is slow to
/// fill rows past the end with zeros, so such a box is cut down to the rows that exist. The rest of
/// the tile only feeds accumulators that are never stored.
kg::SideAttr shrinkingSideOf(kg::TensorMapType map);

/// The box for one operand, along `rows`. `pieces` blocks each load a part of it, and multicast
/// that to the others.
std::optional<Box> operandBox(Value operand, const Layout &layout, GemmDim rows, int64_t rowBytes,
                              int64_t pieces);

/// The box for a tile that is contiguous along `columns`, of which it takes `rowBytes`.
std::optional<Box> boxOf(Value operand, const Layout &layout, GemmDim rows, GemmDim columns,
                         int64_t rowBytes, int64_t pieces = 1);

/// The im2col box for a load whose computed subscripts each add taps along `columns` to a step
/// along `rows`, as a convolution's do. Its rows may run on over the ends of lines and images.
std::optional<Box> windowBox(const Access &load, const Layout &layout, GemmDim rows,
                             GemmDim columns, int64_t rowBytes, int64_t height);

/// Boxes of 16 rows for those stores that can have one.
SmallVector<Box> storeBoxes(ArrayRef<Operation *> stores, const Layout &layout);

} // namespace kgen
