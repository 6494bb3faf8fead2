// The mbarriers of a `tile.ring`. Step s is in stage s % stages, during phase s / stages.
#pragma once

#include "kgen/Lowering/Kernel.h"

namespace kgen {

class Ring {
public:
  Ring(Kernel &kernel, tile::RingOp op);

  /// For one thread, before any other uses the ring.
  void initialize();
  Value full(Index step) { return b.advance(barriers, step % stages); }
  /// Whether this thread of the producer starts the TMA loads.
  Value leads() { return gathers ? b.equal(thread, b.index(128 * groups)) : b.boolean(true); }
  void awaitFull(Index step);
  void awaitEmpty(Index step);
  /// Each warp tells every block of its cluster.
  void release(Index step);
  /// `taken` is how many turns the warpgroup has had. The first group goes first.
  void awaitTurn(Index group, Index taken);
  void passTurn(Index group);

  int64_t stages, groups, cluster;
  bool pingPong, perTile, hasTurns;
  /// The producer is a whole warpgroup, which also loads with cp.async.
  bool gathers;

private:
  Value empty(Index step) { return b.advance(barriers, step % stages + stages); }
  Value turn(Index group) { return b.advance(barriers, group + 2 * stages); }

  Builder &b;
  Index thread, lane;
  Value barriers;
};

} // namespace kgen
