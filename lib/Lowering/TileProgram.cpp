#include "TileProgram.h"

#include "Epilogue.h"
#include "Multiply.h"
#include "Transfers.h"

using namespace mlir;

namespace kgen {
namespace {

class ProgramLowering {
public:
  ProgramLowering(Kernel &kernel, Problem &problem, const GemmTile &tile, Index warp,
                  Progress before)
      : kernel(kernel), b(kernel.b), problem(problem), tile(tile), warp(warp), before(before),
        transfers(kernel, problem, tile) {}

  void run(tile::ProgramOp program) {
    // New for each tile, so that the epilogue can reuse the registers of the sums it has stored.
    int64_t live = 0;
    for (auto op : program.getOps<tile::AccumulatorOp>()) {
      int64_t count = tile::layoutOf(op).sizeOf(TileLayout::Register);
      accumulators[op] = b.emit<simt::RegistersOp>(
          b.getType<simt::RegistersType>(count, op.getType().getElementType()));
      live += count;
    }
    for (auto op : program.getOps<tile::StoreOp>()) {
      epilogue = std::make_unique<Epilogue>(kernel, problem, tile, op,
                                            accumulators[op.getAccumulator()], warp);
      if (op.getPrefetch())
        epilogue->prefetch(live);
    }
    lower(*program.getBody());
  }

private:
  Index stepOf(Value step) { return step ? steps.at(step) : b.index(0); }
  template <class Op> Index stepAhead(Op op) {
    return stepOf(op.getStep()) + static_cast<int64_t>(op.getAhead());
  }
  /// The step as the ring numbers it.
  template <class Op> Index inRing(Op op) { return before.steps + stepOf(op.getStep()); }

  void lower(Block &block) {
    for (Operation &each : block)
      TypeSwitch<Operation *>(&each)
          .Case<tile::AccumulatorOp, tile::YieldOp>([](auto) {})
          .Case<tile::LoopOp, tile::MmaOp, tile::PromoteOp, tile::AcquireOp, tile::ReleaseOp>(
              [&](auto op) { lower(op); })
          .Case([&](tile::CopyOp op) { transfers.copy(op, stepAhead(op)); })
          .Case([&](tile::FetchOp op) { tiles[op] = transfers.fetch(op, stepAhead(op)); })
          .Case([&](tile::PutOp op) { transfers.put(op, stepAhead(op), tiles[op.getTile()]); })
          .Case([&](tile::TmaOp op) {
            Index stage = before.steps + stepAhead(op);
            transfers.startTma(op, stepAhead(op), stage, before.ring->full(stage));
          })
          .Case([&](tile::ReadOp op) {
            tiles[op] = readFragments(kernel, op, warp, before.steps + stepAhead(op));
          })
          .Case([&](tile::PinOp op) { b.emit<simt::PinOp>(accumulators[op.getAccumulator()]); })
          .Case([&](tile::StoreOp) { epilogue->run(); })
          .Case([&](tile::AwaitOp op) { before.ring->awaitFull(inRing(op)); })
          .Case([&](tile::AwaitTurnOp) { before.ring->awaitTurn(warp / 4, before.tiles); })
          .Case([&](tile::PassTurnOp) { before.ring->passTurn(warp / 4); })
          .Default([&](Operation *signal) { b.clone(*signal); });
  }

  /// Tiles cross a loop's back edge in whole words, so that narrow elements stay packed.
  Builder::Values wordsOf(ValueRange carried) {
    Builder::Values words;
    for (Value each : carried)
      for (ArrayRef<Value> rest = tiles[each]; !rest.empty();) {
        Type element = rest[0].getType();
        int64_t count = 32 / element.getIntOrFloatBitWidth();
        words.push_back(
            b.emit<simt::PackOp>(VectorType::get(count, element), rest.take_front(count)));
        rest = rest.drop_front(count);
      }
    return words;
  }

  void bind(ValueRange carried, ValueRange words) {
    for (Value each : carried) {
      SmallVector<Value> elements;
      for (; std::ssize(elements) < tile::layoutOf(each).sizeOf(TileLayout::Register);
           words = words.drop_front()) {
        auto type = cast<VectorType>(words[0].getType());
        for (int64_t i = 0; i < type.getNumElements(); ++i)
          elements.push_back(b.emit<simt::ExtractOp>(type.getElementType(), words[0], i));
      }
      tiles[each] = std::move(elements);
    }
  }

  void lower(tile::LoopOp op) {
    Index from = b.index(0), to = tile.steps;
    if (op.getSteps() != tile::Steps::All)
      (op.getSteps() == tile::Steps::Head ? to : from) =
          tile.steps - minimum(tile.steps, b.index(static_cast<int64_t>(op.getPeeled())));
    Block &body = *op.getBody();
    bind(op.getResults(),
         b.loop(from, to, b.index(1), wordsOf(op.getFirst()), [&](Index step, ValueRange words) {
           steps[body.getArgument(0)] = step;
           bind(body.getArguments().drop_front(), words);
           lower(body);
           return wordsOf(body.getTerminator()->getOperands());
         }));
  }

  void lower(tile::MmaOp op) {
    Value into = accumulators[op.getAccumulator()];
    if (isa<tile::RegistersType>(op.getA().getType()))
      return multiplyFragments(b, op, tiles.at(op.getA()), tiles.at(op.getB()), into);
    multiplyBuffers(b, op, warp, inRing(op),
                    op.getRestart() ? b.boolean(false) : b.index(0) < stepOf(op.getStep()), into);
  }

  void lower(tile::PromoteOp op) {
    promote(b, accumulators[op.getPartial()], accumulators[op.getTotal()], 0);
  }

  void lower(tile::AcquireOp op) {
    Index bytes = b.index(0);
    for (Operation *next = op->getNextNode(); isa_and_present<tile::TmaOp>(next);
         next = next->getNextNode())
      bytes = bytes + transfers.bytesOf(cast<tile::TmaOp>(next));
    before.ring->awaitEmpty(inRing(op));
    b.emit<simt::MbarrierExpectOp>(before.ring->full(inRing(op)), bytes);
  }

  void lower(tile::ReleaseOp op) {
    if (!op.getStep())
      return before.ring->release(before.steps + tile.steps - b.index(1));
    if (!op.getLate())
      return before.ring->release(inRing(op));
    b.when(b.index(0) < stepOf(op.getStep()),
           [&] { before.ring->release(inRing(op) - b.index(1)); });
  }

  Kernel &kernel;
  Builder &b;
  Problem &problem;
  const GemmTile &tile;
  Index warp;
  Progress before;
  Transfers transfers;
  std::unique_ptr<Epilogue> epilogue;
  DenseMap<Value, Index> steps;
  DenseMap<Value, Value> accumulators;
  /// The thread's elements of each other tile in registers.
  DenseMap<Value, SmallVector<Value>> tiles;
};

} // namespace

void lowerProgram(Kernel &kernel, Problem &problem, tile::ProgramOp program, const GemmTile &tile,
                  Index warp, Progress progress) {
  // Left to itself, ptxas spills a few registers to make room for one more block.
  kernel.lowered->setAttr(simt::MinBlocksKey, kernel.b.getI64IntegerAttr(1));
  ProgramLowering(kernel, problem, tile, warp, progress).run(program);
}

Section lowerGemm(Kernel &kernel, Problem &problem) {
  Index count = tileCount(kernel, layoutOf(problem.nest));
  return {count, [&kernel, &problem, count](Index block) {
            Index none = kernel.b.index(0);
            GemmTile tile = locateTile(kernel, layoutOf(problem.nest),
                                       gatherOnDies(kernel, block, count), none);
            kernel.waitForPredecessor();
            lowerProgram(kernel, problem, *problem.nest.getOps<tile::ProgramOp>().begin(), tile,
                         kernel.thread / kernel.lanes, {nullptr, none, none});
          }};
}

} // namespace kgen
