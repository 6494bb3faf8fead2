#include "TileProgram.h"

#include "Decoder.h"
#include "Epilogue.h"
#include "Multiply.h"
#include "Scores.h"
#include "Transfers.h"

using namespace mlir;

namespace kgen {
namespace {

class ProgramLowering {
public:
  ProgramLowering(Kernel &kernel, Problem &problem, const GemmTile &tile, Index warp,
                  Progress before)
      : kernel(kernel), b(kernel.b), problem(problem), tile(tile), warp(warp), before(before),
        transfers(kernel, problem, tile), values(kernel, problem, tile),
        promoter(kernel, problem, tile, values, warp) {
    if (kernel.schedule.kind == Kind::Wgmma && !tile.isChain())
      packed = PackedTile::of(problem.structure.gemm, tile.layout);
    if (!packed)
      return;
    words = tile;
    words.layout = packed->layout;
    words.origin[packed->dim] = tile.origin[packed->dim] / packed->count;
    wordTransfers.emplace(kernel, problem, words);
  }

  void run(tile::ProgramOp program) {
    // New for each tile, so that the epilogue can reuse the registers of the sums it has stored.
    int64_t live = 0;
    for (auto op : program.getOps<tile::AccumulatorOp>())
      live += declare(op);
    program.walk([&](tile::MapOp op) {
      if (!scores)
        scores = std::make_unique<Scores>(kernel, problem, tile,
                                          tile::layoutOf(op.getAccumulators().front()), warp);
    });
    for (auto op : program.getOps<tile::StoreOp>()) {
      if (problem.structure.reducesRows())
        break;
      auto &epilogue = epilogues[op] = std::make_unique<Epilogue>(
          kernel, problem, tile, op, accumulators[op.getAccumulator()], warp);
      if (scores)
        scores->provideRows(epilogue->getEvaluator());
      if (op.getPrefetch())
        epilogue->prefetch(live);
    }
    lower(program.getBody()->getOperations());
  }

private:
  Transfers &transfersOf(tile::TmaOp op) {
    return packed && op.getSide() == tile::Side::A ? *wordTransfers : transfers;
  }

  /// Tells `values` what the loop will ask for, and reads the subscripts of gathered operands.
  void expect(tile::LoopOp loop) {
    for (auto op : loop.getOps<tile::DecodeOp>()) {
      if (!decoder && packed)
        decoder.emplace(kernel, *packed, values, warp);
      decoder->expect(op);
    }
    for (auto op : loop.getOps<tile::PromoteOp>())
      promoter.expect(op);
    for (auto op : loop.getOps<tile::TmaOp>())
      if (!tile.isChain())
        transfersOf(op).findEntry(op);
    for (auto op : loop.getOps<tile::CopyOp>())
      if (before.rings)
        transfers.findRows(op);
  }

  /// Returns how many registers they take.
  int64_t declare(tile::AccumulatorOp op) {
    int64_t count = tile::layoutOf(op).sizeOf(TileLayout::Register);
    accumulators[op] = b.emit<simt::RegistersOp>(
        b.getType<simt::RegistersType>(count, op.getType().getElementType()));
    return count;
  }

  Index stepOf(Value step, bool isLate = false) {
    if (isLate)
      return (step ? steps.at(step) : tile.steps) - b.index(1);
    return step ? steps.at(step) : b.index(0);
  }
  template <class Op> Index stepAhead(Op op) {
    return stepOf(op.getStep()) + static_cast<int64_t>(op.getAhead());
  }
  template <class Op> Ring &ringOf(Op op) { return *before.rings->at(op.getRing()); }
  /// The step as the op's ring numbers it.
  template <class Op> Index inRing(Op op, bool isLate = false) {
    return ringOf(op).perTile ? before.tiles : before.steps + stepOf(op.getStep(), isLate);
  }

  void lower(llvm::iterator_range<Block::iterator> ops) {
    for (Operation &each : ops)
      TypeSwitch<Operation *>(&each)
          .Case([](tile::YieldOp) {})
          .Case([&](tile::AccumulatorOp op) {
            if (isa<tile::LoopOp>(op->getParentOp()))
              declare(op);
          })
          .Case<tile::LoopOp, tile::MmaOp, tile::PromoteOp, tile::AcquireOp, tile::ReleaseOp>(
              [&](auto op) { lower(op); })
          .Case([&](tile::CopyOp op) {
            transfers.copy(op, stepAhead(op), before.steps + stepAhead(op));
          })
          .Case([&](tile::ArriveOp op) {
            b.emit<simt::MbarrierArriveLateOp>(ringOf(op).full(inRing(op)));
          })
          .Case([&](tile::FetchOp op) { tiles[op] = transfers.fetch(op, stepAhead(op)); })
          .Case([&](tile::PutOp op) { transfers.put(op, stepAhead(op), tiles[op.getTile()]); })
          .Case([&](tile::TmaOp op) {
            Index stage = inRing(op) + static_cast<int64_t>(op.getAhead());
            b.when(ringOf(op).leads(), [&] {
              transfersOf(op).startTma(op, stepAhead(op), stage, ringOf(op).full(stage));
            });
          })
          .Case([&](tile::ReadOp op) {
            tiles[op] = readFragments(kernel, op, warp, before.steps + stepAhead(op));
          })
          .Case([&](tile::DecodeOp op) {
            tiles[op] = decoder->decode(op, before.steps + stepOf(op.getStep()));
          })
          .Case([&](tile::PinOp op) { b.emit<simt::PinOp>(accumulators[op.getAccumulator()]); })
          .Case([&](tile::StoreOp op) {
            if (!problem.structure.reducesRows())
              return epilogues[op]->run();
            Scores(kernel, problem, tile, tile::layoutOf(op.getAccumulator()), warp)
                .reduceTile(accumulators[op.getAccumulator()]);
          })
          .Case([&](tile::AwaitOp op) { ringOf(op).awaitFull(inRing(op, op.getLate())); })
          .Case([&](tile::AwaitTurnOp op) {
            ringOf(op).awaitTurn(warp / 4, op.getStep() ? inRing(op) : before.tiles / 2);
          })
          .Case([&](tile::PassTurnOp op) { ringOf(op).passTurn(warp / 4); })
          .Case([&](tile::MapOp op) {
            scores->map(
                op,
                llvm::map_to_vector(op.getAccumulators(), [&](Value v) { return accumulators[v]; }),
                stepOf(op.getStep()));
          })
          .Case([&](tile::RescaleOp op) {
            scores->rescale(accumulators[op.getAccumulator()], tile::layoutOf(op.getAccumulator()));
          })
          .Case([&](tile::ConvertOp op) {
            tiles[op] = scores->convert(op, accumulators[op.getAccumulator()]);
          })
          .Case([&](tile::ClearOp op) {
            Index step = stepOf(op.getStep(), op.getLate());
            transfers.clear(op, step, before.steps + step);
          })
          .Case([&](tile::FinishOp) { scores->finish(); })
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
    if (op.getSteps() == tile::Steps::First || op.getSteps() == tile::Steps::Rest)
      (op.getSteps() == tile::Steps::First ? to : from) = b.index(1);
    else if (op.getSteps() != tile::Steps::All)
      (op.getSteps() == tile::Steps::Head ? to : from) =
          tile.steps - minimum(tile.steps, b.index(static_cast<int64_t>(op.getPeeled())));
    Block &body = *op.getBody();
    expect(op);
    Builder::Values first = wordsOf(op.getFirst());
    size_t count = first.size();
    first.append(values.start(from));
    bind(op.getResults(), b.loop(from, to, b.index(1), first, [&](Index step, ValueRange carried) {
      steps[body.getArgument(0)] = step;
      bind(body.getArguments().drop_front(), carried);
      if (scores)
        scores->startLoads(step);
      // Scales that only promotion needs are passed round while wgmma runs.
      auto rest = body.begin();
      if (!packed && !body.getOps<tile::PromoteOp>().empty())
        rest = llvm::find_if(body, llvm::IsaPred<simt::WgmmaWaitOp, tile::PromoteOp>);
      lower({body.begin(), rest});
      Builder::Values ahead = values.enter(step, carried.drop_front(count));
      lower({rest, body.end()});
      Builder::Values next = wordsOf(body.getTerminator()->getOperands());
      next.append(ahead);
      return next;
    }));
  }

  void lower(tile::MmaOp op) {
    Value into = accumulators[op.getAccumulator()];
    if (isa<tile::RegistersType>(op.getB().getType()))
      return multiplyFragments(b, op, tiles.at(op.getA()), tiles.at(op.getB()), into, promoter);
    Value keeps = op.getRestart() || op.getLate() || op.getColumn() > 0
                      ? b.boolean(!op.getRestart())
                      : b.index(0) < stepOf(op.getStep());
    Index step = before.steps + stepOf(op.getStep(), op.getLate());
    // A chain loads its rows once for each tile.
    multiplyBuffers(b, op, warp, {tile.isChain() ? before.tiles : step, step}, keeps, into,
                    tiles.lookup(op.getA()));
  }

  void lower(tile::PromoteOp op) {
    int64_t position = static_cast<int64_t>(op.getRow()) / 64 *
                       tile::layoutOf(op.getPartial()).sizeOf(TileLayout::Register);
    promoter.add(accumulators[op.getPartial()], accumulators[op.getTotal()], position,
                 tile::layoutOf(op.getTotal()), static_cast<int64_t>(op.getColumn()));
  }

  void lower(tile::AcquireOp op) {
    Index bytes = b.index(0);
    for (Operation *next = op->getNextNode(); isa_and_present<tile::TmaOp>(next);
         next = next->getNextNode())
      bytes = bytes + transfersOf(cast<tile::TmaOp>(next)).bytesOf(cast<tile::TmaOp>(next));
    ringOf(op).awaitEmpty(inRing(op));
    b.when(ringOf(op).leads(),
           [&] { b.emit<simt::MbarrierExpectOp>(ringOf(op).full(inRing(op)), bytes); });
  }

  void lower(tile::ReleaseOp op) {
    if (!op.getStep())
      return ringOf(op).release(inRing(op, true));
    if (!op.getLate())
      return ringOf(op).release(inRing(op));
    b.when(b.index(0) < stepOf(op.getStep()), [&] { ringOf(op).release(inRing(op) - b.index(1)); });
  }

  Kernel &kernel;
  Builder &b;
  Problem &problem;
  const GemmTile &tile;
  Index warp;
  Progress before;
  Transfers transfers;
  StepValues values;
  Promoter promoter;
  /// For a packed operand: its tile, this one in words, and who moves and decodes those.
  std::optional<PackedTile> packed;
  GemmTile words;
  std::optional<Transfers> wordTransfers;
  std::optional<Decoder> decoder;
  std::unique_ptr<Scores> scores;
  DenseMap<Operation *, std::unique_ptr<Epilogue>> epilogues;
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
            Builder &b = kernel.b;
            Index none = b.index(0);
            auto run = [&](const GemmTile &tile) {
              lowerProgram(kernel, problem, *problem.nest.getOps<tile::ProgramOp>().begin(), tile,
                           kernel.thread / kernel.lanes, {nullptr, none, none});
            };
            if (batchBoundOf(problem)) {
              kernel.waitForPredecessor();
              return b.loop(block, tileCount(kernel, problem),
                            b.index(b.pure<simt::BlockCountOp>()), [&](Index number) {
                              run(locateTile(kernel, problem, number, none));
                              b.emit<simt::BarrierOp>();
                            });
            }
            block = gatherOnDies(kernel, block, count);
            bool isChain = problem.structure.family == Family::Chain;
            bool loads = isChain || problem.structure.gemm.isRanged();
            GemmTile tile = loads ? GemmTile() : locateTile(kernel, problem, block, none);
            kernel.waitForPredecessor();
            if (loads)
              tile = isChain ? locateChainTile(kernel, problem, block)
                             : locateTile(kernel, problem, block, none);
            run(tile);
          }};
}

} // namespace kgen
