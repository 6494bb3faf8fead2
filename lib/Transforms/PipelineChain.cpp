// The main loops of a chain.
//
// On fragments, each operand has one buffer, which loads while the other GEMM runs:
//
//   wait, barrier    load V    Q K    wait, barrier    load the next K    map    P V
//
// On wgmma, a producer fills three rings: Q's, K's and V's. A consumer starts Q K for one step
// together with P V for the step before, and maps the new scores while P V runs. Warpgroups issue
// in turn, so that one has the tensor cores while the others are in their maps. Where one step's
// weights do not fit beside the next one's scores, only warpgroups overlap.
#include "Loaders.h"
#include "Pipelining.h"
#include "kgen/Schedule/Chain.h"

using namespace mlir;

namespace kgen {
namespace {

using Values = SmallVector<Value>;

/// A chain's program as `kgen-select-mma` leaves it. Index 0 is for the first GEMMs, and 1 for the
/// second ones.
struct SerialChain {
  static std::optional<SerialChain> match(tile::ProgramOp program) {
    auto loops = program.getOps<tile::LoopOp>();
    if (program.getRole() != tile::Role::All || !llvm::hasSingleElement(loops) ||
        !(*loops.begin()).getFirst().empty())
      return std::nullopt;
    SerialChain serial{.program = program, .loop = *loops.begin()};
    serial.resident = llvm::to_vector(program.getOps<tile::StageOp>());
    for (Operation &op : serial.loop.getBody()->without_terminator()) {
      auto mma = dyn_cast<tile::MmaOp>(op);
      if (auto stage = dyn_cast<tile::StageOp>(op))
        serial.stages[serial.map != nullptr].push_back(stage);
      else if (mma && mma.isSelected())
        serial.products[serial.map != nullptr].push_back(mma);
      else if (isa<tile::MapOp>(op) && !serial.map)
        serial.map = cast<tile::MapOp>(op);
      else if (!isa<tile::AccumulatorOp, tile::ReadOp, tile::ConvertOp, tile::RescaleOp>(op))
        return std::nullopt;
    }
    bool isLaidOut = llvm::all_of(
        serial.allStages(), [](tile::StageOp op) { return op.getBuffer().getType().getLayout(); });
    return serial.map && isLaidOut && !serial.products[0].empty() ? std::optional(serial)
                                                                  : std::nullopt;
  }

  SmallVector<tile::StageOp> allStages() {
    return llvm::to_vector(llvm::concat<tile::StageOp>(resident, stages[0], stages[1]));
  }

  tile::ProgramOp program;
  tile::LoopOp loop;
  tile::MapOp map;
  SmallVector<tile::StageOp> resident;
  std::array<SmallVector<tile::StageOp>, 2> stages;
  std::array<SmallVector<tile::MmaOp>, 2> products;
};

void alternate(SerialChain serial, const Schedule &schedule, const Chain &chain) {
  ImplicitLocOpBuilder b(serial.loop.getLoc(), serial.loop);
  // cp.async takes or leaves a whole vector, so a range must not end inside one.
  auto loadersOf = [&](ArrayRef<tile::StageOp> stages) {
    return Loaders(b, stages, schedule,
                   !chain.isBounded() || llvm::none_of(stages, [&](tile::StageOp op) {
                     return runsAlong(op.getValue(), chain.k);
                   }));
  };
  Loaders resident(b, serial.resident, schedule), keys = loadersOf(serial.stages[0]),
                                                  values = loadersOf(serial.stages[1]);
  auto start = [](Loaders &loaders, Value step, int64_t ahead) {
    loaders.copy(step, ahead, 0, 1);
    return loaders.fetch(step, ahead, false);
  };
  auto await = [&] {
    if (resident.copies() || keys.copies() || values.copies())
      simt::CopyWaitOp::create(b, 0);
    simt::SharedBarrierOp::create(b);
  };
  resident.put(start(resident, {}, 0), {}, 0);
  keys.put(start(keys, {}, 0), {}, 0);

  Block &body = *serial.loop.getBody();
  Value step = body.getArgument(0);
  b.setInsertionPointToStart(&body);
  await();
  Values fetched = start(values, step, 0);
  b.setInsertionPoint(serial.map);
  values.put(fetched, step, 0);
  await();
  fetched = start(keys, step, 1);
  b.setInsertionPoint(body.getTerminator());
  keys.put(fetched, step, 1);
  b.setInsertionPointAfter(serial.loop);
  keys.awaitCopies(0);
}

class Specializer {
public:
  Specializer(SerialChain serial, const Schedule &schedule, const Chain &chain)
      : block(chain, schedule, kg::targetOf(serial.program)), serial(serial),
        b(serial.loop.getLoc(), serial.loop), groups(schedule[Field::Warps] / 4),
        turns(schedule[Field::PP] != 0), isBounded(chain.isBounded()) {
    b.setInsertionPoint(serial.program->getParentOp());
    queries = ringFor(serial.resident, block.residentStages, true);
    keys = ringFor(serial.stages[0], schedule[Field::Stages], false);
    keys.setTurns(turns);
    if (!serial.stages[1].empty())
      values = ringFor(serial.stages[1], schedule[Field::Stages], false);
  }

  void run() {
    b.setInsertionPoint(serial.program);
    // The stores along N come first.
    if (auto stores = serial.program.getOps<tile::StoreOp>(); !stores.empty())
      stageStores(b, *stores.begin(), 4 * groups);
    produce();
    serial.program.setRole(tile::Role::Consumer);
    for (auto op : llvm::to_vector(serial.loop.getOps<tile::AccumulatorOp>()))
      op->moveBefore(serial.loop);
    b.setInsertionPoint(serial.loop);
    tile::AwaitOp::create(b, queries, Value(), false);
    values &&block.overlaps ? consumeOverlapped() : consumeInOrder();
    for (tile::StageOp op : serial.resident)
      op.erase();
    serial.loop.erase();
  }

private:
  tile::RingOp ringFor(ArrayRef<tile::StageOp> stages, int64_t count, bool perTile) {
    for (tile::StageOp op : stages)
      op.getBuffer().getDefiningOp<tile::BufferOp>().setStages(count);
    return tile::RingOp::create(b, b.getType<tile::RingType>(), count, groups, false, IntegerAttr(),
                                false, perTile);
  }

  void produce() {
    auto load = [&](tile::RingOp ring, ArrayRef<tile::StageOp> stages, Value step) {
      if (ring)
        tile::AcquireOp::create(b, ring, step);
      for (tile::StageOp op : stages)
        tile::TmaOp::create(b, op.getValue(), op.getSide(), op.getBuffer(), 0, step, 0, ring);
    };
    tile::startProgram(b, tile::Role::Producer);
    load(queries, serial.resident, {});
    tile::buildLoop(b, tile::Steps::All, 0, {}, [&](Value step, ValueRange) {
      load(keys, serial.stages[0], step);
      load(values, serial.stages[1], step);
      return Values();
    });
  }

  /// Starts the first GEMMs of `step`, and if there are `weights` the second ones of the step
  /// before.
  void issue(Value step, ValueRange weights) {
    tile::AwaitOp::create(b, keys, step, false);
    if (turns)
      tile::AwaitTurnOp::create(b, keys, step);
    simt::WgmmaFenceOp::create(b);
    for (tile::MmaOp op : serial.products[0])
      tile::MmaOp::create(b, op.getA(), op.getB(), op.getAccumulator(), step,
                          op.getInstructionAttr(), true);
    simt::WgmmaCommitOp::create(b);
    if (!weights.empty())
      issueSeconds(step, weights, true);
    if (turns)
      tile::PassTurnOp::create(b, keys, step);
    simt::WgmmaWaitOp::create(b, !weights.empty());
    pin(0);
    tile::ReleaseOp::create(b, keys, step, false);
  }

  /// If `late`, those of the step before.
  void issueSeconds(Value step, ValueRange weights, bool late) {
    tile::AwaitOp::create(b, values, step, late);
    if (isBounded)
      for (tile::MmaOp op : serial.products[1])
        tile::ClearOp::create(b, op.getB(), step, late);
    simt::WgmmaFenceOp::create(b);
    for (auto [op, a] : llvm::zip(serial.products[1], weights))
      tile::MmaOp::create(b, a, op.getB(), op.getAccumulator(), step, op.getInstructionAttr(),
                          false, false, late);
    simt::WgmmaCommitOp::create(b);
  }

  void finishSeconds(Value step, bool late) {
    simt::WgmmaWaitOp::create(b, 0);
    pin(1);
    tile::ReleaseOp::create(b, values, step, late);
  }

  void pin(size_t which) {
    for (tile::MmaOp op : serial.products[which])
      tile::PinOp::create(b, op.getAccumulator());
  }

  void map(Value step, bool isMasked) {
    auto copy = cast<tile::MapOp>(b.clone(*serial.map));
    copy.getStepMutable().assign(step);
    copy.setMasked(isMasked);
  }

  Values convert() {
    return llvm::map_to_vector(
        serial.loop.getOps<tile::ConvertOp>(),
        [&](tile::ConvertOp op) -> Value { return b.clone(*op)->getResult(0); });
  }

  void rescale() {
    for (auto op : serial.loop.getOps<tile::RescaleOp>())
      b.clone(*op);
  }

  void consumeInOrder() {
    tile::buildLoop(b, tile::Steps::All, 0, {}, [&](Value step, ValueRange) {
      issue(step, {});
      map(step, false);
      if (values) {
        Values weights = convert();
        rescale();
        issueSeconds(step, weights, false);
        finishSeconds(step, false);
      }
      return Values();
    });
    tile::ReleaseOp::create(b, queries, Value(), false);
  }

  void consumeOverlapped() {
    // The first step has the last keys, which most masks and every ragged end reach into.
    tile::buildLoop(b, tile::Steps::First, 0, {}, [&](Value step, ValueRange) {
      issue(step, {});
      map(step, true);
      return Values();
    });
    tile::LoopOp rest =
        tile::buildLoop(b, tile::Steps::Rest, 0, convert(), [&](Value step, ValueRange weights) {
          issue(step, weights);
          map(step, false);
          // The new weights must not take the registers of the old ones before those have been
          // read.
          pin(0);
          finishSeconds(step, true);
          pin(0);
          Values next = convert();
          rescale();
          return next;
        });
    tile::ReleaseOp::create(b, queries, Value(), false);
    issueSeconds({}, rest.getResults(), true);
    finishSeconds({}, false);
  }

  ChainBlock block;
  SerialChain serial;
  ImplicitLocOpBuilder b;
  int64_t groups;
  bool turns, isBounded;
  tile::RingOp queries, keys, values;
};

} // namespace

LogicalResult pipelineChain(tile::ProgramOp program, const Schedule &schedule) {
  std::optional<SerialChain> serial = SerialChain::match(program);
  if (!serial)
    return failure();
  Problem problem(program->getParentOfType<kg::NestOp>());
  if (schedule.kind == Kind::Wgmma) {
    Specializer(*serial, schedule, problem.structure.chain).run();
    return success();
  }
  alternate(*serial, schedule, problem.structure.chain);
  for (tile::StageOp op : serial->allStages())
    op.erase();
  return success();
}

} // namespace kgen
