// Lowers `kg.pool`: reduces a block of accumulators, whose elements lie in a few registers of
// several lanes.
#pragma once

#include "SharedTile.h"

namespace kgen {

class Pool {
public:
  Pool(Builder &b, kg::PoolOp op, const TileLayout &layout, Index lane);

  /// Whether the block's first element is in this register of some lane.
  bool startsIn(int64_t reg) const;
  /// Whether this lane is the one.
  Value isFirstLane() const { return b.equal(lane, first); }
  /// The registers that hold the block that starts in `reg`.
  SmallVector<int64_t> registersFrom(int64_t reg) const;
  /// Gives all the block's lanes its result. The whole warp must call it.
  Value reduce(ArrayRef<Value> elements) const;

private:
  Value acrossLanes(Value own, llvm::function_ref<Value(Value, Value)> join) const;
  Value momentOf(ArrayRef<Value> elements) const;

  Builder &b;
  kg::Reduction kind;
  const TileLayout &layout;
  Shift size;
  Index lane, first;
  /// The bits of a lane's number that move within a block.
  SmallVector<int64_t> masks;
};

} // namespace kgen
