// The ops that feed and issue matrix instructions.
#pragma once

#include "Promoter.h"

namespace kgen {

/// The thread's elements, in the order of its registers.
SmallVector<Value> readFragments(Kernel &kernel, tile::ReadOp op, Index warp, Index step);

/// mma.sync, mfma or FMAs, on fragments.
void multiplyFragments(Builder &b, tile::MmaOp op, ArrayRef<Value> left, ArrayRef<Value> right,
                       Value accumulators, Promoter &promoter);

/// wgmma, on the buffers' stage for `step`. `keeps` is false if it overwrites the accumulators.
/// `left` has the thread's elements of A, if that is not a buffer.
void multiplyBuffers(Builder &b, tile::MmaOp op, Index warp, std::array<Index, 2> steps,
                     Value keeps, Value accumulators, ArrayRef<Value> left);

} // namespace kgen
