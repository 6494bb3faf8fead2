// A persistent kernel with warp specialization. Blocks take tiles in turn, through all the nests.
// One thread runs the producers' programs, and the warpgroups run the consumers'. The blocks of a
// cluster take neighbouring rows.
#include "TileProgram.h"

using namespace mlir;

namespace kgen {
namespace {

class Persistent {
public:
  Persistent(Kernel &kernel, const Problems &problems, tile::RingOp op)
      : kernel(kernel), b(kernel.b), problems(problems), ring(kernel, op),
        // The shuffle tells the compiler that the whole warp agrees.
        warp(b.bounded(b.emit<simt::ShuffleOp>(Value(kernel.thread / kernel.lanes), b.index(0)),
                       kernel.threads / kernel.lanes)),
        block(b.index(b.pure<simt::BlockIdOp>())) {}

  void run() {
    setUp();
    kernel.waitForPredecessor();
    // 384 threads start with 168 registers each, which the producer's warpgroup mostly gives up.
    bool trades = ring.groups > 1;
    b.when(
        warp < 4 * ring.groups,
        [&] {
          if (trades)
            b.emit<simt::RegistersAcquireOp>(240);
          consume();
        },
        [&] {
          if (trades)
            b.emit<simt::RegistersReleaseOp>(24);
          b.when(b.equal(kernel.thread, b.index(4 * ring.groups * kernel.lanes)),
                 [&] { produce(); });
        });
  }

private:
  void setUp() {
    b.when(b.isZero(kernel.thread), [&] {
      for (Value argument : kernel.lowered.getArguments())
        if (isa<kg::TensorMapType>(argument.getType()))
          b.emit<simt::TmaPrefetchOp>(argument);
      ring.initialize();
    });
    if (ring.cluster == 1) {
      b.emit<simt::BarrierOp>();
      return;
    }
    b.emit<simt::ClusterArriveOp>();
    b.emit<simt::ClusterWaitOp>();
  }

  /// Runs the programs with a role on the block's tiles. Returns the steps in all.
  Index runAll(tile::Role role) {
    Index clusters = b.index(b.pure<simt::BlockCountOp>()) / ring.cluster,
          next = block / ring.cluster;
    bool takesTurns = ring.pingPong && role == tile::Role::Consumer;
    Builder::Values before = {b.index(0), b.index(0)};
    for (const auto &problem : problems) {
      Layout layout = layoutOf(problem->nest);
      tile::ProgramOp program =
          *llvm::find_if(problem->nest.getOps<tile::ProgramOp>(),
                         [&](tile::ProgramOp op) { return op.getRole() == role; });
      Index count = tileCount(kernel, layout);
      before = b.loop(next, count, clusters, before, [&](Index number, ValueRange carried) {
        GemmTile tile = locateTile(kernel, layout, number, block % ring.cluster);
        Progress progress{&ring, b.index(carried[0]), b.index(carried[1])};
        b.when(takesTurns ? b.equal(progress.tiles % 2, warp / 4) : b.boolean(true),
               [&] { lowerProgram(kernel, *problem, program, tile, warp, progress); });
        return Builder::Values{progress.steps + tile.steps, progress.tiles + 1};
      });
      // The next nest's tiles are dealt on from where this one's stopped.
      next = (next + clusters - count % clusters) % clusters;
    }
    return b.index(before[0]);
  }

  void produce() {
    Index steps = runAll(tile::Role::Producer);
    // The block must stay until its peers have sent their last signal here.
    if (ring.cluster > 1)
      b.loop(steps, steps + ring.stages, b.index(1), [&](Index step) { ring.awaitEmpty(step); });
  }

  void consume() {
    runAll(tile::Role::Consumer);
    if (llvm::any_of(problems,
                     [](const auto &problem) { return !tile::storeMapsOf(problem->nest).empty(); }))
      b.when(b.isZero(kernel.thread % kernel.lanes), [&] { b.emit<simt::TmaWaitOp>(0); });
  }

  Kernel &kernel;
  Builder &b;
  const Problems &problems;
  Ring ring;
  Index warp, block;
};

} // namespace

void lowerPersistent(Kernel &kernel, const Problems &problems, tile::RingOp ring) {
  Persistent(kernel, problems, ring).run();
}

} // namespace kgen
