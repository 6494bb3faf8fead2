// The ops that feed and issue matrix instructions.
#pragma once

#include "SharedTile.h"

namespace kgen {

/// The thread's elements, in the order of its registers.
SmallVector<Value> readFragments(Kernel &kernel, tile::ReadOp op, Index warp, Index step);

/// Adds a partial sum to the accumulator in a register, whose value is `total`. The partial sum
/// starts `term` terms into the op's tiles.
using Promotion = llvm::function_ref<Value(Value partial, Value total, int64_t reg, int64_t term)>;

/// mma.sync, mfma or FMAs, on fragments.
void multiplyFragments(Builder &b, tile::MmaOp op, ArrayRef<Value> left, ArrayRef<Value> right,
                       Value accumulators, Promotion add);

/// wgmma, on the buffers' stage for `step`. `keeps` is false if it overwrites the accumulators.
/// `left` has the thread's elements of A, if that is not a buffer.
void multiplyBuffers(Builder &b, tile::MmaOp op, Index warp, std::array<Index, 2> steps,
                     Value keeps, Value accumulators, ArrayRef<Value> left);
/// Adds the sums in `partial` to those of `total` from `position` on.
void promote(Builder &b, mlir::Value partial, mlir::Value total, int64_t position, int64_t term,
             Promotion add);

} // namespace kgen
