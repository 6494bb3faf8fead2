// Loads operands with all of a block's threads: by cp.async where that works, else through
// registers.
#pragma once

#include "kgen/Dialect/Tile.h"
#include "kgen/Schedule/Gemm.h"

namespace kgen {

/// Deals the digits of `order`, from the lowest: `run` elements to a thread's registers, then to
/// `threads` threads, and the rest to registers again.
TileLayout deal(const TileLayout &order, int64_t run, int64_t threads);

class Loaders {
public:
  /// The ops that it makes go where `b` is at the time.
  Loaders(mlir::ImplicitLocOpBuilder &b, ArrayRef<tile::StageOp> stages, const Schedule &schedule,
          bool mayCopy = true);

  /// Whether any operand comes by cp.async.
  bool copies() const { return !copied.empty(); }
  /// Starts a piece of those operands, and commits after the last.
  void copy(Value step, int64_t ahead, int64_t piece, int64_t pieces);
  void awaitCopies(int64_t pending);
  /// The tiles of the other operands, for `put`.
  SmallVector<Value> fetch(Value step, int64_t ahead, bool isWhole);
  void put(ValueRange tiles, Value step, int64_t ahead);

private:
  struct Loader {
    tile::StageOp op;
    tile::RegistersType spread;
  };

  void add(tile::StageOp op, const Schedule &schedule, bool mayCopy);

  mlir::ImplicitLocOpBuilder &b;
  SmallVector<Loader> copied, fetched;
};

} // namespace kgen
