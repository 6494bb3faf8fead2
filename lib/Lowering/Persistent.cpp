// A persistent kernel with warp specialization. Blocks take tiles in turn, through all the nests.
// One thread runs the producers' programs, or a warpgroup if they gather rows. The other
// warpgroups run the consumers'. The blocks of a cluster take neighbouring rows.
#include "CodeTable.h"
#include "TileProgram.h"

#include <deque>

using namespace mlir;

namespace kgen {
namespace {

class Persistent {
public:
  Persistent(Kernel &kernel, const Problems &problems)
      : kernel(kernel), b(kernel.b), problems(problems), ring(addRings()),
        // The shuffle tells the compiler that the whole warp agrees.
        warp(b.bounded(b.emit<simt::ShuffleOp>(Value(kernel.thread / kernel.lanes), b.index(0)),
                       kernel.threads / kernel.lanes)),
        block(b.index(b.pure<simt::BlockIdOp>())) {}

  void run() {
    fillCodeTable(false);
    setUp();
    kernel.waitForPredecessor();
    if (fillCodeTable(true))
      b.emit<simt::BarrierOp>();
    // The producer's warpgroup gives most of its registers up.
    bool trades = ring.groups > 1;
    Chore chore = isChain() ? Chore::FindsKeys : ring.gathers ? Chore::Gathers : Chore::None;
    b.when(
        warp < 4 * ring.groups,
        [&] {
          if (trades)
            b.emit<simt::RegistersAcquireOp>(consumerRegisters(ring.groups, chore));
          consume();
        },
        [&] {
          if (trades)
            b.emit<simt::RegistersReleaseOp>(producerRegisters(ring.groups, chore));
          if (ring.gathers)
            return produce();
          // A chain's producer needs its warp to find a tile's keys.
          b.when(isChain() ? b.equal(warp, b.index(4 * ring.groups))
                           : b.equal(kernel.thread, b.index(4 * ring.groups * kernel.lanes)),
                 [&] { produce(); });
        });
  }

private:
  /// Returns the first.
  Ring &addRings() {
    for (auto op : problems[0]->nest->getBlock()->getOps<tile::RingOp>())
      rings[op] = &storage.emplace_back(kernel, op);
    return storage.front();
  }

  bool isChain() const { return problems[0]->structure.family == Family::Chain; }

  /// Returns whether there is one of that kind.
  bool fillCodeTable(bool fromTensors) {
    tile::DecodeOp op;
    problems[0]->nest.walk([&](tile::DecodeOp each) { op = each; });
    std::optional<Packed> packed = op && op.getTable() ? Packed::of(op.getValue()) : std::nullopt;
    std::optional<Decoding> decoding = packed ? Decoding::of(*packed) : std::nullopt;
    if (!packed || !decoding)
      return false;
    CodeTable table(kernel, op, *packed, *decoding);
    if (table.readsTensors() != fromTensors)
      return false;
    table.fill();
    return true;
  }

  void setUp() {
    b.when(b.isZero(kernel.thread), [&] {
      for (Value argument : kernel.lowered.getArguments())
        if (isa<kg::TensorMapType>(argument.getType()))
          b.emit<simt::TmaPrefetchOp>(argument);
      for (Ring &each : storage)
        each.initialize();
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
      tile::ProgramOp program =
          *llvm::find_if(problem->nest.getOps<tile::ProgramOp>(),
                         [&](tile::ProgramOp op) { return op.getRole() == role; });
      if (isChain())
        return runChain(*problem, program);
      Index count = tileCount(kernel, *problem);
      before = b.loop(next, count, clusters, before, [&](Index number, ValueRange carried) {
        GemmTile tile = locateTile(kernel, *problem, number, block % ring.cluster);
        Progress progress{&rings, b.index(carried[0]), b.index(carried[1])};
        b.when(takesTurns ? b.equal(progress.tiles % 2, warp / 4) : b.boolean(true),
               [&] { lowerProgram(kernel, *problem, program, tile, warp, progress); });
        return Builder::Values{progress.steps + tile.steps, progress.tiles + 1};
      });
      // The next nest's tiles are dealt on from where this one's stopped.
      next = (next + clusters - count % clusters) % clusters;
    }
    return b.index(before[0]);
  }

  /// Where the work slopes, a block takes a long one and then its mirror image, a short one.
  Index runChain(Problem &problem, tile::ProgramOp program) {
    Layout layout = layoutOf(problem.nest);
    auto runOne = [&](Index number, ValueRange carried) {
      GemmTile tile = locateChainTile(kernel, problem, number);
      Progress progress{&rings, b.index(carried[0]), b.index(carried[1])};
      b.when(program.getRole() == tile::Role::Producer ? b.isZero(kernel.thread % kernel.lanes)
                                                       : b.boolean(true),
             [&] { lowerProgram(kernel, problem, program, tile, warp, progress); });
      return Builder::Values{progress.steps + tile.steps, progress.tiles + 1};
    };
    Index blocks = b.index(b.pure<simt::BlockCountOp>()), zero = b.index(0);
    Builder::Values none = {zero, zero};
    Work work = workOfTiles(problem);
    if (work == Work::Equal)
      return b.index(b.loop(block, tileCount(kernel, layout), blocks, none, runOne)[0]);
    Index rows = kernel.blocksAlong(layout[MDim]),
          places = work == Work::Sloped ? divideCeil(rows, 2) : rows;
    Index count = places * kernel.extent(layout[BatchDim].axes) * layout[KDim].blocks;
    return b.index(b.loop(block, count, blocks, none, [&](Index entry, ValueRange carried) {
      // Each round moves a block on by about 0.62 of the places, the golden section, so that it
      // gets an even sample of them whatever the size of the grid.
      Index first = takeDigit(entry, places), round = entry * places;
      Index skew = takeDigit(round, blocks);
      first = (first + skew + round % 256 * 159 % 256 * places / 256) % places;
      if (work != Work::Sloped)
        return runOne(entry * rows + first, carried);
      Index gap = rows - (first * 2 + 1);
      return b.loop(zero, minimum(gap + 1, b.index(2)), b.index(1), carried,
                    [&](Index half, ValueRange before) {
                      return runOne(entry * rows + first + half * gap, before);
                    });
    })[0]);
  }

  void produce() {
    Index steps = runAll(tile::Role::Producer);
    // The block must stay until its peers have sent their last signal here, and a thread until its
    // copies have.
    if (ring.cluster > 1 || ring.gathers)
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
  std::deque<Ring> storage;
  Rings rings;
  Ring &ring;
  Index warp, block;
};

} // namespace

void lowerPersistent(Kernel &kernel, const Problems &problems) {
  Persistent(kernel, problems).run();
}

} // namespace kgen
