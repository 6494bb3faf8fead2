// The main loop for wgmma: splits a program into a producer and a consumer, with a ring between.
#include "Loaders.h"
#include "Pipelining.h"

using namespace mlir;

namespace kgen {
namespace {

/// The nests of a group share one ring, so that loads run on from one's tiles into the next's.
Value ringOf(kg::GroupOp group, const WarpgroupGemm &shape, const Schedule &schedule) {
  if (auto rings = group.getOps<tile::RingOp>(); !rings.empty())
    return *rings.begin();
  auto b = ImplicitLocOpBuilder::atBlockBegin(group.getLoc(), group.getBody());
  return tile::RingOp::create(b, b.getType<tile::RingType>(), schedule[Field::Stages], shape.groups,
                              schedule[Field::PP] != 0, IntegerAttr());
}

bool hasMap(Value operand) { return operand.getDefiningOp<kg::LoadOp>().getMap() != nullptr; }

/// The nests of a group count the same arrivals, so this is about all of them.
bool gathersRows(kg::GroupOp group) {
  return group
      .walk([](Operation *op) {
        auto stage = dyn_cast<tile::StageOp>(op);
        return isa<tile::ArriveOp>(op) || (stage && !hasMap(stage.getValue()))
                   ? WalkResult::interrupt()
                   : WalkResult::advance();
      })
      .wasInterrupted();
}

/// Neighbouring threads copy a row's 16-byte pieces, and the warpgroup several rows at once.
void gather(ImplicitLocOpBuilder &b, tile::StageOp op, Value step, int64_t rowBytes) {
  Layout layout = layoutOf(op->getParentOfType<kg::NestOp>());
  int64_t bytes = op.getBuffer().getType().getElementType().getIntOrFloatBitWidth() / 8;
  TileLayout order = boxLayout(layout[op.getSide() == tile::Side::A ? MDim : NDim].tile(),
                               layout[KDim].tile(), bytes, rowBytes, false);
  tile::CopyOp::create(b, op.getValue(), op.getSide(), op.getBuffer(), op.getRow(), step, 0,
                       b.getAttr<tile::LayoutAttr>(deal(order, 16 / bytes, 128)), 0, 1);
}

} // namespace

void stageStores(ImplicitLocOpBuilder &b, tile::StoreOp store, int64_t warps) {
  for (Value map : tile::storeMapsOf(store->getParentOfType<kg::NestOp>()))
    store.getBuffersMutable().append(
        tile::BufferOp::create(b, tile::stagingTypeOf(map), 2 * warps, true).getResult());
}

void specializeWarps(SerialProgram serial, const Schedule &schedule) {
  WarpgroupGemm shape(serial.instruction(), serial.gemm, Settings(serial.program), schedule);
  Value ring = ringOf(serial.program->getParentOfType<kg::GroupOp>(), shape, schedule);
  ImplicitLocOpBuilder b(serial.program.getLoc(), serial.program);
  stageStores(b, serial.store, 4 * shape.groups);

  tile::startProgram(b, tile::Role::Producer);
  tile::buildLoop(b, tile::Steps::All, 0, {}, [&](Value step, ValueRange) {
    tile::AcquireOp::create(b, ring, step);
    bool gathers = gathersRows(ring.getDefiningOp()->getParentOfType<kg::GroupOp>());
    std::ranges::stable_partition(serial.stages,
                                  [](tile::StageOp op) { return hasMap(op.getValue()); });
    for (tile::StageOp op : serial.stages) {
      op.getBuffer().getDefiningOp<tile::BufferOp>().setStages(schedule[Field::Stages]);
      if (hasMap(op.getValue()))
        tile::TmaOp::create(b, op.getValue(), op.getSide(), op.getBuffer(), op.getRow(), step, 0,
                            ring);
      else
        gather(b, op, step, shape.swizzle);
      op.erase();
    }
    if (gathers)
      tile::ArriveOp::create(b, ring, step);
    return SmallVector<Value>();
  });

  serial.program.setRole(tile::Role::Consumer);
  serial.store.setPrefetch(true);
  tile::MmaOp mma = serial.slices[0];
  Value step = mma.getStep(), sums = mma.getAccumulator();
  // The slices that start a group of terms.
  auto firsts = llvm::filter_to_vector(serial.slices, [&](tile::MmaOp slice) {
    return slice.getColumn() % (schedule[Field::BK] / shape.partials) == 0;
  });
  auto drain = [&] {
    simt::WgmmaWaitOp::create(b, 0);
    for (tile::MmaOp slice : firsts)
      tile::PinOp::create(b, slice.getAccumulator());
  };
  auto finish = [&](Value released) {
    drain();
    tile::ReleaseOp::create(b, ring, released, false);
  };
  auto promote = [&](int64_t slab) {
    for (tile::MmaOp slice : firsts)
      tile::PromoteOp::create(b, slice.getAccumulator(), sums,
                              serial.gemm.groups.empty() ? Value() : step, slice.getColumn(),
                              64 * slab);
  };

  b.setInsertionPoint(serial.loop);
  Value partial = sums;
  auto partialType = cast<tile::RegistersType>(sums.getType());
  if (int64_t rows = partialType.getRows() / shape.slabs; shape.slabs > 1)
    partialType = b.getType<tile::RegistersType>(
        rows, partialType.getColumns(), partialType.getElementType(),
        b.getAttr<tile::LayoutAttr>(
            warpgroupLayout(serial.instruction(), rows, partialType.getColumns(), rows / 64)));
  for (tile::MmaOp slice : serial.slices) {
    slice.setRestart(shape.promotes && llvm::is_contained(firsts, slice));
    if (slice.getRestart())
      partial = tile::AccumulatorOp::create(b, partialType);
    slice.getAccumulatorMutable().assign(partial);
  }
  if (schedule[Field::PP])
    tile::AwaitTurnOp::create(b, ring, Value());

  b.setInsertionPointToStart(serial.loop.getBody());
  tile::AwaitOp::create(b, ring, step);
  for (tile::MmaOp slice : serial.slices) {
    b.setInsertionPoint(slice);
    simt::WgmmaFenceOp::create(b);
    b.setInsertionPointAfter(slice);
    simt::WgmmaCommitOp::create(b);
  }
  for (int64_t slab = 1; slab < shape.slabs; ++slab) {
    drain();
    promote(slab - 1);
    // Without a branch here, ptxas starts the next slab early in other registers, and spills.
    tile::PinOp::create(b, sums);
    tile::AwaitOp::create(b, ring, step);
    simt::WgmmaFenceOp::create(b);
    cast<tile::MmaOp>(b.clone(*mma)).setRow(64 * slab);
    simt::WgmmaCommitOp::create(b);
  }
  // The next step must not write registers that wgmma is still using.
  bool waits = shape.promotes || shape.decodes;
  if (waits) {
    finish(step);
  } else {
    // This step's wgmma runs on while the stage before is handed back.
    simt::WgmmaWaitOp::create(b, 1);
    tile::ReleaseOp::create(b, ring, step, true);
  }
  if (shape.promotes)
    promote(shape.slabs - 1);

  b.setInsertionPointAfter(serial.loop);
  if (schedule[Field::PP])
    tile::PassTurnOp::create(b, ring, Value());
  if (!waits)
    finish({});
}

} // namespace kgen
